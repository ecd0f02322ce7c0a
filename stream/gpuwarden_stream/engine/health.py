"""The health of one physical GPU. It worsens at once, and improves only on evidence of recovery."""

from msgspec.structs import astuple, replace

from gpuwarden_common import health_causes as causes
from gpuwarden_common import xids
from gpuwarden_common.health_causes import CAUSES, Clears
from gpuwarden_common.signs import (
    HARDWARE_SLOWDOWN,
    HARDWARE_THERMAL,
    POWER_BRAKE,
    SLOWDOWNS,
    THERMAL_THROTTLING,
)
from gpuwarden_schemas import Counters, GpuSample, Health, Load
from gpuwarden_stream.engine.config import EngineConfig, ms
from gpuwarden_stream.engine.faults import Faults
from gpuwarden_stream.engine.gpu_models import hot_celsius
from gpuwarden_stream.engine.stored import Stored, shared

ECC_WINDOWS_IN_A_ROW = 3
RETIRED_PAGES_MAX = 60
LOADED_FROM_RATIO = 0.3
GAUGE_WATCHED_MS = 65_000
"""Two of an exporter's collections. Until then, its XID series may merely be late."""

_LINK_ERRORS = {causes.XID[xid] for xid in xids.LINK_ERRORS}
_NO_COUNTERS = Counters()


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
    recovery_action: str = ""
    link_width_expected: int = 0
    nvlinks_expected: int = 0
    recovered_ms: int = 0
    """When a cause last cleared, or the GPU was reset."""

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
        return () if self.faults is None else self.faults.codes

    @property
    def remedy(self) -> str:
        return causes.worst_remedy(self.codes)

    @property
    def slowed_by(self) -> tuple[str, ...]:
        return tuple(code for code in self.codes if CAUSES[code].slows)

    def sentences(self) -> tuple[str, ...]:
        """Return a sentence for each of `codes`. These are only for people to read."""
        if (faults := self.faults) is None:
            return ()
        celsius, limit = faults.overheated_celsius, faults.overheated_limit_celsius
        return tuple(CAUSES[c].sentence.format(celsius=celsius, limit=limit) for c in self.codes)

    def set_limit(self, model: str, config: EngineConfig) -> None:
        self.hot_celsius = shared(hot_celsius(model, self.slowdown_celsius, config.rules.health))
        if self.faults is not None and self.faults.overheated_celsius >= self.hot_celsius:
            self.faults.overheated_limit_celsius = round(self.hot_celsius)

    def unchanged_by(self, sample: GpuSample) -> bool:
        """Whether `update` can be skipped for this sample."""
        width, nvlinks = sample.pcie_link_width, sample.nvlinks_up
        return (
            self.faults is None
            and sample.counters == self.counters
            and (sample.temperature_celsius or 0.0) < self.hot_celsius
            and sample.xid_gauge == self.xid_gauge
            and sample.slowdown_celsius == self.slowdown_celsius
            and sample.recovery_action == self.recovery_action
            and (
                width is None
                or width == self.link_width_expected
                or (width < self.link_width_expected and not is_loaded(sample))
            )
            and (nvlinks is None or nvlinks == self.nvlinks_expected)
            and not (sample.xids or sample.old_xids or sample.lost)
            and not (sample.throttle_reasons or 0) & SLOWDOWNS
        )

    def update(
        self,
        sample: GpuSample,
        model: str,
        at_ms: int,
        span_ms: int,
        watched_ms: int,
        config: EngineConfig,
    ) -> tuple[list[int], int]:
        """Take in a sample, and return its new XIDs and PCIe replays.

        `span_ms` is the observed time since the last sample, and `watched_ms` is how long one
        source has read this GPU without a break.
        """
        rules, before = config.rules.health, self.codes
        faults = self.faults = self.faults or Faults()
        if sample.slowdown_celsius is not None and sample.slowdown_celsius != self.slowdown_celsius:
            self.slowdown_celsius = shared(max(sample.slowdown_celsius, 0.0))
            self.set_limit(model, config)
        faults.answering_since_ms = _true_since(
            faults.answering_since_ms, answers(sample), at_ms, unbroken=True
        )
        if sample.lost:
            faults.add(causes.LOST, at_ms)
        elif _lasted(faults.answering_since_ms, at_ms, rules.quiet_seconds):
            faults.clear(Clears.ANSWERING)
        replays = self._compare_counters(sample.counters or _NO_COUNTERS, faults, at_ms, config)
        new_xids = self._new_xids(sample, faults, at_ms, watched_ms >= GAUGE_WATCHED_MS)
        self._add_xids(sample, new_xids, faults, at_ms)
        self._track_recovery_action(sample, faults, at_ms)
        self._track_heat(sample, faults, at_ms, config, watched_ms > 0)
        self._track_links(sample, faults, at_ms, span_ms, rules.gone_seconds)
        if (reasons := sample.throttle_reasons) is not None:
            # The driver also sets the general flag for the two slowdowns that it can name.
            unnamed = reasons & (HARDWARE_SLOWDOWN | HARDWARE_THERMAL | POWER_BRAKE)
            for code, shown in (
                (causes.POWER_BRAKE, bool(reasons & POWER_BRAKE)),
                (causes.HARDWARE_SLOWDOWN, unnamed == HARDWARE_SLOWDOWN),
            ):
                faults.add_if_lasting(code, shown, at_ms, span_ms, rules.throttled_seconds)
        for code, seen_ms in list(faults.warnings.items()):
            if seen_ms != at_ms and _lasted(seen_ms, at_ms, rules.quiet_seconds):
                faults.clear(Clears.QUIET, code)
        if before and not set(before) <= set(faults.codes):
            self.recovered_ms = at_ms
        if self.state == "OK" and faults.throttled_since_ms is None and not faults.lasted_ms:
            self.faults = None
        return new_xids, replays

    def worsen(self, sample: GpuSample, model: str, at_ms: int, config: EngineConfig) -> bool:
        """Add the causes that a dropped sample shows, and clear none. Return if there were any."""
        trial = replace(self, faults=None)
        trial.update(sample, model, at_ms, 0, 0, config)
        new_codes = [code for code in trial.codes if code not in self.codes]
        for code in new_codes:
            self.add(code, at_ms)
        if causes.OVERHEATED in new_codes and self.faults and trial.faults:
            self.faults.overheated_celsius = trial.faults.overheated_celsius
            self.faults.overheated_limit_celsius = trial.faults.overheated_limit_celsius
        return bool(new_codes)

    def add(self, code: str, at_ms: int) -> None:
        self.faults = self.faults or Faults()
        self.faults.add(code, at_ms)

    def note_reset(self, at_ms: int) -> None:
        self.reset_since_xid = self.xid_gauge is not None
        self.recovery_action, self.recovered_ms = "", at_ms
        if self.faults is not None:
            self.faults.clear(Clears.RESET)

    def acknowledge(self, at_ms: int) -> None:
        """Clear what an operator may clear, and take the links as they are to be normal."""
        if self.faults is not None:
            if causes.PCIE_NARROW in self.faults.warnings:
                self.link_width_expected = self.faults.link_width
            if causes.NVLINK_DOWN in self.faults.warnings:
                self.nvlinks_expected = 0
            self.faults.clear(Clears.ACK)
            self.recovered_ms = at_ms

    def _track_recovery_action(self, sample: GpuSample, faults: Faults, at_ms: int) -> None:
        action = sample.recovery_action
        # A latched action is added only when it changes, so that an acknowledgement holds.
        if (code := causes.RECOVERY.get(action)) and (
            action != self.recovery_action or Clears.QUIET in CAUSES[code].clears
        ):
            faults.add(code, at_ms)
        if action or answers(sample):
            self.recovery_action = shared(action)

    def _track_links(
        self, sample: GpuSample, faults: Faults, at_ms: int, span_ms: int, seconds: float
    ) -> None:
        if width := sample.pcie_link_width:
            # The maximum is that of the slot, so a card that was moved may have a lower one.
            slot_width = sample.pcie_link_width_max or self.link_width_expected
            self.link_width_expected = max(width, min(self.link_width_expected, slot_width))
            if width == self.link_width_expected:
                faults.clear(Clears.READING, causes.PCIE_NARROW)
            elif is_loaded(sample):
                faults.link_width = width
                faults.add_if_lasting(causes.PCIE_NARROW, True, at_ms, span_ms, seconds)
        if (nvlinks := sample.nvlinks_up) is not None:
            # MIG mode turns NVLink off. The whole GPU then has no activity, even with no instances.
            in_mig_mode = sample.instances or (
                not nvlinks and sample.gpu_util_percent is None and sample.engine_ratio is None
            )
            if nvlinks >= self.nvlinks_expected or sample.instances:
                self.nvlinks_expected = nvlinks
                faults.clear(Clears.READING, causes.NVLINK_DOWN)
            elif not in_mig_mode:
                faults.add_if_lasting(causes.NVLINK_DOWN, True, at_ms, span_ms, seconds)

    def _add_xids(self, sample: GpuSample, new_xids: list[int], faults: Faults, at_ms: int) -> None:
        for xid in new_xids:
            if xid in causes.XID:
                faults.add(causes.XID[xid], at_ms)
        for xid in sample.old_xids:
            if xid in causes.XID and causes.XID[xid] not in faults.codes:
                faults.add(causes.XID_OF_UNKNOWN_AGE[xid], at_ms)
        if (
            xids.RECOVERY_ACTION_CHANGED in new_xids
            and not sample.recovery_action
            and _LINK_ERRORS & faults.warnings.keys()
        ):
            faults.add(causes.LINK_FATAL, at_ms)

    def _compare_counters(
        self, new: Counters, faults: Faults, at_ms: int, config: EngineConfig
    ) -> int:
        old = self.counters or _NO_COUNTERS
        if new.ecc_uncorrected_volatile not in (None, old.ecc_uncorrected_volatile):
            if _rise(new.ecc_uncorrected_volatile, old.ecc_uncorrected_volatile):
                self.note_reset(at_ms)
            if new.ecc_uncorrected_volatile:
                faults.add(causes.ECC_VOLATILE, at_ms)
            else:
                faults.clear(Clears.READING, causes.ECC_VOLATILE)
        if _rise(old.ecc_uncorrected_lifetime, new.ecc_uncorrected_lifetime):
            faults.add(causes.ECC_LIFETIME, at_ms)
        if new.row_remap_failed:
            faults.add(causes.REMAP_FAILED, at_ms)
        elif new.row_remap_failed is not None:
            faults.clear(Clears.READING, causes.REMAP_FAILED)
        if _rise(old.rows_remapped_uncorrected, new.rows_remapped_uncorrected):
            faults.add(causes.ROWS_UNCORRECTED, at_ms)
        if _rise(old.pages_retired_uncorrected, new.pages_retired_uncorrected):
            faults.add(causes.PAGES_UNCORRECTED, at_ms)
        if _retired_pages(new) > max(_retired_pages(old), RETIRED_PAGES_MAX - 1):
            faults.add(causes.PAGES_EXHAUSTED, at_ms)

        if new.row_remap_pending:
            faults.add(causes.REMAP_PENDING, at_ms)
        if new.page_retirement_pending:
            faults.add(causes.RETIREMENT_PENDING, at_ms)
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
                faults.clear(Clears.COOLING)
        elif celsius is not None and celsius >= self.hot_celsius:
            faults.add(causes.OVERHEATED, at_ms)
            faults.overheated_celsius = round(celsius)
            faults.overheated_limit_celsius = round(self.hot_celsius)
        elif _lasted(faults.throttled_since_ms, at_ms, rules.throttled_seconds):
            faults.add(causes.THROTTLED, at_ms)


def has_readings(sample: GpuSample) -> bool:
    """Whether the GPU gave any of the readings that every source has some of."""
    return sample.memory_used_mib is not None or _has_device_readings(sample)


def answers(sample: GpuSample) -> bool:
    """Memory use is no answer, because the driver keeps it on the host."""
    return not (sample.unresponsive or sample.lost) and _has_device_readings(sample)


def _has_device_readings(sample: GpuSample) -> bool:
    return (
        sample.temperature_celsius is not None
        or sample.power_watts is not None
        or sample.gpu_util_percent is not None
        or sample.engine_ratio is not None
        or bool(sample.instances)
    )


def is_loaded(load: Load) -> bool:
    """Whether the GPU is busy enough to have its links and clocks at full speed."""
    if isinstance(load, GpuSample) and load.instances:
        return any(map(is_loaded, load.instances))
    return (load.engine_ratio or (load.gpu_util_percent or 0.0) / 100) >= LOADED_FROM_RATIO


def _retired_pages(counters: Counters) -> int:
    return (counters.pages_retired_corrected or 0) + (counters.pages_retired_uncorrected or 0)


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
