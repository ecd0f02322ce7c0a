"""Pods as holders, from the kubelet."""

import logging
import os
from pathlib import Path

from gpuwarden_agent.holders.claims import Claims, unavailable
from gpuwarden_agent.holders.device_ids import DeviceIds
from gpuwarden_agent.holders.kubelet import DRA_DRIVER, Grant, Kubelet, KubeletUnavailable
from gpuwarden_agent.sources.base import NodeReading
from gpuwarden_common.kubernetes.pods import is_gpu_resource
from gpuwarden_common.problem_log import ProblemLog

log = logging.getLogger(__name__)


class PodHolders:
    def __init__(self, socket: str) -> None:
        self.problem_log = ProblemLog(log, over="The kubelet names the holders again")
        self.has_answered = False
        self._kubelet = Kubelet(socket)
        self._listed_since: dict[Grant, int] = {}
        self._finished: set[Grant] = set()
        self._answers = 0

    async def claims(self, reading: NodeReading) -> Claims | None:
        """Return None if this is not a Kubernetes node."""
        if not (self.has_answered or self._expected()):
            return None
        try:
            grants = await self._kubelet.grants()
        except KubeletUnavailable as error:
            self.problem_log.report(str(error))
            return unavailable(reading)
        self.has_answered = True
        return self._place(self._without_finished(grants), reading)

    def close(self) -> None:
        self._kubelet.close()

    def _expected(self) -> bool:
        try:
            Path(self._kubelet.socket).stat()
        except PermissionError:
            return True
        except OSError:
            return "KUBERNETES_SERVICE_HOST" in os.environ
        return True

    def _without_finished(self, grants: list[Grant]) -> list[Grant]:
        """A device plugin's id serves one pod at a time, so a pod that had it earlier has ended."""
        self._answers += 1
        since = {grant: self._listed_since.get(grant, self._answers) for grant in grants}
        exclusive = sorted((g for g in grants if g.resource != DRA_DRIVER), key=since.__getitem__)
        latest = {(grant.resource, grant.device_id): since[grant] for grant in exclusive}
        self._finished &= since.keys()
        self._finished.update(g for g in exclusive if since[g] < latest[g.resource, g.device_id])
        self._listed_since = since
        ended = {grant.holder for grant in self._finished}
        return [grant for grant in grants if grant.holder not in ended]

    def _place(self, grants: list[Grant], reading: NodeReading) -> Claims:
        claims = Claims(alive={grant.holder for grant in grants})
        ids = DeviceIds(reading)
        unplaced = None
        for grant in grants:
            match = ids.find(grant.device_id)
            if match.certain:
                claims.add(match.devices.pop(), grant.holder)
            # NVIDIA's other resources are network devices, or GPUs under a site's own name.
            elif match.devices and (
                grant.resource == DRA_DRIVER or is_gpu_resource(grant.resource)
            ):
                claims.doubtful |= match.devices
                unplaced = unplaced or grant
        if unplaced:
            self.problem_log.report(
                f"The kubelet's device {unplaced.device_id[:100]} cannot be identified from "
                f"what {reading.source} gives, so their holders are unavailable. Let the agent "
                "use NVML, or dcgm-exporter with pod labels."
            )
        else:
            self.problem_log.clear()
        return claims
