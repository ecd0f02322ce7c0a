"""A seeded fleet's three hours, what an undisturbed run makes of them, and a run to disturb."""

import asyncio
import tempfile
import threading
import time
from collections import Counter
from contextlib import contextmanager
from functools import cache, cached_property
from itertools import chain
from pathlib import Path
from random import Random

import pytest
from msgspec.structs import replace

from gpuwarden_agent.simulator.simulator import Simulator
from gpuwarden_cli.pipeline import Pipeline
from gpuwarden_schemas import USAGE, Demand, NodeUsage
from gpuwarden_sinks.alerts.alert import open_alerts
from gpuwarden_sinks.history.export import export
from gpuwarden_sinks.history.history import History
from gpuwarden_sinks.history.questions import ExportQuestion
from gpuwarden_sinks.history.scope import Scope
from gpuwarden_sinks.history.settings import HistorySettings
from gpuwarden_stream.engine.settings import Rules
from tests.support.stack import metric

HOUR_MS = 3_600_000
STEP_MS = 60_000
END_MS = int(time.time()) // 3600 * HOUR_MS - HOUR_MS
TABLES = ("usage", "gpus", "jobs", "findings")
# A worker's ticks follow the wall clock, which no two runs share. Silence has tests of its own.
NEVER_SECONDS = 86_400


@cache
def steps(seed):
    """Return each minute's messages. Pods and nodes come and go, and every trouble begins."""
    simulator = Simulator(END_MS, gpus=132, seed=seed, churn=True)
    return [
        [message for message in simulator.step(at_ms, STEP_MS) if not isinstance(message, Demand)]
        for at_ms in range(END_MS - 3 * HOUR_MS, END_MS, STEP_MS)
    ]


class Undisturbed:
    """What the engine and history make of these steps, in one process."""

    def __init__(self, steps):
        pipeline = Pipeline(Rules(silent_seconds=NEVER_SECONDS), ticks=False)
        usage = []
        pipeline.on_usage.append(usage.append)
        self.alerts, self.pages = set(), Counter()
        for step in steps:
            for message in step:
                pipeline.feed(message)
            pipeline.flush()
            alerts = set(open_alerts(pipeline.fleet.open.values(), END_MS))
            self.pages.update(alerts - self.alerts)
            self.alerts = alerts
        self.findings, self.spans = findings_of(pipeline.fleet), spans_of(usage)
        self.states = states_of(pipeline.fleet)
        self._records = [*usage, *self.findings.values()]
        rows = [row for span in self.spans.values() for row in span.holdings]
        self.usd = sum(sum(row.cost_nano_usd.values()) for row in rows) / 1e9
        self.idle_usd = sum(row.cost_nano_usd.get("idle", 0) for row in rows) / 1e9

    @cached_property
    def tables(self):
        return asyncio.run(_tables(self._records))


@cache
def undisturbed(seed):
    return Undisturbed(steps(seed))


def findings_of(fleet):
    return {id_: replace(f, offset=None) for id_, f in (fleet.open | fleet.resolved).items()}


def states_of(fleet):
    """A state shows the readings of the moment that it was sent, so only judgements compare."""
    return {
        key: [(d.uuid, d.verdict, d.verdict_since_ms, d.health, d.holdings) for d in node.devices]
        for key, node in fleet.nodes.items()
    }


def spans_of(usage):
    spans = {}
    for record in usage:
        if isinstance(record, NodeUsage):
            first = spans.setdefault((record.key, record.from_ms), record)
            assert record == first, "A repeated span differs from the first"
    return {place: replace(span, offset=0) for place, span in spans.items()}


def _alert_key(dedup_key):
    return dedup_key.removesuffix("/critical")


async def _tables(records):
    with tempfile.TemporaryDirectory() as folder:
        history, path = History(Path(folder), HistorySettings()), Path(folder, "table.csv")
        for record in records:
            history.add(record)
        await history.flush()
        tables = {}
        for question in (ExportQuestion(table=table) for table in TABLES):
            await history.read(lambda db, q=question: export(Scope.of(db, q, END_MS), q, path))
            tables[question.table] = sorted(path.read_text().splitlines())
        await history.close()
        return tables


class Run:
    """The story, told to real daemons a few minutes at a time."""

    def __init__(self, stack, pagerduty, seed):
        self.stack, self.pagerduty = stack, pagerduty
        self.random = Random(seed)
        self._seed = seed
        self._untold = list(steps(seed))
        self._heard = []
        stack.set(rules__silent_seconds=NEVER_SECONDS).page(pagerduty)

    def tell(self, minutes, *, heard=True):
        """Publish so many minutes at once. Without `heard`, the test has them lost."""
        told, self._untold = self._untold[:minutes], self._untold[minutes:]
        assert len(told) == minutes, "The story is over"
        self._heard += told if heard else []
        self.stack.publish(chain.from_iterable(told))

    @contextmanager
    def telling(self, minutes):
        """Publish in the background, and enter the block at a seeded moment in the middle."""
        moment, reached = self.random.randrange(1, minutes), threading.Event()

        def tell():
            for minute in range(minutes):
                self.tell(1)
                if minute + 1 == moment:
                    reached.set()
                time.sleep(0.08)

        teller = threading.Thread(target=tell, daemon=True)
        teller.start()
        assert reached.wait(120)
        time.sleep(self.random.uniform(0, 0.1))
        yield
        teller.join()

    def expected(self):
        whole = self._heard == steps(self._seed)
        return undisturbed(self._seed) if whole else Undisturbed(self._heard)

    def finish(self, server):
        """Tell the rest, and hold topics, pages, ledger and history against the undisturbed run."""
        self.tell(len(self._untold))
        expected = self.expected()
        assert len(expected.findings) > len(expected.alerts) > 5 and expected.idle_usd > 0
        self.check_pages(expected)
        self.stack.wait(lambda: self._check_ledger(server, expected))
        self.stack.wait(lambda: self._check_topics(expected))
        self.stack.wait(lambda: self._check_history(server, expected))
        self.check_pages(expected)

    def paged(self):
        return Counter(_alert_key(alert.dedup_key) for alert in self.pagerduty.alerts)

    @contextmanager
    def missing_the_past(self):
        """Only what is still open when the block ends may be paged for."""
        before = self.expected()
        self.check_pages(before)
        paged = self.paged()
        yield
        after = self.expected()
        assert set(after.pages - before.pages) - after.alerts, "Nothing came and went meanwhile"
        self.check_pages(after)
        assert set(self.paged() - paged) <= after.alerts

    def check_pages(self, expected):
        """An alert that came and went in the story's quick time may have paged, but not twice."""

        def same_are_open():
            assert sorted(map(_alert_key, self.pagerduty.open_alerts)) == sorted(expected.alerts)
            return True

        self.stack.wait(same_are_open)
        assert not self.paged() - expected.pages
        assert not self.pagerduty.rejected

    def _check_ledger(self, server, expected):
        for labels, usd in (({}, expected.usd), ({"verdict": "idle"}, expected.idle_usd)):
            spent = metric(server, "gpuwarden_spend_usd_total", **labels)
            assert spent == pytest.approx(usd, rel=1e-12)
        return True

    def _check_topics(self, expected):
        fleet = self.stack.fleet()
        assert findings_of(fleet) == expected.findings
        assert states_of(fleet) == expected.states
        assert spans_of(self.stack.messages(USAGE)) == expected.spans
        return True

    def _check_history(self, server, expected):
        for table in reversed(TABLES):
            rows = server.get(f"/api/v1/export?table={table}").text.splitlines()
            assert sorted(rows) == expected.tables[table]
        return True
