"""One device's account of the current usage span, in integers."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeVar

from gpuwarden_common.times import HOUR_MS
from gpuwarden_schemas import HoldingUsage, Verdict, WorkloadClass
from gpuwarden_stream.engine import window
from gpuwarden_stream.engine.holdings import Hold
from gpuwarden_stream.engine.stored import Stored, written_often

if TYPE_CHECKING:
    from gpuwarden_stream.engine.device import Device

NANO = 10**9

K = TypeVar("K")


@written_often
class DeviceAccount(Stored):
    """Observed time waits in `unbooked_ms` until the verdict or the price is about to change."""

    unbooked_ms: int = 0
    booked: tuple[tuple[Verdict, int | None, int], ...] = ()
    """Runs of a verdict, a price in nano-dollars an hour, and milliseconds."""
    class_run_ms: int = 0
    """Time in the device's present class. Most devices keep theirs, and so need no table."""
    class_ms: dict[WorkloadClass, int] | None = None
    slices: bytes = b""
    samples: int = 0
    activity_peak: float = -1.0
    memory_peak_mib: float = -1.0

    def book(self, verdict: Verdict, price_nano: int | None) -> None:
        if self.unbooked_ms:
            self.booked += ((verdict, price_nano, self.unbooked_ms),)
            self.unbooked_ms = 0

    def end_class_run(self, name: WorkloadClass | None) -> None:
        if name is not None and self.class_run_ms:
            self.class_ms = table = self.class_ms or {}
            table[name] = table.get(name, 0) + self.class_run_ms
            self.class_run_ms = 0

    def statement(self, uuid: str, device: "Device") -> list[HoldingUsage]:
        """Return a record for each holder, or one for a free device."""
        verdict_ms: dict[Verdict, int] = {}
        cost: dict[Verdict, int] = {}
        unpriced_ms = 0
        for verdict, price_nano, span_ms in self.booked:
            verdict_ms[verdict] = verdict_ms.get(verdict, 0) + span_ms
            if price_nano is None:
                unpriced_ms += span_ms
            else:
                cost[verdict] = cost.get(verdict, 0) + price_nano * span_ms // HOUR_MS
        if not verdict_ms:
            return []
        self.end_class_run(device.workload_class)
        means = window.Averages(self.slices)
        memory_mib = means.memory_mib()
        holds: Sequence[Hold | None] = device.holds or [None]
        count = len(holds)
        return [
            HoldingUsage(
                uuid=uuid,
                instance=device.instance,
                profile=device.profile,
                gpu_share=device.gpu_share,
                holder=hold.holder if hold else None,
                workload=hold.workload if hold else None,
                team=hold.team if hold else "",
                samples=self.samples,
                sharers=count,
                verdict_ms=_parts(verdict_ms, place, count),
                cost_nano_usd=_parts(cost, place, count),
                class_ms=_parts(self.class_ms or {}, place, count),
                unpriced_ms=_part(unpriced_ms, place, count),
                activity_ratio=means.shown(window.ACTIVITY),
                activity_peak_ratio=self.activity_peak if self.activity_peak >= 0 else None,
                gpu_util_percent=means.shown(window.GPU_UTIL, 100),
                sm_ratio=means.shown(window.SM),
                tensor_ratio=means.shown(window.TENSOR),
                dram_ratio=means.shown(window.DRAM),
                fp64_ratio=means.shown(window.FP64),
                real_util_percent=means.shown(window.REAL_UTIL, 100),
                memory_used_mib=None if memory_mib is None else float(round(memory_mib)),
                memory_peak_mib=self.memory_peak_mib if self.memory_peak_mib >= 0 else None,
                memory_total_mib=device.memory_total_mib,
                process_count=device.process_count,
            )
            for place, hold in enumerate(holds)
        ]


def _part(total: int, place: int, count: int) -> int:
    """Return one of `count` nearly equal parts, which add up to the total exactly."""
    return (total + count - 1 - place) // count


def _parts(totals: dict[K, int], place: int, count: int) -> dict[K, int]:
    return totals if count == 1 else {k: _part(total, place, count) for k, total in totals.items()}
