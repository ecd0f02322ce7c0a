"""What gpuwarden writes on an owner, and what it reads from one. No I/O."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec import Struct

from gpuwarden_common.errors import UserError
from gpuwarden_common.kubernetes import kueue
from gpuwarden_common.kubernetes.managed_fields import Path, manager_entries, managers_of, value_at
from gpuwarden_common.kubernetes.pods import SNOOZE as SNOOZE
from gpuwarden_common.kubernetes.pods import Json
from gpuwarden_common.kubernetes.settings import FIELD_MANAGER
from gpuwarden_common.text import moment
from gpuwarden_sinks.reclaim.cluster import Restart
from gpuwarden_sinks.reclaim.settings import OwnerKind

WARNING = "gpuwarden.io/reclaim-warning"
UNDO = "gpuwarden.io/reclaim-undo"
UNDO_VERSION = 1

REVERT_WITHIN_MS = 3_600_000
"""A restart this soon counts as a revert. A later one is just someone going back to work."""
_AUTOMATION = re.compile(r"argo|flux|keda|kueue|controller|operator|scaler", re.IGNORECASE)
_NOW = "{now}"

Scalar = bool | int | str | None


class Undo(Struct, kw_only=True, omit_defaults=True):
    """The undo record. `jobs` has the UIDs, by name, of a CronJob's Jobs that were suspended too.

    `kueue_workloads` has the same of the Workloads that were deactivated. If the owner has one of
    its own, the owner is not changed, and `path` is the Workload's field. A release that does not
    know of Workloads then refuses the undo, as the path is not the owner's.

    `uid` is the owner's own, because annotations get copied: a Deployment's to its ReplicaSets,
    and anyone's into a saved manifest.
    """

    version: int
    id: str
    uid: str
    at_ms: int
    path: Path
    before: Scalar
    after: Scalar
    jobs: dict[str, str] = {}
    kueue_workloads: dict[str, str] = {}

    @property
    def leaves_owner_to_kueue(self) -> bool:
        return self.path == kueue.ACTIVE and bool(self.kueue_workloads)


def annotations(body: Json) -> Mapping[str, str]:
    return body["metadata"].get("annotations") or {}


def path_of(kind: OwnerKind) -> Path:
    return tuple(kind.field.split(".")) if kind.field else _annotation(kind.annotation)


def stop_value(kind: OwnerKind, now_ms: int) -> Scalar:
    return moment(now_ms) if kind.value == _NOW else kind.value


def is_stopped(kind: OwnerKind, body: Json) -> bool:
    value = value_at(body, path_of(kind))
    return value is not None if kind.value == _NOW else bool(value == kind.value)


def change(
    values: Mapping[str, str | None], path: Path = (), value: Scalar = None
) -> dict[str, Any]:
    """Return a merge patch of annotations and one field. None removes."""
    patch: dict[str, Any] = {"metadata": {"annotations": dict(values)}}
    if path:
        parent = patch
        for key in path[:-1]:
            parent = parent.setdefault(key, {})
        parent[path[-1]] = value
    return patch


def read_undo(body: Json) -> Undo | None:
    """Return the owner's own undo record. Raise UserError if this release cannot read it."""
    if (text := annotations(body).get(UNDO)) is None:
        return None
    try:
        undo = msgspec.json.decode(text, type=Undo)
    except msgspec.DecodeError:
        undo = None
    if undo is None or undo.version != UNDO_VERSION:
        raise UserError(
            f"The annotation {UNDO} of {body['metadata']['name']} is damaged, or from a newer "
            "gpuwarden. Use that release, or restore the workload by hand and remove it."
        )
    return undo if undo.uid == body["metadata"]["uid"] else None


def snoozed_until(body: Json, now_ms: int) -> str | None:
    """Return a snooze that is in force."""
    text = annotations(body).get(SNOOZE)
    return text if text is not None and is_snoozed(text, now_ms) else None


def is_snoozed(until: str, now_ms: int) -> bool:
    """A snooze that is not a time lasts until it is removed."""
    until_ms = _parse_ms(until)
    return until_ms is None or until_ms > now_ms


def was_undone(body: Json) -> bool:
    """Whether any gpuwarden server undid the stop, which leaves a snooze and no undo record."""
    snoozers = [entry.get("manager") for entry in managers_of(body, _annotation(SNOOZE))]
    return UNDO not in annotations(body) and FIELD_MANAGER in snoozers


def restart_of(body: Json, path: Path, stopped_at_ms: int, now_ms: int | None = None) -> Restart:
    """Name who undid a stop. Give `now_ms` if that has only just happened.

    A field that was removed has no manager, so then the latest writer is the likeliest.
    """
    owning = managers_of(body, path)
    writers = [
        entry
        for entry in owning or manager_entries(body)
        if entry.get("manager") != FIELD_MANAGER and entry.get("subresource") != "status"
    ]
    latest = max(writers, key=lambda entry: entry.get("time") or "", default={})
    manager = str(latest.get("manager") or "")[:128]
    if now_ms is None and owning:
        now_ms = _parse_ms(latest.get("time") or "")
    soon = now_ms is not None and now_ms - stopped_at_ms < REVERT_WITHIN_MS
    reverted = soon or bool(owning and _AUTOMATION.search(manager))
    named = manager if owning else f"probably {manager}"
    return Restart("reverted" if reverted else "resumed", named if manager else "someone")


def _annotation(key: str) -> Path:
    return "metadata", "annotations", key


def _parse_ms(text: str) -> int | None:
    try:
        parsed = datetime.fromisoformat(text.strip())
        return round(parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp() * 1000)
    except (ValueError, OverflowError):
        return None
