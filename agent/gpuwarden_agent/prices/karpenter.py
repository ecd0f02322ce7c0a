"""Karpenter's live estimate of what each instance offering costs."""

import asyncio
import logging
from collections.abc import Iterable, Mapping

from prometheus_client.parser import text_string_to_metric_families

from gpuwarden_agent.prices.settings import PriceSettings
from gpuwarden_agent.prices.table import USD_PER_HOUR_MAX, Offering
from gpuwarden_common.errors import UserError
from gpuwarden_common.problem_log import ProblemLog
from gpuwarden_common.prometheus import PrometheusClient, PrometheusError

log = logging.getLogger(__name__)

# Karpenter added `offering_` to the name in 0.36.
PRICE_METRICS = (
    "karpenter_cloudprovider_instance_type_offering_price_estimate",
    "karpenter_cloudprovider_instance_type_price_estimate",
)
_QUERY = f"max by (instance_type, capacity_type, zone) ({' or '.join(PRICE_METRICS)})"
_TIMEOUT_SECONDS = 20
_RETRY_SECONDS = 30
_CONNECTIONS_MAX = 16

_Reading = tuple[Mapping[str, str | None], float]


class KarpenterPrices:
    """`prices` is replaced whenever one changes, and is kept through an outage."""

    def __init__(self, settings: PriceSettings) -> None:
        self._settings = settings
        self.setting = "prices.karpenter_url" if settings.karpenter_url else "prices.prometheus_url"
        self.wanted = bool(settings.karpenter_url or settings.prometheus_url)
        self._problem_log = ProblemLog(log)
        self.problem = ""
        self.prices: dict[Offering, float] = {}
        self.tried = not self.wanted

    @property
    def failing(self) -> bool:
        return bool(self.problem)

    async def run(self) -> None:
        while self.wanted:
            await self.refresh()
            wait = self._settings.refresh_seconds
            await asyncio.sleep(min(wait, _RETRY_SECONDS) if self.failing else wait)

    async def refresh(self) -> None:
        try:
            readings = await (self._scrape() if self._settings.karpenter_url else self._query())
            self.problem = "" if readings else "the answer has no price estimates"
        except (OSError, ValueError, UserError) as error:
            readings, self.problem = [], _cause(error)
        if self.problem:
            self._problem_log.report(
                f"Cannot read Karpenter's prices: {self.problem}. The last ones stay in use. "
                f"Check {self.setting}."
            )
        self.take(readings)
        self.tried = True

    def take(self, readings: Iterable[_Reading]) -> None:
        # Merged, because a Karpenter that has just started lists only some offerings.
        prices = dict(self.prices)
        for labels, usd in readings:
            offering = Offering(*(labels.get(label) or "" for label in Offering._fields))
            # A reservation is shown at almost nothing, only so that Karpenter prefers it.
            if (
                0 < usd <= USD_PER_HOUR_MAX
                and all(offering)
                and offering.capacity_type != "reserved"
            ):
                prices[offering] = usd
            else:
                prices.pop(offering, None)
        if prices != self.prices:
            self.prices = prices

    async def _scrape(self) -> list[_Reading]:
        """Only the leader has prices, and Karpenter's Service picks a replica per connection."""
        for _ in range(_CONNECTIONS_MAX):
            text = await _fetch(self._settings.karpenter_url)
            if readings := await asyncio.to_thread(_parse_metrics, text):
                return readings
        return []

    async def _query(self) -> list[_Reading]:
        token = self._settings.prometheus_token
        client = PrometheusClient(
            self._settings.prometheus_url,
            token=lambda: token.reveal() if token else "",
            token_setting="prices.prometheus_token",
            timeout_seconds=_TIMEOUT_SECONDS,
            use_proxy_variables=False,
        )
        result = await client.query_async("query", query=_QUERY)
        return [(series.metric, float(series.value[1])) for series in result if series.value]


def _parse_metrics(text: str) -> list[_Reading]:
    wanted = "\n".join(line for line in text.split("\n") if line.startswith(PRICE_METRICS))
    return [
        (sample.labels, sample.value)
        for family in text_string_to_metric_families(wanted + "\n")
        for sample in family.samples
        if sample.name in PRICE_METRICS
    ]


async def _fetch(url: str) -> str:
    """Avoid aiohttp's own messages: they repeat the URL, which may hold a password."""
    import aiohttp  # It is slow to load, and a replay reads prices from Prometheus.

    timeout = aiohttp.ClientTimeout(total=_TIMEOUT_SECONDS)
    try:
        async with (
            aiohttp.ClientSession(timeout=timeout, raise_for_status=True) as session,
            session.get(url) as response,
        ):
            return await response.text("utf-8")
    except aiohttp.ClientResponseError as error:
        raise UserError(f"the answer was {error.status}") from None
    except aiohttp.ClientSSLError:
        raise UserError("the server's certificate is not trusted") from None
    except aiohttp.ClientError:
        raise ConnectionError from None


def _cause(error: Exception) -> str:
    if isinstance(error, PrometheusError):
        return error.cause
    if isinstance(error, UserError):
        return str(error).rstrip(".")
    if isinstance(error, OSError):
        return "nothing answers"
    return "the answer is not in the expected format"
