"""The base of all engine state, which is also the checkpoint's format."""

from collections.abc import Hashable
from functools import lru_cache
from typing import TypeVar

from msgspec import Struct

H = TypeVar("H", bound=Hashable)
S = TypeVar("S", bound="Stored")


class Stored(Struct, array_like=True, gc=False):
    """State that is checkpointed by position.

    Add fields at the end, with defaults. Any other change needs a new format version and a
    migration. The garbage collector does not track these, so they must never form a cycle.
    """


def written_often(cls: type[S]) -> type[S]:
    """Give a class Python's own attribute stores, which take 5 ns where msgspec's take 24.

    msgspec's only keep the garbage collector informed, and it does not track these classes.
    """
    for name in ("__setattr__", "__delattr__"):
        setattr(cls, name, getattr(object, name))
    return cls


@lru_cache(maxsize=1024, typed=True)
def _first_seen(value: Hashable) -> Hashable:
    return value


def shared(value: H) -> H:
    """Return an equal value seen lately, so that a fleet keeps one copy of a model or an owner."""
    return _first_seen(value)  # type: ignore[return-value]
