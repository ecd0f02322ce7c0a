"""Turns recorded telemetry into a report, or publishes it to Kafka."""

import asyncio
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from gpuwarden_agent.prices.file import PriceFile
from gpuwarden_agent.recordings.context import Arrival, ReadContext
from gpuwarden_cli.config.settings import Settings
from gpuwarden_cli.output.report import input_notes
from gpuwarden_cli.output.terminal import print_json, say
from gpuwarden_cli.replay.caveats import CaveatNotes
from gpuwarden_cli.replay.pipeline import Pipeline
from gpuwarden_cli.replay.report import Report
from gpuwarden_common.errors import UserError
from gpuwarden_common.text import counted, printable, rfc3339
from gpuwarden_schemas import TELEMETRY, Acknowledgement, NodeSample, Tick
from gpuwarden_sinks.backtest.backtest import Backtest
from gpuwarden_sinks.backtest.report_models import SkippedRows


def priced(
    arrivals: Iterable[Arrival], price: float | None, settings: Settings
) -> Iterator[Arrival]:
    """Give every GPU this price, or if it is None, use the price file. 0 means unpriced."""
    prices = PriceFile(settings.prices) if price is None else None
    for message, broker_ms in arrivals:
        if isinstance(message, NodeSample):
            if prices:
                # A log may be of only some GPUs, so only an agent's list can divide a node's price.
                whole = message.lists_all_gpus and bool(message.agent_id)
                gpus = prices.priced(replace(message, lists_all_gpus=whole)).gpus
                message = replace(message, gpus=gpus)
            else:
                for gpu in message.gpus:
                    gpu.price_usd_per_hour = price or None
        yield Arrival(message, broker_ms)


def analyze(arrivals: Iterable[Arrival], settings: Settings, context: ReadContext) -> Report:
    """Return the report of these messages, with the backtest of these settings."""
    pipeline = Pipeline(settings.rules)
    report = Report(pipeline, Backtest(pipeline.fleet, settings.alerts, settings.reclaim))
    caveats = CaveatNotes()
    pipeline.fleet.on_node.append(caveats.on_node)
    samples = 0
    with report.collecting(), _progress(context):
        for message, broker_ms in arrivals:
            report.has_owners = context.has_owners
            samples += isinstance(message, NodeSample)
            pipeline.feed(message, broker_ms)
        pipeline.finish()
    if not samples:
        raise UserError("The telemetry has no samples of GPUs. Try an earlier --since.")
    report.notes += [*context.notes, *caveats.notes()]
    if dropped := pipeline.driver.engine.dropped_samples:
        report.notes.append(
            f"Left {counted(dropped, 'sample')} out of windows and costs, for being dated in the "
            "future or before the node's latest one. Faults in them still count."
        )
    report.skipped, report.dropped_values = _skipped(context), dict(context.dropped)
    return report


def publish(
    arrivals: Iterable[Arrival], settings: Settings, context: ReadContext, as_json: bool
) -> None:
    with _progress(context):
        sent = asyncio.run(_send(arrivals, settings, context))
    topic, skipped = TELEMETRY.name(settings.kafka.prefix), _skipped(context)
    if as_json:
        left_out = {"skipped": skipped, "dropped_values": context.dropped, "notes": context.notes}
        print_json({"published": sent, "topic": topic} | left_out)
        return
    say(f"Published {counted(sent, 'message')} to {topic}.")
    for note in (*context.notes, *input_notes(skipped, context.dropped)):
        say(note)


async def _send(arrivals: Iterable[Arrival], settings: Settings, context: ReadContext) -> int:
    from gpuwarden_cli.replay.backfill import backfilling, latest_published

    too_old: Counter[str] = Counter()
    async with backfilling(settings) as publisher:
        latest_ms = await latest_published(settings.kafka)
        for message, _ in arrivals:
            if isinstance(message, NodeSample):
                if message.at_ms <= latest_ms.get(message.key, -1):
                    too_old[message.key] += 1
                # A past sending time would be taken for a wrong clock.
                await publisher.publish(replace(message, sent_at_ms=None, replayed=True))
            elif not isinstance(message, Tick | Acknowledgement):
                # Ticks are the worker's own, and an old acknowledgement must clear no new fault.
                await publisher.publish(message)
    if too_old:
        key = next(iter(too_old))
        context.note(
            f"{counted(too_old.total(), 'sample')} of {counted(len(too_old), 'node')} will add no "
            f"time or cost, because later ones were already published: {key} has samples up to "
            f"{rfc3339(latest_ms[key])}. Publish the oldest range first, or use another "
            "kafka.prefix."
        )
    return publisher.sent


def _skipped(context: ReadContext) -> list[SkippedRows]:
    return [
        SkippedRows(file, reason, skips.count, skips.lines)
        for file, reasons in context.skipped.items()
        for reason, skips in reasons.items()
    ]


@contextmanager
def _progress(context: ReadContext) -> Iterator[None]:
    if not sys.stderr.isatty():
        yield
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
    ) as bar:
        tasks = {"": bar.add_task("", visible=False)}

        def show(doing: str, share: float | None) -> None:
            if doing not in tasks:
                bar.remove_task(tasks.popitem()[1])
                tasks[doing] = bar.add_task(printable(doing), total=None if share is None else 1)
            bar.update(tasks[doing], completed=max(0, share or 0))

        context.progress = show
        yield
