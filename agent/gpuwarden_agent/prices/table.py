"""The content of a price file, and which of its entries applies."""

import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from gpuwarden_common.errors import UserError
from gpuwarden_common.limits import GPUS_PER_NODE_MAX
from gpuwarden_common.settings import Section
from gpuwarden_common.toml import read_toml

USD_PER_HOUR_MAX = 1e6
_REMEDY = (
    "Write [[node]] tables with name or instance_type, and [[gpu]] tables with model, "
    "each with usd_per_hour"
)

_Usd = Annotated[float, msgspec.Meta(ge=0, le=USD_PER_HOUR_MAX)]


class Offering(NamedTuple):
    """An instance type, capacity type and zone. An empty field is unknown."""

    instance_type: str = ""
    capacity_type: str = ""
    zone: str = ""


class NodeEntry(Section, frozen=True):
    """The price of a whole node. `gpus` is for sources that do not list them all."""

    usd_per_hour: _Usd
    name: str = ""
    instance_type: str = ""
    capacity_type: str = ""
    zone: str = ""
    gpus: Annotated[int, msgspec.Meta(ge=1, le=GPUS_PER_NODE_MAX)] | None = None

    def __post_init__(self) -> None:
        if not (self.name or self.instance_type):
            raise ValueError("it has neither name nor instance_type")
        if self.capacity_type not in ("", "on-demand", "spot", "reserved"):
            raise ValueError("capacity_type must be on-demand, spot or reserved")

    def matches(self, node: str, offering: Offering) -> bool:
        tests = zip((self.instance_type, self.capacity_type, self.zone), offering, strict=True)
        return all(wanted in ("", actual) for wanted, actual in tests) and (
            not self.name or fnmatchcase(node, self.name)
        )

    def precision(self) -> tuple[int, bool, bool, bool]:
        spelled_out = len(re.sub(r"[*?]|\[.*?\]", "", self.name))
        return spelled_out, bool(self.instance_type), bool(self.capacity_type), bool(self.zone)


class GpuEntry(Section, frozen=True):
    """The price of one physical GPU."""

    usd_per_hour: _Usd
    model: str

    def __post_init__(self) -> None:
        if not _words(self.model):
            raise ValueError("model is empty")


class PriceTable(Section, frozen=True):
    """A price file. The most specific entry applies, and the first one wins a tie."""

    node: tuple[NodeEntry, ...] = ()
    gpu: tuple[GpuEntry, ...] = ()

    def for_node(self, node: str, offering: Offering) -> NodeEntry | None:
        matching = (entry for entry in self.node if entry.matches(node, offering))
        return max(matching, key=NodeEntry.precision, default=None)

    def for_model(self, model: str) -> float | None:
        # Whole words, or the price of an A10 would be given to every A100.
        words = _words(model)
        matching = (entry for entry in self.gpu if _words(entry.model) <= words)
        best = max(matching, key=lambda entry: len(_words(entry.model)), default=None)
        return (best.usd_per_hour or None) if best else None


def read_table(path: Path) -> PriceTable:
    """Read a price file, or raise UserError."""
    try:
        return msgspec.convert(read_toml(path, "price file", "prices.file"), PriceTable)
    except msgspec.ValidationError as error:
        raise UserError(f"The price file {path} is wrong{_located(error)}. {_REMEDY}.") from None


def _located(error: msgspec.ValidationError) -> str:
    cause, _, place = str(error).partition(" - at `$.")
    place = re.sub(r"(\w+)\[(\d+)\]", lambda m: f"[[{m[1]}]] number {int(m[2]) + 1}", place)
    place = place.rstrip("`").replace(".", ", ")
    cause = cause.removeprefix("Object ").replace("`float`", "a number").replace("`str`", "text")
    return f"{f' at {place}' if place else ''}: {cause[:1].lower()}{cause[1:]}"


def _words(model: str) -> frozenset[str]:
    return frozenset(re.findall(r"[^\W_]+", model.casefold()))
