"""The record of which alerts have been sent, or may have been, to a destination."""

from collections.abc import Collection, Mapping
from typing import Literal

from msgspec import Struct

from gpuwarden_common.findings import SEVERITY_RANK
from gpuwarden_schemas import Secret, Severity
from gpuwarden_sinks.alerts.alert import Alert


class Address(Struct, frozen=True):
    """Enough to resolve an alert after its receiver is removed from the settings.

    `receiver` is a type and a name, such as `pagerduty.oncall`. `secret` says where the secret is
    kept, and never holds its value.
    """

    receiver: str
    url: str = ""
    secret: Secret | None = None

    @property
    def type(self) -> str:
        return self.receiver.partition(".")[0]


class Sent(Struct, frozen=True):
    """An alert under the `id` that the destination knows it by.

    `opening` and `closing` are written before the request, and mean that it may have arrived.
    A finding above `severity` pages again.
    """

    id: str
    state: Literal["opening", "open", "closing"]
    severity: Severity
    alert: Alert


def worst_live(key: str, records: Mapping[str, Sent]) -> Sent | None:
    """Return an alert's most severe record that is not being closed."""
    live = (r for r in records.values() if r.alert.key == key and r.state != "closing")
    return max(live, key=lambda r: (SEVERITY_RANK[r.severity], r.id), default=None)


Edits = Mapping[tuple[str, str], Sent | None]
"""New records by subject and id. None deletes one."""


class SentAlerts:
    """One destination's records, in memory."""

    def __init__(self) -> None:
        self._records: dict[str, dict[str, Sent]] = {}

    def __len__(self) -> int:
        return sum(map(len, self._records.values()))

    def subjects(self) -> Collection[str]:
        return self._records.keys()

    def of(self, subject: str) -> Mapping[str, Sent]:
        return self._records.get(subject, {})

    def write(self, edits: Edits) -> None:
        for (subject, id_), sent in edits.items():
            records = self._records.setdefault(subject, {})
            if sent is not None:
                records[id_] = sent
            else:
                records.pop(id_, None)
            if not records:
                del self._records[subject]
