"""The engine's thresholds and delays."""

from typing import Annotated, Literal

from msgspec import Meta

from gpuwarden_common.settings import Section, about

Wait = Annotated[float, Meta(ge=0, le=30 * 86_400)]
Window = Annotated[float, Meta(ge=1, le=7 * 86_400)]
Share = Annotated[float, Meta(ge=0, le=1)]
Weight = Annotated[float, Meta(ge=0, le=1e6)]
Degrees = Annotated[float, Meta(gt=0, le=300)]


class Policy(Section, frozen=True):
    """Different thresholds for some workloads. The first policy that matches in full applies."""

    name: Annotated[str, about("The name that `explain` shows.", min_length=1)]
    namespaces: Annotated[tuple[str, ...], about("Namespaces or accounts; `*` is a wildcard.")] = ()
    kinds: Annotated[tuple[str, ...], about("Workload kinds, such as Notebook.")] = ()
    labels: Annotated[dict[str, str], about("Labels that the pod or its owner must have.")] = {}
    idle_below_ratio: Annotated[Share | None, about("Overrides `rules`. With 0, never idle.")] = (
        None
    )
    window_seconds: Annotated[Window | None, about("Overrides `rules`.")] = None
    idle_warn_after_seconds: Annotated[Wait | None, about("Overrides `rules`.")] = None
    memory_held_after_seconds: Annotated[Wait | None, about("Overrides `rules`.")] = None
    stalled_after_seconds: Annotated[Wait | None, about("Overrides `rules`.")] = None


class HealthRules(Section, frozen=True):
    """When a GPU is WARN or HOT, and when it is OK again."""

    hot_celsius: Annotated[
        Degrees,
        about(
            "Temperature limit for models with no figure of their own. Any other value applies to "
            "all models but the H100, H200 and RTX 6000 Ada."
        ),
    ] = 93
    hot_celsius_by_model: Annotated[
        dict[str, Degrees],
        about("Temperature limits by part of the model's name. They override the built-in ones."),
    ] = {}
    cool_by_celsius: Annotated[Degrees, about("HOT ends this far below the limit.")] = 5
    cool_seconds: Annotated[Wait, about("How long a GPU must stay cool to end HOT.")] = 300
    throttled_seconds: Annotated[
        Wait, about("How long thermal throttling or a hardware slowdown must last.")
    ] = 300
    quiet_seconds: Annotated[Wait, about("WARN ends after this long with no new error.")] = 900
    gone_seconds: Annotated[
        Wait, about("How long a GPU may be missing or not answer, or a link be narrow or down.")
    ] = 180


class Rules(Section, frozen=True):
    """The thresholds and delays behind verdicts and findings."""

    window_seconds: Annotated[Window, about("The window over which readings are averaged.")] = 900
    observed_ratio_min: Annotated[
        Share, about("Share of the window that must have readings for a verdict.")
    ] = 0.8
    idle_below_ratio: Annotated[Share, about("Mean activity under this is idle.")] = 0.05
    idle_warn_after_seconds: Annotated[
        Wait, about("Age at which an `idle` finding becomes a warning.")
    ] = 900
    held_from_mib: Annotated[
        float,
        about("With this much memory in use and no named holder, the holder is `unknown`.", gt=0),
    ] = 100
    memory_held_mib: Annotated[
        float, about("Memory in use from which `memory_held` applies.", gt=0)
    ] = 512
    memory_held_below_ratio: Annotated[
        Share, about("`memory_held` needs mean activity under this.")
    ] = 0.02
    memory_held_after_seconds: Annotated[
        Wait, about("How long memory must be held unused before `memory_held` opens.")
    ] = 1200
    stalled_from_ratio: Annotated[Share, about("`stalled` needs at least this mean activity.")] = (
        0.9
    )
    stalled_pipes_below_ratio: Annotated[
        Share, about("`stalled` needs tensor, DRAM, FP64, FP32 and FP16 activity under this.")
    ] = 0.01
    stalled_integer_below_ratio: Annotated[
        Share, about("`stalled` needs integer activity under this. A waiting loop has a little.")
    ] = 0.05
    stalled_power_below_ratio: Annotated[
        Share, about("`stalled` needs power under this share of the power limit.")
    ] = 0.35
    stalled_after_seconds: Annotated[
        Wait, about("How long the verdict must be `stalled` before a finding opens.")
    ] = 900
    spinning_from_percent: Annotated[
        float,
        about(
            "From this GPU util, low engine activity means a polling loop or a stuck counter.",
            ge=0,
            le=100,
        ),
    ] = 30
    stuck_power_from_ratio: Annotated[
        Share, about("From this share of the power limit, a GPU works, whatever its counters say.")
    ] = 0.5
    transfer_from_bytes_per_second: Annotated[
        float, about("This much PCIe traffic to or from the host prevents a reclaim.", gt=0)
    ] = 50_000_000
    frozen_seconds: Annotated[
        Window, about("Readings are frozen if the energy counter does not change for this long.")
    ] = 300
    grace_seconds: Annotated[
        Wait,
        about(
            "How long a finding stays open after its cause ends, and how long a holder "
            "may be absent and still keep its window."
        ),
    ] = 120
    silent_seconds: Annotated[Window, about("A node is silent after this long with no sample.")] = (
        180
    )
    forget_seconds: Annotated[
        Window, about("A silent node's state is deleted after this long.")
    ] = 3600
    forget_faults_seconds: Annotated[
        Window, about("How long a GPU with a latched fault is kept after its last sample.")
    ] = 604_800
    unclaimed_seconds: Annotated[
        Wait,
        about(
            "Without Karpenter, `node_unclaimed` opens after this long with no holder. "
            "0 turns that off."
        ),
    ] = 3600
    unclaimed_margin_seconds: Annotated[
        Wait, about("With Karpenter, `node_unclaimed` opens this long after consolidateAfter.")
    ] = 900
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
