"""Settings for fragmentation and the extender."""

from typing import Annotated

from gpuwarden_common.settings import Section, about

_MONTH_SECONDS = 30 * 86_400


class ExtenderSettings(Section, frozen=True):
    """The kube-scheduler extender."""

    enabled: Annotated[bool, about("Serve /extender/v1/filter and /prioritize.")] = False
    whole_node_ratio: Annotated[
        float, about("Share of each model's nodes kept for pods that take a whole one.", ge=0, lt=1)
    ] = 0
    hold_after_seconds: Annotated[
        float,
        about("How long a multi-GPU pod waits before a node is held.", ge=0, le=_MONTH_SECONDS),
    ] = 600
    hold_for_seconds: Annotated[
        float,
        about(
            "How long a node is held. A pause of the same length follows. 0 turns holds off.",
            ge=0,
            le=_MONTH_SECONDS,
        ),
    ] = 14_400


class FragmentationSettings(Section, frozen=True):
    """The `stranded` finding, plans and placement."""

    stranded_after_seconds: Annotated[
        float, about("How long a request waits before `stranded` opens.", ge=0, le=_MONTH_SECONDS)
    ] = 600
    grace_seconds: Annotated[
        float,
        about("How long the finding stays open after its cause ends.", ge=0, le=_MONTH_SECONDS),
    ] = 120
    move_gpus_max: Annotated[
        int, about("The most GPUs of a pod that a plan may move. 0 moves none.", ge=0, le=64)
    ] = 2
    refresh_seconds: Annotated[
        float, about("Minimum time between two measurements.", ge=0.05, le=60)
    ] = 10
    extender: ExtenderSettings = ExtenderSettings()
