"""Simulated workloads. Time is in minutes from the simulator's `now_ms`."""

import math
import uuid
import zlib
from dataclasses import dataclass, field
from hashlib import blake2b

from gpuwarden_agent.simulator import profiles
from gpuwarden_agent.simulator.profiles import Profile
from gpuwarden_schemas import Holder, Workload
from gpuwarden_schemas.facts import JobResult

_API_VERSIONS = {
    "Deployment": "apps/v1",
    "StatefulSet": "apps/v1",
    "Job": "batch/v1",
    "CronJob": "batch/v1",
    "Notebook": "kubeflow.org/v1",
    "PyTorchJob": "kubeflow.org/v1",
}
_REST_MINUTES = 3
_DYING_MINUTES = 4


def made_up_uuid(*parts: object) -> str:
    return str(uuid.UUID(bytes=blake2b(repr(parts).encode(), digest_size=16).digest(), version=4))


@dataclass(slots=True, eq=False)
class SimulatedJob:
    """A workload that does `profile`, and from each minute in `changes` something else.

    With `run_minutes` it ends and starts again for ever, and its runs end as `results` say in
    turn. A Job gets a new name each time. With `once`, it runs only between those two minutes.
    Set `stopped` to take its pods away; a job that `waits_for` it then runs.
    """

    kind: str
    namespace: str
    name: str
    team: str
    profile: Profile
    changes: dict[float, Profile] = field(default_factory=dict)
    run_minutes: float | None = None
    once: tuple[float, float] | None = None
    results: tuple[JobResult, ...] = ("succeeded",)
    reapable: bool = False
    stopped: bool = False
    waits_for: "SimulatedJob | None" = None
    _phase: int = field(init=False)

    def __post_init__(self) -> None:
        self._phase = zlib.crc32(f"{self.namespace}/{self.name}".encode()) % 10_000

    def run_at(self, minute: float) -> int | None:
        """Return the number of the run that holds GPUs at that time, if any does."""
        if self.stopped or (self.waits_for and not self.waits_for.stopped):
            return None
        if self.once:
            return 0 if self.once[0] <= minute < self.once[1] else None
        if self.run_minutes is None:
            return 0
        run, age = divmod(minute + self._phase, self.run_minutes + _REST_MINUTES)
        return int(run) if age < self.run_minutes else None

    def result(self, run: int) -> JobResult:
        return "cancelled" if self.stopped else self.results[run % len(self.results)]

    def profile_at(self, minute: float) -> Profile:
        if self.run_minutes is not None:
            run, age = divmod(minute + self._phase, self.run_minutes + _REST_MINUTES)
            if age > self.run_minutes - _DYING_MINUTES and self.result(int(run)) == "failed":
                return profiles.MEMORY_FULL if run % 2 else self.profile
        profile = self.profile
        for from_minute, later in self.changes.items():
            if minute >= from_minute:
                profile = later
        return profile

    def level_at(self, minute: float) -> float:
        """Return how hard it works, from 0 to 1: slow waves, so that charts have a shape."""
        angle = minute + self._phase
        return 0.5 + 0.32 * math.sin(angle / 37) + 0.18 * math.sin(angle / 4.3)

    def workload(self, run: int = 0) -> Workload:
        name = f"{self.name}-{run}" if self.kind == "Job" and self.run_minutes else self.name
        return Workload(
            kind=self.kind,
            name=name,
            namespace=self.namespace,
            api_version=_API_VERSIONS[self.kind],
            uid=made_up_uuid(self.namespace, self.kind, name),
        )

    def holder(self, run: int, replica: int) -> Holder:
        uid = made_up_uuid(self.namespace, self.name, run, replica)
        suffix = replica if self.kind in ("StatefulSet", "Notebook", "PyTorchJob") else uid[:5]
        name = f"{self.workload(run).name}-{suffix}"
        return Holder(kind="pod", name=name, namespace=self.namespace, uid=uid)
