"""The metrics page of the node's dcgm-exporter."""

import time
from typing import Final
from urllib.parse import urlsplit

import aiohttp

from gpuwarden_agent.formats.exporter import ROUNDS_WITH_FREE_MIN, LineParser, read_page
from gpuwarden_agent.formats.fields import Dropped
from gpuwarden_agent.formats.xid_counts import XidCounts
from gpuwarden_agent.sources.base import NodeReading, SourceContext
from gpuwarden_common.errors import SourceUnavailable

_TIMEOUT_SECONDS: Final = 5
_PAGE_BYTES_MAX: Final = 8 << 20
_REMEDY: Final = "Start dcgm-exporter, or set sources.exporter_url."


class ExporterSource:
    name = "dcgm-exporter"

    def __init__(self, context: SourceContext) -> None:
        self._url = context.settings.exporter_url
        parts = urlsplit(self._url)
        # A password or a token may be in the rest of the URL.
        self._safe_url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self._parser = LineParser()
        self._session: aiohttp.ClientSession | None = None
        self._is_exporter = self._names_holders = False
        self._rounds_with_free = 0
        self._xid_counts = XidCounts()

    async def read(self) -> NodeReading:
        text = await self._fetch()
        dropped = Dropped()
        scrape = read_page(text, self._parser, dropped)
        if len(scrape.nodes) > 1:
            first, second, *_ = sorted(scrape.nodes)
            raise SourceUnavailable(
                f"{self._safe_url} serves the GPUs of {len(scrape.nodes)} hosts, such as "
                f"{first!r} and {second!r}, and an agent reads one. Set sources.exporter_url to "
                "this node's own dcgm-exporter."
            )
        gpus = scrape.gpus(self._xid_counts, round(time.monotonic() * 1000))
        self._is_exporter |= bool(gpus)
        # One that lists only allocated GPUs lists none on a free node, which is not silent.
        if not gpus and (
            dropped or (text.strip() and not self._is_exporter and "DCGM" not in text.upper())
        ):
            raise SourceUnavailable(f"{self._safe_url} serves no readable DCGM metrics. {_REMEDY}")
        if scrape.names_holders and not self._names_holders:
            # Until now, the labels may only have been missing.
            self._names_holders, self._rounds_with_free = True, 0
        if scrape.names_holders == self._names_holders:
            devices = (device for gpu in gpus for device in gpu.instances or (gpu,))
            self._rounds_with_free += any(not device.holders for device in devices)
        return NodeReading(
            self.name,
            gpus,
            lists_all_gpus=self._rounds_with_free >= ROUNDS_WITH_FREE_MIN,
            minors=scrape.minors,
            buses=scrape.buses,
            dropped=dropped,
        )

    async def close(self) -> None:
        if self._session:
            await self._session.close()
            self._session = None

    async def _fetch(self) -> str:
        self._session = self._session or aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(total=_TIMEOUT_SECONDS),
            headers={"Accept": "text/plain", "Accept-Encoding": "identity"},
        )
        try:
            async with self._session.get(self._url, allow_redirects=False) as response:
                if response.status != 200:
                    raise self._failure(f"it answered {response.status}")
                page = bytearray()
                async for chunk in response.content.iter_any():
                    page += chunk
                    if len(page) > _PAGE_BYTES_MAX:
                        raise self._failure("its page is over 8 MiB")
                return page.decode(errors="replace")
        except TimeoutError:
            raise self._failure(f"no answer in {_TIMEOUT_SECONDS} s") from None
        except aiohttp.ClientSSLError:
            raise self._failure("the TLS handshake failed") from None
        except aiohttp.ClientConnectorError:
            raise self._failure("nothing answers there") from None
        except (aiohttp.ClientError, OSError, ValueError):
            raise self._failure("its answer was cut short, or is not HTTP") from None

    def _failure(self, cause: str) -> SourceUnavailable:
        return SourceUnavailable(f"Cannot read {self._safe_url}: {cause}. {_REMEDY}")
