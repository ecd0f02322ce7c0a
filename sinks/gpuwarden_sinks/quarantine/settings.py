"""Settings for quarantine."""

from typing import Annotated, Literal, get_args

from gpuwarden_common.settings import Section, about

Step = Literal["condition", "cordon", "drain"]

LEASE_NAME = "gpuwarden-quarantine"


class QuarantineSettings(Section, frozen=True):
    """What is done to a node that has a CRIT GPU. By default, nothing is."""

    condition: Annotated[bool, about("Set the Node condition `GpuwardenGPUFault`.")] = False
    cordon: Annotated[bool, about("Keep new work off the node. On Slurm, drain it.")] = False
    drain: Annotated[bool, about("Evict the node's pods that the fault has stopped.")] = False
    healthy_seconds: Annotated[
        float, about("How long a node must be healthy before it returns.", ge=1, le=30 * 86_400)
    ] = 900
    breaker_ratio: Annotated[
        float, about("The breaker allows this share of the GPU nodes, or one.", gt=0, le=1)
    ] = 0.1

    breaker_window_seconds = 3600

    def __post_init__(self) -> None:
        if self.drain and not self.cordon:
            raise ValueError("`drain` needs `cordon`, or evicted pods would come straight back")

    @property
    def steps(self) -> tuple[Step, ...]:
        """The steps that are turned on."""
        return tuple(step for step in get_args(Step) if getattr(self, step))
