"""The user's price file, followed as it changes.

prices = PriceFile(settings.prices)  # Raises UserError if the file is wrong at the start.
sample = prices.priced(sample)
usd_per_hour = prices.node_price("gpu-7")
"""

import logging
from functools import lru_cache
from pathlib import Path

from msgspec.structs import replace

from gpuwarden_agent.prices.settings import PriceSettings
from gpuwarden_agent.prices.table import NodeEntry, Offering, PriceTable, read_table
from gpuwarden_common.errors import UserError
from gpuwarden_schemas import NodeSample

log = logging.getLogger(__name__)

_NO_OFFERING = Offering()
_LOOKUPS_KEPT = 1 << 17


class PriceFile:
    """Gives prices from the last good content of the file. With no file, nothing has a price."""

    def __init__(self, settings: PriceSettings) -> None:
        self._path = Path(settings.file).expanduser() if settings.file else None
        self._version = self._current_version()
        self._most_gpus: dict[str, int] = {}
        self._warned = False
        self._use(read_table(self._path) if self._path else PriceTable())

    def table(self) -> PriceTable:
        """Return the current content, which is a new object after each good edit."""
        self._refresh()
        return self._table

    def node_price(self, node: str, offering: Offering = _NO_OFFERING) -> float | None:
        """Return a whole node's dollars per hour. GPU prices are not summed: samples carry them."""
        self._refresh()
        entry = self._for_node(node, offering)
        return (entry.usd_per_hour or None) if entry else None

    def node_gpus(self, node: str, offering: Offering) -> int | None:
        """Return how many physical GPUs share a node's price, if the file says."""
        entry = self._for_node(node, offering)
        return entry.gpus if entry else None

    def priced(self, sample: NodeSample) -> NodeSample:
        """Return the sample with a price on each GPU that has none and whose price is certain."""
        if self._path is None or not sample.gpus:
            return sample
        self._refresh()
        if entry := self._for_node(sample.node, _NO_OFFERING):
            prices = [self._share(entry, sample)] * len(sample.gpus)
        else:
            prices = [self._for_model(gpu.model) for gpu in sample.gpus]
        gpus = tuple(
            replace(gpu, price_usd_per_hour=price) if price and not gpu.price_usd_per_hour else gpu
            for gpu, price in zip(sample.gpus, prices, strict=True)
        )
        return replace(sample, gpus=gpus)

    def _share(self, entry: NodeEntry, sample: NodeSample) -> float | None:
        if entry.gpus:
            return entry.usd_per_hour / max(entry.gpus, len(sample.gpus))
        if sample.lists_all_gpus:
            # A GPU that falls off the bus does not raise the price of the others.
            count = max(len(sample.gpus), self._most_gpus.get(sample.key, 0))
            self._most_gpus[sample.key] = count
            return entry.usd_per_hour / count
        if entry.usd_per_hour and not self._warned:
            self._warned = True
            log.warning(
                "The price of node %s cannot be divided here, because %s may not list all its "
                "GPUs. Add gpus = N to its [[node]] table in %s.",
                *(sample.node, sample.source, self._path),
            )
        return None

    def _refresh(self) -> None:
        version = self._current_version()
        if self._path is None or version == self._version:
            return
        self._version = version
        if version and not version[0]:
            return  # Editors empty a file just before they write it.
        try:
            self._use(read_table(self._path))
        except UserError as error:
            log.warning("%s The last good prices stay in use.", error)
        else:
            log.info("Read new prices from %s", self._path)

    def _use(self, table: PriceTable) -> None:
        self._table = table
        self._for_node = lru_cache(_LOOKUPS_KEPT)(table.for_node)
        self._for_model = lru_cache(_LOOKUPS_KEPT)(table.for_model)

    def _current_version(self) -> tuple[int, int, int] | None:
        if self._path is None:
            return None
        try:
            status = self._path.stat()
        except OSError:
            return None
        return status.st_size, status.st_ctime_ns, status.st_ino
