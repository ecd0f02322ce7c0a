"""Settings for prices."""

from typing import Annotated

from gpuwarden_common.settings import Section, about
from gpuwarden_schemas import Secret

_URL = r"^(https?://[^/\s]+\S*)?$"


class PriceSettings(Section, frozen=True):
    """Where prices come from, after a node's own annotation. gpuwarden ships none."""

    file: Annotated[str, about("Price file, in TOML. It is read again when it changes.")] = ""
    karpenter_url: Annotated[
        str, about("Karpenter's metrics, such as http://karpenter:8080/metrics.", pattern=_URL)
    ] = ""
    prometheus_url: Annotated[
        str, about("A Prometheus that scrapes Karpenter, instead of karpenter_url.", pattern=_URL)
    ] = ""
    prometheus_token: Annotated[Secret | None, about("Bearer token for that Prometheus.")] = None
    refresh_seconds: Annotated[
        float, about("How often Karpenter's prices are read.", gt=0, le=86_400)
    ] = 300

    def __post_init__(self) -> None:
        if self.karpenter_url and self.prometheus_url:
            raise ValueError("set karpenter_url or prometheus_url, not both")
