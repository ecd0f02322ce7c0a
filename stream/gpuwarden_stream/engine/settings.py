"""Every threshold and wait by which the engine judges."""

from typing import Annotated, Literal

from msgspec import Meta

from gpuwarden_common.settings import Section, about

Wait = Annotated[float, Meta(ge=0, le=30 * 86_400)]
Window = Annotated[float, Meta(ge=1, le=7 * 86_400)]
Share = Annotated[float, Meta(ge=0, le=1)]
Weight = Annotated[float, Meta(ge=0, le=1e6)]
Degrees = Annotated[float, Meta(gt=0, le=300)]


class Policy(Section, frozen=True):
    """Other thresholds for some workloads. The first policy whose every test passes applies."""

    name: Annotated[str, about("Shown by `explain`.", min_length=1)]
    namespaces: Annotated[tuple[str, ...], about("Namespaces or accounts; `*` is a wildcard.")] = ()
    kinds: Annotated[tuple[str, ...], about("Workload kinds, such as Notebook.")] = ()
    labels: Annotated[dict[str, str], about("Labels that the pod or its owner must have.")] = {}
    idle_below_ratio: Annotated[Share | None, about("As in `rules`. 0 is never idle.")] = None
    window_seconds: Annotated[Window | None, about("As in `rules`.")] = None
    idle_warn_after_seconds: Annotated[Wait | None, about("As in `rules`.")] = None
    memory_held_after_seconds: Annotated[Wait | None, about("As in `rules`.")] = None
    stalled_after_seconds: Annotated[Wait | None, about("As in `rules`.")] = None


class HealthRules(Section, frozen=True):
    """When a GPU is WARN or HOT, and when it is well again."""

    hot_celsius: Annotated[Degrees, about("Temperature limit of a model not listed below.")] = 93
    hot_celsius_by_model: Annotated[
        dict[str, Degrees],
        about("Limits by part of the model's name, over H100 and H200 95 and RTX 6000 Ada 92."),
    ] = {}
    cool_by_celsius: Annotated[Degrees, about("HOT ends this far below the limit.")] = 5
    cool_seconds: Annotated[Wait, about("How long it must stay that cool.")] = 300
    throttled_seconds: Annotated[Wait, about("Thermal throttling this long is HOT.")] = 300
    quiet_seconds: Annotated[Wait, about("WARN ends after this long with no new sign.")] = 900
    gone_seconds: Annotated[Wait, about("A GPU missing this long is CRIT.")] = 180


class Rules(Section, frozen=True):
    """What the engine decides by."""

    window_seconds: Annotated[Window, about("Span of the mean.")] = 900
    observed_ratio_min: Annotated[Share, about("Share of it that a verdict needs.")] = 0.8
    idle_below_ratio: Annotated[Share, about("Mean activity under this is idle.")] = 0.05
    idle_warn_after_seconds: Annotated[Wait, about("When `idle` turns to a warning.")] = 900
    held_from_mib: Annotated[
        float, about("Memory in use that makes an unnamed holder `unknown`.", gt=0)
    ] = 100
    memory_held_mib: Annotated[float, about("Memory that `memory_held` needs.", gt=0)] = 512
    memory_held_below_ratio: Annotated[Share, about("Its highest mean activity.")] = 0.02
    memory_held_after_seconds: Annotated[Wait, about("How long both must last.")] = 1200
    stalled_from_ratio: Annotated[Share, about("Least mean activity of a stall.")] = 0.9
    stalled_pipes_below_ratio: Annotated[Share, about("Its tensor, DRAM and FP64 bound.")] = 0.01
    stalled_power_below_ratio: Annotated[Share, about("Its bound on power over limit.")] = 0.35
    stalled_after_seconds: Annotated[Wait, about("When `stalled` opens.")] = 900
    spinning_from_percent: Annotated[
        float, about("GPU util at which a quiet engine is doubted.", ge=0, le=100)
    ] = 30
    stuck_power_from_ratio: Annotated[Share, about("Power over limit that shows it stuck.")] = 0.5
    frozen_seconds: Annotated[Window, about("Energy standing still this long is frozen.")] = 300
    grace_seconds: Annotated[
        Wait, about("How long a finding outlives its cause, and a holder may be away.")
    ] = 120
    silent_seconds: Annotated[Window, about("No sample for this long is a silent node.")] = 180
    forget_seconds: Annotated[Window, about("A silent node's state is then deleted.")] = 3600
    forget_faults_seconds: Annotated[Window, about("The same with a latched fault.")] = 604_800
    unclaimed_seconds: Annotated[
        Wait, about("When `node_unclaimed` opens without Karpenter. 0 turns that off.")
    ] = 3600
    unclaimed_margin_seconds: Annotated[Wait, about("With it: wait past consolidateAfter.")] = 900
    real_util_weights: Annotated[
        Literal["ai", "hpc", "memory"] | tuple[Weight, Weight, Weight, Weight],
        about("A preset, or weights of SM, tensor, DRAM and engine activity."),
    ] = "ai"
    health: HealthRules = HealthRules()
    policies: tuple[Policy, ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.real_util_weights, str) and not any(self.real_util_weights):
            raise ValueError("real_util_weights are all 0; make at least one positive")

    @property
    def label_keys(self) -> frozenset[str]:
        """The labels that the cluster agent must publish for policies to match."""
        return frozenset(key for policy in self.policies for key in policy.labels)
