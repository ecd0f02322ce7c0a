"""A physical GPU or a MIG instance: its holders, its window and its verdict."""

from gpuwarden_schemas import Holder, HoldingUsage, Load, Reason, Verdict, WorkloadClass
from gpuwarden_stream.engine import window
from gpuwarden_stream.engine.classes import classify
from gpuwarden_stream.engine.holdings import UNKNOWN, Hold, HolderLookup, same_holder
from gpuwarden_stream.engine.ledger import DeviceAccount
from gpuwarden_stream.engine.stored import Stored, shared, written_often
from gpuwarden_stream.engine.tuning import Thresholds, Tuning
from gpuwarden_stream.engine.usage_rows import usage_rows
from gpuwarden_stream.engine.verdicts import judge

WORK_FROM_RATIO = 0.01
"""A reading this high is work, and stops a reclaim. Counters of an unused GPU hover just over 0."""
AWAY_MAX = 256


@written_often
class Tenancy(Stored):
    """What has been seen since the newest holder arrived."""

    since_ms: int
    verdict_since_ms: int
    verdict: Verdict
    reason: Reason
    window: bytes = b""
    memory_held_since_ms: int | None = None
    last_active_ms: int | None = None


class FormerHolder(Stored):
    """A holder that dropped out, and may yet return to its window."""

    hold: Hold
    left_ms: int
    tenancy: Tenancy | None


@written_often
class Device(Stored):
    """A reading covers the time since the one before, and that time is booked as things stood."""

    instance: int | None
    at_ms: int
    tenancy: Tenancy
    thresholds: Thresholds
    sums: window.SliceSums
    account: DeviceAccount
    due_ms: int = 0
    named: tuple[Holder, ...] = ()
    holds: tuple[Hold, ...] = ()
    away: tuple[FormerHolder, ...] = ()
    holders_stale: bool = False
    profile: str = ""
    instance_uuid: str = ""
    gpu_share: float = 1.0
    price_nano: int | None = None
    earlier_samples: int = 0
    activity: float | None = None
    engine: float = 0.0
    engine_at_ms: int | None = None
    gpu_util_percent: float | None = None
    real_util: float | None = None
    real_util_estimated: bool = False
    workload_class: WorkloadClass | None = None
    memory_used_mib: float | None = None
    memory_total_mib: float | None = None
    process_count: int | None = None

    @classmethod
    def new(cls, instance: int | None, at_ms: int, tuning: Tuning) -> "Device":
        return cls(
            instance, at_ms, _vacancy(at_ms), tuning.default, window.SliceSums(), DeviceAccount()
        )

    @property
    def key(self) -> tuple[int | None, str]:
        """An instance id that returns with another profile is another device."""
        return self.instance, self.profile

    @property
    def from_engine(self) -> bool:
        """Whether the window has engine activity, and not only GPU util in its place."""
        at_ms = self.engine_at_ms
        return at_ms is not None and self.at_ms - at_ms < self.thresholds.window_ms

    def holders_in(self, load: Load, tuning: Tuning) -> tuple[Holder, ...]:
        """Return who holds the device, for a sample that names nobody."""
        memory = load.memory_used_mib
        if load.holders is None:
            if self.named and self.named != UNKNOWN:
                return self.named
            if memory is None:
                return self.named if self.earlier_samples or self.account.samples else UNKNOWN
        if load.services_only:
            return ()
        return UNKNOWN if memory is not None and memory >= tuning.rules.held_from_mib else ()

    def read(
        self, load: Load, at_ms: int, interval_ms: int, power_ratio: float | None, tuning: Tuning
    ) -> bool:
        """Take in a sample. Return whether an idle device has just done some work."""
        span_ms, self.at_ms = at_ms - self.at_ms, at_ms
        account = self.account
        account.samples += 1
        self.holders_stale = load.holders is None
        self.gpu_util_percent = load.gpu_util_percent
        self.process_count = load.process_count

        activity = load.engine_ratio
        if activity is not None:
            self.engine, self.engine_at_ms = activity, at_ms
        elif load.gpu_util_percent is not None:
            activity = self._stand_in(load.gpu_util_percent, tuning)
        self.activity = activity
        if activity is not None and activity > account.activity_peak:
            account.activity_peak = activity

        self.memory_used_mib = memory = load.memory_used_mib
        if memory is not None and memory > account.memory_peak_mib:
            account.memory_peak_mib = memory
        if load.memory_total_mib != self.memory_total_mib and load.memory_total_mib:
            self.memory_total_mib = shared(load.memory_total_mib)

        real_util = None
        if classified := classify(load, tuning.weights):
            real_util, name = classified
            if name != self.workload_class:
                account.end_class_run(self.workload_class)
            self.real_util, self.workload_class = classified
            self.real_util_estimated = load.sm_ratio is None or load.engine_ratio is None
            account.class_run_ms += span_ms
        if span_ms:
            self.sums.add(span_ms, load, activity, power_ratio, real_util)
        else:
            # A first reading counts in the means like any other, though it books no time.
            first = window.SliceSums()
            first.add(interval_ms, load, activity, power_ratio, real_util)
            self._keep(first.pack(at_ms))

        if (activity is not None and activity >= WORK_FROM_RATIO) or _shows_work(load):
            tenancy = self.tenancy
            before, tenancy.last_active_ms = tenancy.last_active_ms, at_ms
            if tenancy.verdict == "idle":
                return before is None or at_ms - before > self.thresholds.slice_ms
        return False

    def _stand_in(self, gpu_util_percent: float, tuning: Tuning) -> float | None:
        """Return GPU util as activity, unless that would hide its quarrel with the engine's."""
        quarrel = (
            self.engine_at_ms is not None
            and self.at_ms - self.engine_at_ms <= tuning.grace_ms
            and self.engine < self.thresholds.idle_below_ratio
            and gpu_util_percent >= tuning.rules.spinning_from_percent
        )
        return None if quarrel else gpu_util_percent / 100

    def skip_to(self, at_ms: int, *, observed: bool) -> None:
        """Pass time that no reading describes: a gap, or the span in which the holders changed."""
        self.cut_slice(frozen=self.tenancy.reason == "frozen")
        if observed:
            self.account.unbooked_ms += at_ms - self.at_ms
        self.at_ms, self.due_ms = at_ms, 0

    def cut_slice(self, *, frozen: bool) -> None:
        """Move the sums into the window and the account. Frozen readings are no readings."""
        if (sums := self.sums).span_ms:
            self.sums = window.SliceSums()
            self.account.unbooked_ms += sums.span_ms
            if not frozen:
                self._keep(sums.pack(self.at_ms))

    def _keep(self, piece: bytes) -> None:
        self.account.slices += piece
        if self.holds:
            self.tenancy.window += piece

    def settle(self, tuning: Tuning, phase_ms: int, *, frozen: bool) -> None:
        """Bring the window and the verdict up to date."""
        now_ms, tenancy, thresholds = self.at_ms, self.tenancy, self.thresholds
        self.cut_slice(frozen=frozen)
        self.due_ms = now_ms - (now_ms - phase_ms) % thresholds.slice_ms + thresholds.slice_ms
        if self.away:
            self.away = tuple(a for a in self.away if now_ms - a.left_ms <= tuning.grace_ms)
        if not self.holds:
            return
        tenancy.window = window.latest(tenancy.window, now_ms, thresholds.window_ms)
        means = window.Averages(tenancy.window)
        full_ms = tenancy.since_ms + thresholds.window_ms
        verdict: Verdict
        reason: Reason
        if now_ms < full_ms:
            verdict, reason = "warming", "window_filling"
            self.due_ms = min(self.due_ms, full_ms)
        elif frozen:
            verdict, reason = "unknown", "frozen"
        else:
            verdict, reason = judge(means, self.from_engine, thresholds, tuning.rules)
        if verdict != tenancy.verdict:
            self.account.book(tenancy.verdict, self.price_nano)
            tenancy.verdict, tenancy.verdict_since_ms = verdict, now_ms
        tenancy.reason = reason
        self._watch_memory(means, tuning)

    def _watch_memory(self, means: window.Averages, tuning: Tuning) -> None:
        rules, tenancy = tuning.rules, self.tenancy
        if tenancy.reason in ("active", "too_few_readings", "frozen"):
            tenancy.memory_held_since_ms = None
        elif self.memory_used_mib is not None:
            activity = means.ratio(window.ACTIVITY) if tenancy.window else self.activity
            quiet = activity is not None and activity < rules.memory_held_below_ratio
            if not quiet or self.memory_used_mib < rules.memory_held_mib:
                tenancy.memory_held_since_ms = None
            elif tenancy.memory_held_since_ms is None:
                tenancy.memory_held_since_ms = self.at_ms

    def set_price(self, price_nano: int | None) -> None:
        if price_nano != self.price_nano:
            self._book()
            self.price_nano = shared(price_nano)

    def close_account(self, uuid: str) -> list[HoldingUsage]:
        self._book()
        account, self.account = self.account, DeviceAccount()
        self.earlier_samples += account.samples
        account.end_class_run(self.workload_class)
        return usage_rows(
            account,
            self.holds,
            uuid=uuid,
            instance=self.instance,
            profile=self.profile,
            gpu_share=self.gpu_share,
            memory_total_mib=self.memory_total_mib,
            process_count=self.process_count,
        )

    def _book(self) -> None:
        self.cut_slice(frozen=self.tenancy.reason == "frozen")
        self.account.book(self.tenancy.verdict, self.price_nano)

    def set_holders(
        self, uuid: str, named: tuple[Holder, ...], owners: HolderLookup, tuning: Tuning
    ) -> list[HoldingUsage]:
        """Make `named` the holders. If that is a change, return the usage of those before."""
        now_ms = self.at_ms
        away = [a for a in self.away if now_ms - a.left_ms <= tuning.grace_ms]
        known = [*self.holds, *(a.hold for a in reversed(away))]
        pairs: list[tuple[Hold, Hold | None]] = []
        for holder in named:
            hold, old = owners.hold(holder, known, now_ms)
            if not any(same_holder(hold.holder, other.holder) for other, _ in pairs):
                pairs.append((hold, old))
        continued = {id(old) for _, old in pairs}
        usage = []
        if continued != {id(hold) for hold in self.holds}:
            usage = self.close_account(uuid)
            leavers = [hold for hold in self.holds if id(hold) not in continued]
            vacated = len(leavers) == len(self.holds)
            away += [
                FormerHolder(hold, now_ms, self.tenancy if vacated else None) for hold in leavers
            ]
            kept = [a.tenancy for a in away if id(a.hold) in continued] if vacated else []
            if not pairs:
                self.tenancy = _vacancy(now_ms)
            elif id(None) in continued or (vacated and not any(kept)):
                self.tenancy = Tenancy(now_ms, now_ms, "warming", "window_filling")
            elif vacated:
                self.tenancy = max(filter(None, kept), key=lambda tenancy: tenancy.since_ms)
                # One object in two places would come out of a checkpoint as two.
                away = [
                    FormerHolder(a.hold, a.left_ms, None) if a.tenancy == self.tenancy else a
                    for a in away
                ]
            self.away = tuple(a for a in away if id(a.hold) not in continued)[-AWAY_MAX:]
            self.due_ms = 0
        self.named, self.holds = shared(named), tuple(hold for hold, _ in pairs)
        self.choose_thresholds(tuning)
        return usage

    def choose_thresholds(self, tuning: Tuning) -> None:
        """Holders that share a device share its verdict, so the most patient policy applies."""
        chosen = min(
            (tuning.thresholds(hold.workload, dict(hold.labels)) for hold in self.holds),
            key=lambda thresholds: (thresholds.idle_below_ratio, -thresholds.window_ms),
            default=tuning.default,
        )
        if chosen != self.thresholds:
            self.due_ms = 0
        self.thresholds = chosen


def _vacancy(at_ms: int) -> Tenancy:
    return Tenancy(at_ms, at_ms, "free", "no_holder")


def _shows_work(load: Load) -> bool:
    return (
        (load.sm_ratio or 0.0) >= WORK_FROM_RATIO
        or (load.tensor_ratio or 0.0) >= WORK_FROM_RATIO
        or (load.dram_ratio or 0.0) >= WORK_FROM_RATIO
        or bool(load.gpu_util_percent or load.encoder_percent or load.decoder_percent)
    )
