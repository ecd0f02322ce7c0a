"""The base of all engine state, which is also the checkpoint's format."""

from collections.abc import Hashable
from functools import lru_cache
from typing import TypeVar, cast

from msgspec import Struct

H = TypeVar("H", bound=Hashable)


class Stored(Struct, array_like=True, gc=False):
    """State that is checkpointed by position.

    Add fields at the end, with defaults. Any other change needs a new format version and a
    migration. The garbage collector does not track these, so they must never form a cycle.
    """


@lru_cache(maxsize=1024, typed=True)
def _first_seen(value: Hashable) -> Hashable:
    return value


def shared(value: H) -> H:
    """Return an equal value seen lately, so that a fleet keeps one copy of a model or an owner."""
    return cast(H, _first_seen(value))
