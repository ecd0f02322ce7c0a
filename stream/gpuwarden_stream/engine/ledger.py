"""One device's account of the current usage span, in integers."""

from gpuwarden_schemas import Verdict, WorkloadClass
from gpuwarden_stream.engine.stored import Stored, written_often

NANO = 10**9


@written_often
class DeviceAccount(Stored):
    """Observed time waits in `unbooked_ms` until the verdict or the price is about to change."""

    unbooked_ms: int = 0
    booked: tuple[tuple[Verdict, int | None, int], ...] = ()
    """Runs of a verdict, a price in nano-dollars an hour, and milliseconds."""
    class_run_ms: int = 0
    """Time in the device's present class. Most devices stay in one, and need no `class_ms`."""
    class_ms: dict[WorkloadClass, int] | None = None
    slices: bytes = b""
    samples: int = 0
    activity_peak: float = -1.0
    memory_peak_mib: float = -1.0
    window_bytes: int = 0
    """The span also has this much of the end of the device's window, which saves a copy."""

    def book(self, verdict: Verdict, price_nano: int | None) -> None:
        if self.unbooked_ms:
            self.booked += ((verdict, price_nano, self.unbooked_ms),)
            self.unbooked_ms = 0

    def release_window(self, window: bytes, kept_bytes: int = 0) -> None:
        """Copy the span's slices that the window is about to lose. It keeps only its end."""
        if self.window_bytes > kept_bytes:
            self.slices += window[-self.window_bytes : len(window) - kept_bytes]
            self.window_bytes = kept_bytes

    def end_class_run(self, name: WorkloadClass | None) -> None:
        if name is not None and self.class_run_ms:
            self.class_ms = table = self.class_ms or {}
            table[name] = table.get(name, 0) + self.class_run_ms
            self.class_run_ms = 0
