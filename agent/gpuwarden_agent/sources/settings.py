"""Settings for reading GPUs."""

from typing import TYPE_CHECKING, Annotated, Literal
from urllib.parse import urlsplit

from gpuwarden_agent.sources.table import SOURCES
from gpuwarden_common.settings import Section, about

SOURCE_NAMES = tuple(SOURCES)
if TYPE_CHECKING:
    SourceName = str
else:
    SourceName = Literal[SOURCE_NAMES]


class SourceSettings(Section, frozen=True):
    """Settings for reading GPUs."""

    use: Annotated[
        tuple[SourceName, ...],
        about(
            "The sources that may be used. The best one that works is chosen, whatever the order "
            "here, and the others fill its gaps.",
            min_length=1,
        ),
    ] = SOURCE_NAMES
    exporter_url: Annotated[
        str, about("The metrics endpoint of this node's own dcgm-exporter.")
    ] = "http://127.0.0.1:9400/metrics"
    kernel_log: Annotated[
        str, about("The kernel's log device, which is read for XID errors. Empty: do not read it.")
    ] = "/dev/kmsg"

    def __post_init__(self) -> None:
        try:
            url = urlsplit(self.exporter_url)
            usable = url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
        except ValueError:
            usable = False
        if not usable:
            raise ValueError("exporter_url must be a URL such as http://127.0.0.1:9400/metrics")
