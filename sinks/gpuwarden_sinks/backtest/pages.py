"""The pages that would have gone out. Only subjects whose findings changed are looked at."""

from collections import defaultdict
from collections.abc import Iterator

from gpuwarden_common.findings import SEVERITY_RANK
from gpuwarden_sinks.alerts.alert import Alert, open_alerts
from gpuwarden_sinks.alerts.settings import AlertSettings, Route
from gpuwarden_sinks.backtest.result import LISTED_MAX, Page
from gpuwarden_sinks.fleet.open_findings import FindingIndex
from gpuwarden_sinks.fleet.view import Fleet


class Pages:
    """Follows each receiver's alerts. With no receiver set, one called `default` stands in."""

    def __init__(self, fleet: Fleet, settings: AlertSettings) -> None:
        self.listed: list[Page] = []
        self.count = 0
        self._routes: dict[str, Route] = {**settings.receivers} or {"default": Route()}
        self._board = FindingIndex(fleet)
        self._changed: set[str] = set()
        self._alerts: dict[tuple[str, str], dict[str, Alert]] = {}
        self._sent: defaultdict[tuple[str, str], list[Page]] = defaultdict(list)
        self._board.on_change.append(lambda subject, _: self._changed.add(subject))

    def tick(self, now_ms: int) -> None:
        for subject in sorted(self._changed):
            new: dict[tuple[str, str], Page] = {}
            for receiver in self._routes:
                for alert in self._risen(receiver, subject, now_ms):
                    page = new.setdefault((alert.key, alert.severity), _page(alert, now_ms))
                    page.receivers.append(receiver)
                    self._sent[receiver, alert.key].append(page)
            self.count += len(new)
            self.listed += list(new.values())[: LISTED_MAX - len(self.listed)]
        self._changed.clear()

    def _risen(self, receiver: str, subject: str, now_ms: int) -> Iterator[Alert]:
        """Bring one receiver's alerts on a subject up to date, and yield those that page."""
        before = self._alerts.pop((receiver, subject), {})
        route = self._routes[receiver]
        after = open_alerts(self._board.findings(subject), now_ms, [route], before)
        if after:
            self._alerts[receiver, subject] = after
        for key in before.keys() - after.keys():
            for page in self._sent.pop((receiver, key)):
                page.resolved_at_ms = now_ms
        for key, alert in after.items():
            rank = SEVERITY_RANK[before[key].severity] if key in before else -1
            if SEVERITY_RANK[alert.severity] > rank:
                yield alert


def _page(alert: Alert, now_ms: int) -> Page:
    return Page(
        at_ms=now_ms,
        key=alert.key,
        severity=alert.severity,
        kinds=alert.kinds,
        summary=alert.summary,
        receivers=[],
    )
