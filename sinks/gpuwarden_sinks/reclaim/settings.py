"""Settings for reclaiming."""

from typing import Annotated, Literal

from gpuwarden_common.settings import Section, about
from gpuwarden_sinks.actions.breaker import share_limit

Mode = Literal["inform", "enforce"]

LEASE_NAME = "gpuwarden-reclaim"

_MONTH_SECONDS = 30 * 86_400


class OwnerKind(Section, frozen=True):
    """How to stop one kind of owner: set one field, or one annotation, to `value`."""

    api_version: Annotated[str, about("Group and version.", pattern=r"^[a-z0-9.-]+/[a-z0-9]+$")]
    kind: Annotated[str, about("As in ownerReferences.", pattern=r"^[A-Za-z0-9]+$")]
    plural: Annotated[str, about("The resource's name in the API.", pattern=r"^[a-z0-9-]+$")]
    value: Annotated[bool | int | str, about("What stops it. `{now}` is the current time.")]
    field: Annotated[
        str, about("A path such as spec.suspend.", pattern=r"^(spec(\.[A-Za-z0-9_-]+)+)?$")
    ] = ""
    annotation: Annotated[str, about("An annotation's key, in place of `field`.")] = ""

    def __post_init__(self) -> None:
        if bool(self.field) == bool(self.annotation):
            raise ValueError(f"give {self.kind} either `field` or `annotation`")
        if self.annotation and not isinstance(self.value, str):
            raise ValueError(f"an annotation holds text, so put the value of {self.kind} in quotes")

    @property
    def resource(self) -> str:
        """RESOURCE.GROUP, as RBAC rules and kubectl name it."""
        return f"{self.plural}.{self.api_version.partition('/')[0]}"


class ReclaimSettings(Section, frozen=True):
    """Whether and when idle workloads that opted in are stopped."""

    mode: Annotated[Mode, about("Only `enforce` stops anything.")] = "inform"
    only_for_demand: Annotated[
        bool, about("Stop a workload only if that lets a waiting request start.")
    ] = False
    slurm_partitions: Annotated[
        tuple[str, ...], about("Slurm partitions whose jobs have opted in, by exact name.")
    ] = ()
    slurm_accounts: Annotated[
        tuple[str, ...], about("Slurm accounts whose jobs have opted in, by exact name.")
    ] = ()
    grace_seconds: Annotated[
        float, about("The time between the warning and the stop.", ge=1, le=_MONTH_SECONDS)
    ] = 900
    undo_snooze_seconds: Annotated[
        float, about("How long a workload is left alone after an undo.", ge=0, le=_MONTH_SECONDS)
    ] = 86_400
    verify_seconds: Annotated[
        float, about("Longest time that one reclaim counts as released.", ge=1, le=_MONTH_SECONDS)
    ] = 86_400
    breaker_workloads: Annotated[
        int, about("The breaker trips at this many reclaims in its window.", ge=1, le=500)
    ] = 5
    breaker_ratio: Annotated[
        float,
        about("It also trips at this share of the GPU workloads, if that is fewer.", gt=0, le=1),
    ] = 0.3
    breaker_window_seconds: Annotated[
        float, about("The period over which the breaker counts reclaims.", ge=1, le=_MONTH_SECONDS)
    ] = 3600
    lease_namespace: Annotated[
        str,
        about(
            "The namespace of the leader election Lease. A cluster's servers must share it.",
            pattern=r"^[a-z0-9-]{1,63}$",
        ),
    ] = "kube-system"
    owners: tuple[OwnerKind, ...] = ()

    @property
    def grace_ms(self) -> int:
        return round(self.grace_seconds * 1000)

    @property
    def review_ms(self) -> int:
        """How often a refusal is reconsidered, and a finished reclaim verified."""
        return min(60_000, self.grace_ms)

    def breaker_limit(self, workloads: int) -> int:
        return share_limit(workloads, self.breaker_ratio, self.breaker_workloads)
