"""Who wrote a field of an object last, from its managedFields."""

from collections.abc import Mapping, Sequence
from typing import Any

from gpuwarden_common.kubernetes.pods import Json
from gpuwarden_common.kubernetes.settings import FIELD_MANAGER

Path = tuple[str, ...]


def value_at(body: Json, path: Sequence[str]) -> Any:
    value: Any = body
    for key in path:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def managers_of(body: Json, path: Path) -> list[Json]:
    """Return the entries of managedFields that own a field."""
    return [entry for entry in manager_entries(body) if _fields_below(entry, path) is not None]


def we_manage(body: Json, path: Path) -> bool:
    """Whether gpuwarden wrote a field last. A value changed and changed back is not its own."""
    if not manager_entries(body):
        return True
    # A custom resource may be tracked only down to one of the field's parents.
    owning = managers_of(body, path) or [
        entry
        for entry in manager_entries(body)
        for depth in range(1, len(path))
        if _fields_below(entry, path[:depth]) == {}
    ]
    return any(entry.get("manager") == FIELD_MANAGER for entry in owning)


def manager_entries(body: Json) -> list[Json]:
    return body["metadata"].get("managedFields") or []


def _fields_below(entry: Json, path: Path) -> Any:
    return value_at(entry, ["fieldsV1", *(f"f:{key}" for key in path)])
