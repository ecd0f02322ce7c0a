"""The rules in the form that the engine uses: in milliseconds, with policies resolved."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from gpuwarden_common.limits import HEARTBEAT_MS
from gpuwarden_schemas import Workload
from gpuwarden_stream.engine.classes import weights_of
from gpuwarden_stream.engine.settings import Policy, Rules
from gpuwarden_stream.engine.stored import Stored

SLICES_PER_WINDOW = 15
SLICE_MS_MAX = HEARTBEAT_MS


def ms(seconds: float) -> int:
    return round(seconds * 1000)


class Thresholds(Stored):
    """A policy, with the general rules in place of the values that it leaves out."""

    name: str
    idle_below_ratio: float
    window_ms: int
    slice_ms: int
    idle_warn_after_ms: int
    memory_held_after_ms: int
    stalled_after_ms: int


class EngineConfig:
    """The rules, and values derived from them once."""

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.weights = weights_of(rules.real_util_weights)
        self.grace_ms = ms(rules.grace_seconds)
        self.frozen_ms = ms(rules.frozen_seconds)
        self.silent_ms = ms(rules.silent_seconds)
        self.default = self._resolve(Policy(name="default"))
        self._policies = [(policy, self._resolve(policy)) for policy in rules.policies]
        self.all_thresholds = [self.default, *(thresholds for _, thresholds in self._policies)]

    def thresholds(self, workload: Workload, labels: Mapping[str, str]) -> Thresholds:
        for policy, thresholds in self._policies:
            if (
                (not policy.kinds or workload.kind in policy.kinds)
                and any(fnmatchcase(workload.namespace, p) for p in policy.namespaces or "*")
                and policy.labels.items() <= labels.items()
            ):
                return thresholds
        return self.default

    def _resolve(self, policy: Policy) -> Thresholds:
        def pick(name: str) -> float:
            own: float | None = getattr(policy, name)
            return float(getattr(self.rules, name) if own is None else own)

        window_ms = ms(pick("window_seconds"))
        return Thresholds(
            name=policy.name,
            idle_below_ratio=pick("idle_below_ratio"),
            window_ms=window_ms,
            slice_ms=min(SLICE_MS_MAX, window_ms // SLICES_PER_WINDOW),
            idle_warn_after_ms=ms(pick("idle_warn_after_seconds")),
            memory_held_after_ms=ms(pick("memory_held_after_seconds")),
            stalled_after_ms=ms(pick("stalled_after_seconds")),
        )
