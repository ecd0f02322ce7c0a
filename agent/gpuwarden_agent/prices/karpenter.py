"""Karpenter's live estimate of what each instance offering costs."""

import asyncio
import logging
from collections.abc import Iterable, Mapping

import aiohttp
import msgspec
from prometheus_client.parser import text_string_to_metric_families

from gpuwarden_agent.prices.settings import PriceSettings
from gpuwarden_agent.prices.table import USD_PER_HOUR_MAX, Offering
from gpuwarden_common.errors import UserError

log = logging.getLogger(__name__)

# Karpenter added `offering_` to the name in 0.36.
_METRICS = (
    "karpenter_cloudprovider_instance_type_offering_price_estimate",
    "karpenter_cloudprovider_instance_type_price_estimate",
)
_QUERY = f'max by (instance_type, capacity_type, zone) ({{__name__=~"{"|".join(_METRICS)}"}})'
_TIMEOUT_SECONDS = 20
_RETRY_SECONDS = 30

_Reading = tuple[Mapping[str, str], float]


class _Series(msgspec.Struct):
    metric: dict[str, str]
    value: tuple[float, str]


class _Vector(msgspec.Struct):
    result: list[_Series]


class _Answer(msgspec.Struct):
    data: _Vector


class KarpenterPrices:
    """`prices` is replaced whenever one changes, and stands through an outage."""

    def __init__(self, settings: PriceSettings) -> None:
        self._settings = settings
        self._setting = (
            "prices.karpenter_url" if settings.karpenter_url else "prices.prometheus_url"
        )
        self._wanted = bool(settings.karpenter_url or settings.prometheus_url)
        self.complaint = ""
        self.prices: dict[Offering, float] = {}
        self.tried = not self._wanted
        self.failing = False

    async def run(self) -> None:
        while self._wanted:
            await self.refresh()
            wait = self._settings.refresh_seconds
            await asyncio.sleep(min(wait, _RETRY_SECONDS) if self.failing else wait)

    async def refresh(self) -> None:
        try:
            readings = await self._read()
            complaint = "" if readings else "the answer has no price estimates"
        except (aiohttp.ClientError, OSError, msgspec.DecodeError, ValueError, UserError) as error:
            readings, complaint = [], _cause(error)
        if complaint and complaint != self.complaint:
            log.warning(
                "Cannot read Karpenter's prices: %s. The last ones stay in force. Check %s.",
                *(complaint, self._setting),
            )
        self._take(readings)
        self.complaint, self.failing, self.tried = complaint, bool(complaint), True

    def _take(self, readings: Iterable[_Reading]) -> None:
        # Merged, because a Karpenter that has just started lists only some offerings.
        prices = dict(self.prices)
        for labels, usd in readings:
            offering = Offering(*(labels.get(label, "") for label in Offering._fields))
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

    async def _read(self) -> list[_Reading]:
        timeout = aiohttp.ClientTimeout(total=_TIMEOUT_SECONDS)
        async with aiohttp.ClientSession(timeout=timeout, raise_for_status=True) as session:
            if self._settings.karpenter_url:
                async with session.get(self._settings.karpenter_url) as answer:
                    return await asyncio.to_thread(_parse_metrics, await answer.text("utf-8"))
            token = self._settings.prometheus_token
            async with session.get(
                self._settings.prometheus_url.rstrip("/") + "/api/v1/query",
                params={"query": _QUERY},
                headers={"Authorization": f"Bearer {token.reveal()}"} if token else {},
            ) as answer:
                vector = msgspec.json.decode(await answer.read(), type=_Answer).data
            return [(series.metric, float(series.value[1])) for series in vector.result]


def _parse_metrics(text: str) -> list[_Reading]:
    wanted = "\n".join(line for line in text.split("\n") if line.startswith(_METRICS))
    return [
        (sample.labels, sample.value)
        for family in text_string_to_metric_families(wanted + "\n")
        for sample in family.samples
        if sample.name in _METRICS
    ]


def _cause(error: Exception) -> str:
    """Never the library's own words: they repeat the URL, which may hold a password."""
    if isinstance(error, UserError):
        return str(error).rstrip(".")
    if isinstance(error, aiohttp.ClientResponseError):
        return f"the answer was {error.status}"
    if isinstance(error, aiohttp.ClientSSLError):
        return "the server's certificate is not trusted"
    if isinstance(error, aiohttp.ClientError | OSError):
        return "nothing answers"
    return "the answer is not in the expected format"
