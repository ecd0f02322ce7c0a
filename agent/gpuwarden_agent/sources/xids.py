"""Counts each XID once, however many sources tell of it."""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Final

from gpuwarden_agent.sources import merge
from gpuwarden_agent.sources.kernel_log import LoggedXid
from gpuwarden_common.xids import RECOVERY_ACTION_CHANGED
from gpuwarden_schemas import GpuSample

XIDS_MAX: Final = 256
# Four of the exporter's default 30-second collections.
_LAG_SECONDS: Final = 120
_LOG: Final = "kernel log"
_GAUGE: Final = "gauge"


class Xids:
    """One GPU's XIDs. NVML, the kernel log and the exporter's counts give events.

    Each DCGM also has a sticky gauge of the latest code. If nothing but one gauge was ever seen,
    it passes through. Otherwise the engine could not tell its code from one that it has had
    already, so only its changes pass, as events.
    """

    def __init__(self) -> None:
        self._pending: list[int] = []
        self._old: list[int] = []
        self._sent: set[int] = set()
        self._announced_action = self._implied_action = ""
        self._gauges: dict[str, int] = {}
        self._providers: set[str] = set()
        self._recent: list[int] = []
        self._told: dict[int, tuple[float, Counter[str]]] = {}

    def add(self, provider: str, new: Iterable[int], old: Iterable[int]) -> None:
        """Keep the events that go beyond what any other provider has lately told of."""
        for code in new:
            self._providers.add(provider)
            told = self._lately(code)
            is_news = told[provider] == max(told.values(), default=0)
            told[provider] += 1
            if is_news and (len(self._pending) < XIDS_MAX // 2 or code not in self._pending):
                self._pending.append(code)
        self._old += (code for code in old if code not in self._told and code not in self._old)

    def add_logged(self, logged: Sequence[LoggedXid]) -> None:
        new = [xid for xid in logged if not xid.is_old]
        self.add(_LOG, (xid.code for xid in new), (xid.code for xid in logged if xid.is_old))
        announced = [xid for xid in new if xid.code == RECOVERY_ACTION_CHANGED]
        self._announced_action = _last_action(announced) or self._announced_action
        self._implied_action = _last_action(new) or self._implied_action

    def has_news(self, last: GpuSample) -> bool:
        """A code that the last reading had, or that was sent since, can wait for the next one."""
        return not self._sent.issuperset(self._pending) or (
            self._recovery_action(last) != last.recovery_action
        )

    def move_to(self, gpu: GpuSample) -> None:
        """Fill in the GPU's XIDs, and the recovery action that the log asks for."""
        gpu.xids, gpu.old_xids = tuple(self._pending[:XIDS_MAX]), tuple(self._old[:XIDS_MAX])
        gpu.recovery_action = self._recovery_action(gpu)
        self._pending, self._old = [], []
        self._sent.update(gpu.xids)
        self._recent = [*self._recent, *gpu.xids][-XIDS_MAX:]

    def apply(self, gpu: GpuSample, views: merge.Views) -> None:
        """Take in a new reading's events and gauges, and then move all that is pending to it."""
        for reading, view in views:
            self.add(reading.source, view.xids, view.old_xids)
        watchers = {reading.source for reading, _ in views if gpu.uuid in reading.xids_watched}
        gauges = {r.source: view.xid_gauge for r, view in views if view.xid_gauge is not None}
        self._providers |= watchers
        if gauges and not watchers:
            self._follow_gauge(gpu, *next(iter(gauges.items())))
        # Before any XID, the exporter may have no series at all.
        absent = {r.source: 0 for r, view in views if merge.has_readings(view)}
        self._gauges = absent | self._gauges | gauges
        self._sent.clear()
        self.move_to(gpu)
        self._announced_action = self._implied_action = ""
        if self._recent and set(gauges.values()) == {self._recent[-1]}:
            del self._recent[:-1]  # The gauges have caught up, so an earlier code would be new.

    def _recovery_action(self, gpu: GpuSample) -> str:
        # The driver's announcement is newer than any reading. A fatal line only implies an action.
        return self._announced_action or gpu.recovery_action or self._implied_action

    def _follow_gauge(self, gpu: GpuSample, source: str, code: int) -> None:
        changed = code not in (0, self._gauges.get(source, code), *self._recent, *self._pending)
        if changed:
            told = self._lately(code)
            told[_GAUGE] = max(told.values(), default=0) + 1
        self._providers.add(f"{source} {_GAUGE}")
        if len(self._providers) == 1:
            gpu.xid_gauge, self._recent = code, [code]
        elif changed:
            self._pending.append(code)

    def _lately(self, code: int) -> Counter[str]:
        """Return how often each provider has told of a code, since it last paused."""
        now = time.monotonic()
        at, told = self._told.get(code, (now, Counter()))
        if now - at > _LAG_SECONDS:
            told.clear()
        self._told[code] = now, told
        return told


def _last_action(logged: Sequence[LoggedXid]) -> str:
    actions = [xid.recovery_action for xid in logged if xid.recovery_action not in ("", "none")]
    return actions[-1] if actions else ""
