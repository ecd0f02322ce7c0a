"""A seeded fleet's three hours, what an undisturbed run makes of them, and a run to disturb."""

import asyncio
import csv
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from decimal import Decimal
from functools import cache
from itertools import chain
from pathlib import Path
from random import Random
from typing import get_args

import pytest
from msgspec.structs import replace

from gpuwarden_agent.simulator.simulator import Simulator
from gpuwarden_cli.replay.pipeline import Pipeline
from gpuwarden_common.waste import HARDWARE, WASTE_CAUSES
from gpuwarden_schemas import INCIDENTS, USAGE, Demand, NodeUsage, Verdict
from gpuwarden_sinks.history.export import export
from gpuwarden_sinks.history.history import History
from gpuwarden_sinks.history.requests import ExportRequest
from gpuwarden_sinks.history.scope import Scope
from gpuwarden_sinks.history.settings import HistorySettings
from gpuwarden_stream.engine.settings import Rules
from tests.support.alerts import open_alerts
from tests.support.messages import gpu, pod, sample
from tests.support.stack import metric

HOUR_MS = 3_600_000
STEP_MS = 60_000
END_MS = int(time.time()) // 3600 * HOUR_MS - HOUR_MS
TABLES = ("usage", "gpus", "jobs", "findings")
# A worker's ticks follow the wall clock, which no two runs share. Silence has tests of its own.
NEVER_SECONDS = 86_400


@cache
def steps(seed, spare_nodes=0):
    """Return each minute's messages. Pods and nodes come and go, and every trouble begins."""
    simulator = Simulator(END_MS, gpus=132, seed=seed, churn=True)
    return [
        [
            *(m for m in simulator.step(at_ms, STEP_MS) if not isinstance(m, Demand)),
            _hog(at_ms, minute),
            *(_spare(at_ms, number) for number in range(spare_nodes)),
        ]
        for minute, at_ms in enumerate(range(END_MS - 3 * HOUR_MS, END_MS, STEP_MS))
    ]


def _hog(at_ms, minute):
    """Whatever the seed, an alert comes and goes every half hour."""
    hog = gpu(0.0, pod(f"hog-{minute // 30}"), memory_used_mib=1144)
    return sample(at_ms, [hog], "hogs", interval_ms=STEP_MS)


def _spare(at_ms, number):
    """Beyond 50 nodes in a partition, the engine staggers its work."""
    return sample(at_ms, [gpu(0.0, uuid=f"GPU-s{number}")], f"spare-{number}", interval_ms=STEP_MS)


class Undisturbed:
    """What the engine and history make of the same steps, in one process.

    `alerts` are the keys of those that are open, and `pages` counts how often each has opened.
    """

    def __init__(self):
        self._pipeline = Pipeline(Rules(silent_seconds=NEVER_SECONDS))
        self.fleet, self.usage = self._pipeline.fleet, []
        self._pipeline.on_usage.append(self.usage.append)
        self.alerts, self.pages = set(), Counter()

    def hear(self, step):
        for message in step:
            self._pipeline.driver.feed(message)
        self._pipeline.flush()
        # A node's later faults join the page of its incident.
        faults = [
            f for f in self.fleet.open.values() if (f.kind, f.severity) == ("health", "critical")
        ]
        joined = tuple(
            f.uuid
            for f in faults
            if any(o.node == f.node and o.since_ms < f.since_ms for o in faults)
        )
        keys = open_alerts(self.fleet.open.values(), END_MS)
        alerts = {key for key in keys if not key.endswith(joined)}
        self.pages.update(alerts - self.alerts)
        self.alerts = alerts

    def usd(self, verdicts):
        rows = (row for span in spans_of(self.usage).values() for row in span.holdings)
        return sum(row.cost_nano_usd.get(verdict, 0) for row in rows for verdict in verdicts) / 1e9

    def tables(self):
        return asyncio.run(_tables([*self.usage, *findings_of(self.fleet).values()]))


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
    """An alert that opens while its predecessor is being closed has a number."""
    return dedup_key.partition("#")[0].removesuffix("/critical")


def _rows(text):
    return sorted(csv.DictReader(text.splitlines()), key=_without_waste)


def _without_waste(row):
    return [value for name, value in row.items() if not name.startswith("waste_")]


async def _tables(records):
    with tempfile.TemporaryDirectory() as folder:
        history, path = History(Path(folder), HistorySettings()), Path(folder, "table.csv")
        for record in records:
            history.add(record)
        await history.flush()
        tables = {}
        for question in (ExportRequest(table=table) for table in TABLES):
            await history.read(lambda db, q=question: export(Scope.of(db, q, END_MS), q, path))
            tables[question.table] = _rows(path.read_text())
        await history.close()
        return tables


class Run:
    """The story, told to real daemons a few minutes at a time."""

    def __init__(self, stack, pagerduty, seed, spare_nodes=0):
        self.stack, self.pagerduty = stack, pagerduty
        self.random = Random(seed)
        self._untold = list(steps(seed, spare_nodes))
        self.expected = Undisturbed()
        stack.set(rules__silent_seconds=NEVER_SECONDS).page(pagerduty)

    def tell(self, minutes, *, heard=True):
        """Publish so many minutes at once. Without `heard`, the test has them lost."""
        told, self._untold = self._untold[:minutes], self._untold[minutes:]
        assert len(told) == minutes, "The story is over"
        for step in told if heard else ():
            self.expected.hear(step)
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

        with ThreadPoolExecutor(1) as teller:
            told = teller.submit(tell)
            assert reached.wait(120), told.result(0)
            time.sleep(self.random.uniform(0, 0.1))
            yield
            told.result()

    @contextmanager
    def missing_the_past(self):
        """Only what is still open when the block ends may be paged for."""
        self.check_pages()
        paged, due = self._paged(), self.expected.pages.copy()
        yield
        assert set(self.expected.pages - due) - self.expected.alerts, "Nothing came and went"
        self.check_pages()
        assert set(self._paged() - paged) <= self.expected.alerts

    def finish(self, server):
        """Tell the rest, and hold pages, ledger, topics and history against the undisturbed run."""
        self.tell(len(self._untold))
        assert len(self.expected.pages) > len(self.expected.alerts) > 5
        tables = self.expected.tables()
        self.check_pages()
        self.stack.wait(lambda: self._check_ledger(server))
        self.stack.wait(self._check_topics)
        self.stack.wait(lambda: self._check_history(server, tables))
        self.check_pages()

    def check_pages(self):
        """An alert that came and went in the story's quick time may have paged, but not twice."""

        def same_are_open():
            open_keys = sorted(map(_alert_key, self.pagerduty.open_alerts))
            assert open_keys == sorted(self.expected.alerts)
            return True

        self.stack.wait(same_are_open)
        assert not self._paged() - self.expected.pages
        assert not self.pagerduty.rejected

    def _paged(self):
        return Counter(_alert_key(alert.dedup_key) for alert in self.pagerduty.alerts)

    def _check_ledger(self, server):
        for labels, verdicts in (({}, get_args(Verdict)), ({"verdict": "idle"}, ["idle"])):
            spent = metric(server, "gpuwarden_spend_usd_total", **labels)
            assert spent == pytest.approx(self.expected.usd(verdicts), rel=1e-12)
        return True

    def _check_topics(self):
        fleet = self.stack.fleet()
        assert findings_of(fleet) == findings_of(self.expected.fleet)
        assert states_of(fleet) == states_of(self.expected.fleet)
        assert spans_of(self.stack.messages(USAGE)) == spans_of(self.expected.usage)
        return True

    def _check_history(self, server, tables):
        for table in reversed(TABLES):
            rows = _rows(server.get(f"/api/v1/export?table={table}").text)
            assert list(map(_without_waste, rows)) == list(map(_without_waste, tables[table]))
            if table == "usage":
                _check_waste(rows, tables[table], self.stack.messages(INCIDENTS))
        return True


def _check_waste(rows, undisturbed_rows, incidents):
    """A victim's time moves to `hardware`. How much depends on when a server saw the incident."""
    victims = {
        (victim.node, device, victim.holder.namespace, victim.holder.name)
        for incident in incidents
        for victim in incident.victims
        for device in victim.devices
    }
    for row, undisturbed in zip(rows, undisturbed_rows, strict=True):
        device = "/".join(filter(None, (row["uuid"], row["instance"])))
        if (row["node"], device, row["namespace"], row["holder_name"]) not in victims:
            assert row == undisturbed
            continue
        for unit, whole in (("ms", "observed_ms"), ("usd", "cost_usd")):
            columns = {cause: f"waste_{cause}_{unit}" for cause in WASTE_CAUSES}
            gained = {
                cause: Decimal(row[name] or 0) - Decimal(undisturbed[name] or 0)
                for cause, name in columns.items()
            }
            hardware = gained.pop(HARDWARE)
            assert max(gained.values()) <= 0, row
            # Hardware also takes busy time, and earlier rows have what it took of never_used.
            assert -gained["idle"] - gained["stalled"] <= hardware <= Decimal(row[whole] or 0), row
