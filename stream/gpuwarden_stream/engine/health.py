"""The health of one physical GPU. It worsens at once, and improves only on evidence of recovery."""

from msgspec.structs import astuple

from gpuwarden_schemas import Counters, GpuSample, Health
from gpuwarden_stream.engine import causes
from gpuwarden_stream.engine.causes import CAUSES
from gpuwarden_stream.engine.config import EngineConfig, ms
from gpuwarden_stream.engine.stored import Stored, shared

THERMAL_THROTTLING = 0x20 | 0x40
ECC_WINDOWS_IN_A_ROW = 3
GAUGE_WATCHED_MS = 65_000
"""Two of an exporter's collections. Until then, its XID series may merely be late."""

_NO_COUNTERS = Counters()


class Faults(Stored):
    """The codes of a GPU's current causes. A healthy GPU has no such object."""

    latched: list[str] = []
    """The causes of CRIT."""
    warnings: dict[str, int] = {}
    """The causes of WARN, and when each was last seen."""
    heat: str = ""
    """The cause of HOT."""
    throttled_since_ms: int | None = None
    cool_since_ms: int | None = None
    answering_since_ms: int | None = None
    overheated_celsius: int = 0
    overheated_limit_celsius: int = 0

    def add(self, code: str, at_ms: int) -> None:
        """Record a cause under the state that the table gives it."""
        state = CAUSES[code].state
        if state == "WARN":
            self.warnings[code] = at_ms
        elif state == "HOT":
            self.heat = code
        elif code not in self.latched:
            self.latched.append(code)

    def clear(self, *codes: str) -> None:
        self.latched = [code for code in self.latched if code not in codes]

    def clear_all_but(self, *codes: str) -> None:
        self.latched = [code for code in self.latched if code in codes]


class GpuHealth(Stored):
    """The last value of every counter, and the faults that they showed."""

    hot_celsius: float
    slowdown_celsius: float | None = None
    counters: Counters | None = None
    xid_gauge: int | None = None
    ecc_rise_window: int = 0
    ecc_rise_streak: int = 0
    reset_since_xid: bool = False
    faults: Faults | None = None

    @property
    def state(self) -> Health:
        if (faults := self.faults) is None:
            return "OK"
        if faults.latched:
            return "CRIT"
        return "HOT" if faults.heat else "WARN" if faults.warnings else "OK"

    @property
    def codes(self) -> tuple[str, ...]:
        """The codes of the causes, the worst first."""
        if (faults := self.faults) is None:
            return ()
        return (*faults.latched, *filter(None, [faults.heat]), *faults.warnings)

    def sentences(self) -> tuple[str, ...]:
        """Return a sentence for each of `codes`. These are only for people to read."""
        if (faults := self.faults) is None:
            return ()
        celsius, limit = faults.overheated_celsius, faults.overheated_limit_celsius
        return tuple(CAUSES[c].sentence.format(celsius=celsius, limit=limit) for c in self.codes)

    def set_limit(self, model: str, config: EngineConfig) -> None:
        limit = config.hot_celsius(model)
        self.hot_celsius = shared(float(min(limit, self.slowdown_celsius or limit)))

    def unchanged_by(self, sample: GpuSample) -> bool:
        """Whether `update` can be skipped for this sample."""
        return (
            self.faults is None
            and sample.counters == self.counters
            and (sample.temperature_celsius or 0.0) < self.hot_celsius
            and sample.xid_gauge == self.xid_gauge
            and sample.slowdown_celsius == self.slowdown_celsius
            and not (
                sample.xids or sample.lost or (sample.throttle_reasons or 0) & THERMAL_THROTTLING
            )
        )

    def update(
        self, sample: GpuSample, model: str, at_ms: int, watched_ms: int, config: EngineConfig
    ) -> tuple[list[int], int]:
        """Take in a sample, and return its new XIDs and PCIe replays.

        `watched_ms` is how long one source has read this GPU without a break.
        """
        watched = watched_ms > 0
        faults = self.faults = self.faults or Faults()
        if sample.slowdown_celsius is not None and sample.slowdown_celsius != self.slowdown_celsius:
            self.slowdown_celsius = shared(max(sample.slowdown_celsius, 0.0))
            self.set_limit(model, config)
        answering = has_readings(sample) and not sample.lost
        faults.answering_since_ms = _true_since(
            faults.answering_since_ms, answering, at_ms, unbroken=True
        )
        if sample.lost:
            faults.add(causes.LOST, at_ms)
        elif _lasted(faults.answering_since_ms, at_ms, config.rules.health.quiet_seconds):
            faults.clear(causes.LOST, causes.GONE)
        replays = self._compare_counters(sample.counters or _NO_COUNTERS, faults, at_ms, config)
        new_xids = self._new_xids(sample, faults, at_ms, watched_ms >= GAUGE_WATCHED_MS)
        for xid in new_xids:
            if xid in causes.XID:
                faults.add(causes.XID[xid], at_ms)
        self._track_heat(sample, faults, at_ms, config, watched)
        quiet_since_ms = at_ms - ms(config.rules.health.quiet_seconds)
        faults.warnings = {
            code: seen_ms
            for code, seen_ms in faults.warnings.items()
            if seen_ms > quiet_since_ms or seen_ms == at_ms
        }
        if self.state == "OK" and faults.throttled_since_ms is None:
            self.faults = None
        return new_xids, replays

    def mark_gone(self, at_ms: int) -> None:
        self.faults = self.faults or Faults()
        self.faults.add(causes.GONE, at_ms)

    def note_reset(self) -> None:
        """Clear the faults that a reset fixes. The other two clear when their counters do."""
        self.reset_since_xid = self.xid_gauge is not None
        if self.faults is not None:
            self.faults.clear_all_but(causes.REMAP_FAILED, causes.ECC_VOLATILE)

    def acknowledge(self) -> None:
        if self.faults is not None:
            self.faults.clear_all_but(causes.REMAP_FAILED)

    def _compare_counters(
        self, new: Counters, faults: Faults, at_ms: int, config: EngineConfig
    ) -> int:
        old = self.counters or _NO_COUNTERS
        if new.ecc_uncorrected_volatile not in (None, old.ecc_uncorrected_volatile):
            if _rise(new.ecc_uncorrected_volatile, old.ecc_uncorrected_volatile):
                self.note_reset()
            if new.ecc_uncorrected_volatile:
                faults.add(causes.ECC_VOLATILE, at_ms)
            else:
                faults.clear(causes.ECC_VOLATILE)
        if _rise(old.ecc_uncorrected_lifetime, new.ecc_uncorrected_lifetime):
            faults.add(causes.ECC_LIFETIME, at_ms)
        if new.row_remap_failed:
            faults.add(causes.REMAP_FAILED, at_ms)
        elif new.row_remap_failed is not None:
            faults.clear(causes.REMAP_FAILED)

        if new.row_remap_pending:
            faults.add(causes.REMAP_PENDING, at_ms)
        if replays := _rise(old.pcie_replays, new.pcie_replays):
            faults.add(causes.PCIE_REPLAYS, at_ms)
        if _rise(old.ecc_corrected_volatile, new.ecc_corrected_volatile) or _rise(
            old.ecc_corrected_lifetime, new.ecc_corrected_lifetime
        ):
            window = at_ms // config.default.window_ms
            if window != self.ecc_rise_window:
                in_a_row = window == self.ecc_rise_window + 1
                self.ecc_rise_streak = self.ecc_rise_streak + 1 if in_a_row else 1
                self.ecc_rise_window = window
            if self.ecc_rise_streak >= ECC_WINDOWS_IN_A_ROW:
                faults.add(causes.ECC_CORRECTED, at_ms)

        if new not in (old, _NO_COUNTERS):
            fields = zip(Counters.__struct_fields__, astuple(new), astuple(old), strict=True)
            self.counters = shared(Counters(**{k: o if n is None else n for k, n, o in fields}))
        return replays

    def _new_xids(self, sample: GpuSample, faults: Faults, at_ms: int, watched: bool) -> list[int]:
        new_xids = list(sample.xids)
        gauge = sample.xid_gauge
        if gauge is None and self.reset_since_xid:
            self.xid_gauge, self.reset_since_xid = None, False
        elif gauge is not None and gauge != self.xid_gauge:
            # Some exporters leave the series out until the first XID, so one that appears while
            # the GPU is being watched is a new event.
            if self.xid_gauge is not None or watched:
                new_xids += [gauge] if gauge and gauge not in new_xids else []
            elif gauge in causes.XID_OF_UNKNOWN_AGE:
                faults.add(causes.XID_OF_UNKNOWN_AGE[gauge], at_ms)
            self.xid_gauge, self.reset_since_xid = gauge, False
        return new_xids

    def _track_heat(
        self, sample: GpuSample, faults: Faults, at_ms: int, config: EngineConfig, watched: bool
    ) -> None:
        rules, celsius = config.rules.health, sample.temperature_celsius
        throttled = bool((sample.throttle_reasons or 0) & THERMAL_THROTTLING)
        if celsius is None:
            cool = sample.throttle_reasons is not None and faults.heat != causes.OVERHEATED
        else:
            cool = celsius <= self.hot_celsius - rules.cool_by_celsius
        faults.throttled_since_ms = _true_since(
            faults.throttled_since_ms, throttled, at_ms, watched
        )
        faults.cool_since_ms = _true_since(
            faults.cool_since_ms, cool and not throttled, at_ms, watched
        )
        if faults.heat:
            if _lasted(faults.cool_since_ms, at_ms, rules.cool_seconds):
                faults.heat = ""
        elif celsius is not None and celsius >= self.hot_celsius:
            faults.add(causes.OVERHEATED, at_ms)
            faults.overheated_celsius = round(celsius)
            faults.overheated_limit_celsius = round(self.hot_celsius)
        elif _lasted(faults.throttled_since_ms, at_ms, rules.throttled_seconds):
            faults.add(causes.THROTTLED, at_ms)


def has_readings(sample: GpuSample) -> bool:
    """Whether the GPU gave any of the readings that every source has some of."""
    return bool(sample.instances) or any(
        reading is not None
        for reading in (
            sample.temperature_celsius,
            sample.power_watts,
            sample.memory_used_mib,
            sample.gpu_util_percent,
            sample.engine_ratio,
        )
    )


def _rise(before: int | None, after: int | None) -> int:
    """A first value is no rise, and neither is a counter that was reset."""
    return 0 if before is None or after is None else max(after - before, 0)


def _true_since(since_ms: int | None, is_true: bool, at_ms: int, unbroken: bool) -> int | None:
    """Return since when something has been true without a break."""
    if not is_true:
        return None
    return since_ms if since_ms is not None and unbroken else at_ms


def _lasted(since_ms: int | None, at_ms: int, seconds: float) -> bool:
    return since_ms is not None and at_ms - since_ms >= ms(seconds)
