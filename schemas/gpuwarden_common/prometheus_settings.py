"""Settings for the Prometheus that has dcgm-exporter's metrics."""

import re
from typing import Annotated

from gpuwarden_common.settings import Section, about
from gpuwarden_schemas import Secret


class PrometheusSettings(Section, frozen=True):
    """The Prometheus that scrapes dcgm-exporter, or another server with its query API."""

    url: Annotated[
        str, about("Its URL, up to /api/v1. `run` then follows it. `agent` needs `--prometheus`.")
    ] = ""
    token: Annotated[
        Secret | None, about("Bearer token. Without one, `GPUWARDEN_PROMETHEUS_TOKEN` is used.")
    ] = None
    headers: Annotated[
        dict[str, str | Secret],
        about("Extra headers, such as Mimir's `X-Scope-OrgID`. A value is text or a secret."),
    ] = {}
    past_hours: Annotated[
        float, about("How far back `run` and `agent` read on their first start.", ge=0, le=720)
    ] = 6
    delay_seconds: Annotated[
        float, about("How far they stay behind. Make it the scrape timeout.", gt=0, le=60)
    ] = 10

    def __post_init__(self) -> None:
        for name in self.headers:
            if not re.fullmatch(r"[\w-]+", name, re.ASCII):
                raise ValueError("a header's name has only letters, digits and dashes")
