"""A physical GPU or a MIG instance: its holders, its window and its verdict."""

from gpuwarden_common.signs import WORK_FROM_RATIO
from gpuwarden_schemas import (
    Holder,
    HoldingUsage,
    Load,
    Reason,
    Verdict,
    WorkloadClass,
)
from gpuwarden_stream.engine import window
from gpuwarden_stream.engine.classes import classify
from gpuwarden_stream.engine.config import EngineConfig, Thresholds
from gpuwarden_stream.engine.holder_names import Finished, Turns
from gpuwarden_stream.engine.holdings import HolderLookup, TrackedHolding, same_holder
from gpuwarden_stream.engine.ledger import DeviceAccount
from gpuwarden_stream.engine.never_used import UnusedTime, after_arrival
from gpuwarden_stream.engine.sample_context import SampleContext
from gpuwarden_stream.engine.settings import Rules
from gpuwarden_stream.engine.stored import Stored, shared, written_often
from gpuwarden_stream.engine.usage_rows import usage_rows
from gpuwarden_stream.engine.verdicts import judge
from gpuwarden_stream.engine.work import (
    Progress,
    only_spins,
    shows_work,
)

FORMER_HOLDERS_MAX = 256


@written_often
class Assessment(Stored):
    """The window and the verdict, which both start again when a new holder arrives."""

    since_ms: int
    verdict_since_ms: int
    verdict: Verdict
    reason: Reason
    window: bytes = b""
    memory_held_since_ms: int | None = None
    last_active_ms: int | None = None
    progress: Progress | None = None
    """None until the device has done real work."""


class FormerHolder(Stored):
    """A holder that left. If it returns within the grace period, it gets its window back."""

    holding: TrackedHolding
    left_ms: int
    assessment: Assessment | None


@written_often
class Device(Stored):
    """Each reading covers the time since the last, at the verdict and price that applied then."""

    instance: int | None
    at_ms: int
    assessment: Assessment
    thresholds: Thresholds
    sums: window.SliceSums | None
    """None between slices, which is where a device waits for its agent's next batch."""
    account: DeviceAccount
    due_ms: int = 0
    reported: tuple[Holder, ...] = ()
    holdings: tuple[TrackedHolding, ...] = ()
    former_holders: tuple[FormerHolder, ...] = ()
    holders_stale: bool = False
    profile: str = ""
    instance_uuid: str = ""
    gpu_share: float = 1.0
    price_nano: int | None = None
    earlier_samples: int = 0
    activity: float | None = None
    engine_ratio: float = 0.0
    engine_at_ms: int | None = None
    gpu_util_percent: float | None = None
    real_util: float | None = None
    real_util_estimated: bool = False
    workload_class: WorkloadClass | None = None
    memory_used_mib: float | None = None
    memory_total_mib: float | None = None
    process_count: int | None = None
    turns: Turns | None = None
    finished: tuple[Finished, ...] = ()
    unused: tuple[UnusedTime, ...] = ()

    @classmethod
    def new(cls, instance: int | None, at_ms: int, config: EngineConfig) -> "Device":
        return cls(instance, at_ms, _free_since(at_ms), config.default, None, DeviceAccount())

    @property
    def key(self) -> tuple[int | None, str]:
        """An instance id that returns with another profile is another device."""
        return self.instance, self.profile

    @property
    def from_engine(self) -> bool:
        """Whether the window has engine activity, and not only GPU util in its place."""
        at_ms = self.engine_at_ms
        return at_ms is not None and self.at_ms - at_ms < self.thresholds.window_ms

    def gpu_util_in(self, load: Load) -> float | None:
        """A MIG instance has no GPU util, though some sources give 0 for it."""
        return load.gpu_util_percent if self.instance is None else None

    def observe(
        self,
        load: Load,
        power_ratio: float | None,
        limit_watts: float | None,
        powered: bool,
        context: SampleContext,
    ) -> bool:
        """Take in a sample. Return whether its state must be published at once."""
        at_ms, config = context.at_ms, context.config
        span_ms, self.at_ms = at_ms - self.at_ms, at_ms
        account = self.account
        account.samples += 1
        self.holders_stale = load.holders is None
        self.gpu_util_percent = util = self.gpu_util_in(load)
        self.process_count = load.process_count

        activity = load.engine_ratio
        if activity is not None:
            self.engine_ratio, self.engine_at_ms = activity, at_ms
        elif util is not None:
            activity = self._activity_from_gpu_util(util, config)
        self.activity = activity
        if activity is not None and activity > account.activity_peak:
            account.activity_peak = activity

        self.memory_used_mib = memory = load.memory_used_mib
        if memory is not None and memory > account.memory_peak_mib:
            account.memory_peak_mib = memory
        if load.memory_total_mib != self.memory_total_mib and load.memory_total_mib:
            self.memory_total_mib = shared(load.memory_total_mib)

        real_util = None
        if classified := classify(load, config.weights):
            real_util, name = classified
            if name != self.workload_class:
                account.end_class_run(self.workload_class)
            self.real_util, self.workload_class = classified
            self.real_util_estimated = load.sm_ratio is None or load.engine_ratio is None
            account.class_run_ms += span_ms
        # A first reading counts in the means like any other, though it books no time.
        if not span_ms:
            sums = window.SliceSums()
        elif self.sums is None:
            sums = self.sums = window.SliceSums()
        else:
            sums = self.sums
        weight_ms = span_ms or context.interval_ms
        sums.add(weight_ms, load, activity, util, power_ratio, real_util)
        if powered and activity is not None and activity < self.thresholds.idle_below_ratio:
            sums.uncounted_ms += weight_ms
        if not span_ms:
            self._append_slice(sums.pack(at_ms))
        return bool(self.holdings) and self._note_work(
            load, power_ratio, limit_watts, powered, config.rules
        )

    def _note_work(
        self,
        load: Load,
        power_ratio: float | None,
        limit_watts: float | None,
        powered: bool,
        rules: Rules,
    ) -> bool:
        """Return whether an idle device has just done some work, or one has stopped or resumed."""
        at_ms, assessment = self.at_ms, self.assessment
        activity, util, progress = self.activity, self.gpu_util_percent, assessment.progress
        if not (powered or (activity or 0.0) >= WORK_FROM_RATIO or shows_work(load, util, rules)):
            # A device that answers with other readings, but none of activity, may be working.
            undecided = activity is None and load.memory_used_mib is not None
            return progress is not None and not undecided and progress.note_quiet(at_ms)
        before, assessment.last_active_ms = assessment.last_active_ms, at_ms
        woke = assessment.verdict == "idle" and at_ms - (before or 0) > self.thresholds.slice_ms
        if (
            not powered
            and max(activity or 0.0, (util or 0.0) / 100) >= rules.stalled_from_ratio
            and only_spins(
                load, power_ratio, limit_watts, bool(progress and progress.was_powered), rules
            )
        ):
            return (progress is not None and progress.note_quiet(at_ms)) or woke
        if progress is None:
            progress = assessment.progress = Progress()
        if powered:
            progress.was_powered = True
        if progress.quiet_since_ms is None:
            return woke
        return progress.note_resumed(progress.quiet_since_ms, at_ms) or woke

    def _activity_from_gpu_util(
        self, gpu_util_percent: float, config: EngineConfig
    ) -> float | None:
        """Return GPU util as activity, unless it is high while engine activity just read low."""
        disagrees = (
            self.engine_at_ms is not None
            and self.at_ms - self.engine_at_ms <= config.grace_ms
            and self.engine_ratio < self.thresholds.idle_below_ratio
            and gpu_util_percent >= config.rules.spinning_from_percent
        )
        return None if disagrees else gpu_util_percent / 100

    def skip_to(self, at_ms: int, *, observed: bool) -> None:
        """Skip time that no reading describes: a gap, or the span in which the holders changed."""
        self.close_slice(frozen=self.assessment.reason == "frozen")
        if observed:
            self.account.unbooked_ms += at_ms - self.at_ms
        self.at_ms, self.due_ms = at_ms, 0

    def close_slice(self, *, frozen: bool) -> None:
        """Move the sums into the window and the account. Frozen readings count as missing."""
        sums, self.sums = self.sums, None
        if sums is not None and sums.span_ms:
            self.account.unbooked_ms += sums.span_ms
            if not frozen:
                self._append_slice(sums.pack(self.at_ms))

    def _append_slice(self, packed: bytes) -> None:
        if self.holdings:
            self.assessment.window += packed
            self.account.window_bytes += len(packed)
        else:
            self.account.slices += packed

    def evaluate(
        self, config: EngineConfig, phase_ms: int, limit_watts: float | None, *, frozen: bool
    ) -> None:
        """Bring the window and the verdict up to date."""
        now_ms, assessment, thresholds = self.at_ms, self.assessment, self.thresholds
        self.close_slice(frozen=frozen)
        self.due_ms = now_ms - (now_ms - phase_ms) % thresholds.slice_ms + thresholds.slice_ms
        if self.former_holders:
            self.former_holders = self._within_grace(config)
        if not self.holdings:
            return
        kept = window.latest(assessment.window, now_ms, thresholds.window_ms)
        self.account.release_window(assessment.window, len(kept))
        assessment.window, means = kept, window.Averages(kept)
        full_ms = assessment.since_ms + thresholds.window_ms
        verdict: Verdict
        reason: Reason
        if now_ms < full_ms:
            verdict, reason = "warming", "window_filling"
            self.due_ms = min(self.due_ms, full_ms)
        elif frozen:
            verdict, reason = "unknown", "frozen"
        else:
            verdict, reason = judge(means, self.from_engine, limit_watts, thresholds, config.rules)
        if verdict != assessment.verdict:
            self.account.book(assessment.verdict, self.price_nano)
            assessment.verdict, assessment.verdict_since_ms = verdict, now_ms
        assessment.reason = reason
        self._track_memory_held(means, config)

    def share_numbers(self) -> None:
        """These recur within a node or a fleet, and each copy takes 32 bytes."""
        account = self.account
        self.due_ms, self.gpu_util_percent = shared(self.due_ms), shared(self.gpu_util_percent)
        self.memory_used_mib = shared(self.memory_used_mib)
        account.memory_peak_mib = shared(account.memory_peak_mib)
        account.unbooked_ms = shared(account.unbooked_ms)
        account.class_run_ms = shared(account.class_run_ms)

    def _track_memory_held(self, means: window.Averages, config: EngineConfig) -> None:
        rules, assessment = config.rules, self.assessment
        if assessment.reason in ("active", "too_few_readings", "frozen"):
            assessment.memory_held_since_ms = None
        elif self.memory_used_mib is not None:
            activity = means.ratio(window.ACTIVITY) if assessment.window else self.activity
            quiet = activity is not None and activity < rules.memory_held_below_ratio
            if not quiet or self.memory_used_mib < rules.memory_held_mib:
                assessment.memory_held_since_ms = None
            elif assessment.memory_held_since_ms is None:
                assessment.memory_held_since_ms = self.at_ms

    def set_price(self, price_nano: int | None) -> None:
        if price_nano != self.price_nano:
            self._book()
            self.price_nano = shared(price_nano)

    def close_account(self, uuid: str) -> list[HoldingUsage]:
        self._book()
        account, self.account = self.account, DeviceAccount()
        account.release_window(self.assessment.window)
        self.earlier_samples += account.samples
        account.end_class_run(self.workload_class)
        rows = usage_rows(
            account,
            self.holdings,
            uuid=uuid,
            instance=self.instance,
            profile=self.profile,
            gpu_share=self.gpu_share,
            memory_total_mib=self.memory_total_mib,
            process_count=self.process_count,
        )
        if self.unused:
            self._count_unused(rows, window.Averages(account.slices).observed_ms)
        return rows

    def _count_unused(self, rows: list[HoldingUsage], observed_ms: int) -> None:
        """Add a span to each holder's unused time, which work or a verdict cancels for good."""
        assessment, kept = self.assessment, []
        for each in self.unused:
            if (place := each.place_in(self.holdings)) is not None:
                worked = (assessment.last_active_ms or 0) >= each.counted_to_ms
                if worked or assessment.verdict != "warming":
                    continue
                each.holding = self.holdings[place]
                each.add(rows[place] if rows else None, observed_ms, self.at_ms)
            kept.append(each)
        self.unused = tuple(kept)

    def settle_unused(
        self, uuid: str, now_ms: int | None, config: EngineConfig
    ) -> list[HoldingUsage]:
        """Reclassify the time of holders that will not return. With no `now_ms`, none will."""
        rows, kept = [], []
        for each in self.unused:
            may_return = now_ms is not None and (
                now_ms - each.counted_to_ms <= config.grace_ms
                or (self.turns is not None and self.turns.may_return(each.holding.holder, now_ms))
            )
            if may_return or each.place_in(self.holdings) is not None:
                kept.append(each)
            elif each.is_waste(config):
                rows.append(each.row(uuid, self.instance, self.profile, self.gpu_share))
        self.unused = tuple(kept)
        return rows

    def _book(self) -> None:
        self.close_slice(frozen=self.assessment.reason == "frozen")
        self.account.book(self.assessment.verdict, self.price_nano)

    def set_holders(
        self, uuid: str, reported: tuple[Holder, ...], lookup: HolderLookup, config: EngineConfig
    ) -> list[HoldingUsage]:
        """Set the holders. If they changed, return the usage rows of the previous ones."""
        now_ms = self.at_ms
        former = list(self._within_grace(config))
        known = [*self.holdings, *(f.holding for f in reversed(former))]
        pairs: list[tuple[TrackedHolding, TrackedHolding | None]] = []
        for holder in reported:
            holding, old = lookup.resolve(holder, known, now_ms)
            if not any(same_holder(holding.holder, other.holder) for other, _ in pairs):
                pairs.append((holding, old))
        continued = {id(old) for _, old in pairs}
        usage = []
        if continued != {id(holding) for holding in self.holdings}:
            usage = self.close_account(uuid)
            for holding, old in pairs:
                self.unused = tuple(after_arrival(self.unused, holding, old is None, now_ms))
            left = [holding for holding in self.holdings if id(holding) not in continued]
            all_left = len(left) == len(self.holdings)
            former += [
                FormerHolder(holding, now_ms, self.assessment if all_left else None)
                for holding in left
            ]
            kept = [f.assessment for f in former if id(f.holding) in continued] if all_left else []
            if not pairs:
                self.assessment = _free_since(now_ms)
            elif id(None) in continued or (all_left and not any(kept)):
                self.assessment = Assessment(now_ms, now_ms, "warming", "window_filling")
            elif all_left:
                self.assessment = max(filter(None, kept), key=lambda each: each.since_ms)
                # One object in two places would come out of a checkpoint as two.
                former = [
                    FormerHolder(f.holding, f.left_ms, None)
                    if f.assessment == self.assessment
                    else f
                    for f in former
                ]
            former = [f for f in former if id(f.holding) not in continued]
            self.former_holders = tuple(former[-FORMER_HOLDERS_MAX:])
            self.due_ms = 0
        self.reported = shared(tuple(map(shared, reported)))
        self.holdings = tuple(holding for holding, _ in pairs)
        self.choose_thresholds(config)
        return usage

    def _within_grace(self, config: EngineConfig) -> tuple[FormerHolder, ...]:
        return tuple(f for f in self.former_holders if self.at_ms - f.left_ms <= config.grace_ms)

    def choose_thresholds(self, config: EngineConfig) -> None:
        """Holders that share a device share its verdict, so the most lenient policy applies."""
        chosen = min(
            (config.thresholds(each.workload, dict(each.labels)) for each in self.holdings),
            key=lambda thresholds: (thresholds.idle_below_ratio, -thresholds.window_ms),
            default=config.default,
        )
        if chosen != self.thresholds:
            self.due_ms = 0
        self.thresholds = chosen


def _free_since(at_ms: int) -> Assessment:
    return Assessment(at_ms, at_ms, "free", "no_holder")
