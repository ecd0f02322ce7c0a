"""`gpuwarden demo`: a simulated fleet, with results in seconds and then a live dashboard."""

import asyncio
import logging
import os
import sys
import tempfile
import threading
from pathlib import Path
from typing import Annotated

from msgspec.structs import replace
from typer import Option

from gpuwarden_cli.config.loader import load_settings
from gpuwarden_cli.config.options import SERVER_ADDRESS, Config, Listen
from gpuwarden_cli.config.settings import Settings
from gpuwarden_cli.output.terminal import say
from gpuwarden_common.errors import UserError
from gpuwarden_common.text import counted

_TRY_THESE = ("status", "explain churn-study", "cost --by team", "insights", "fragmentation")
_TREATED_AS_REAL = (
    "A server that reads these topics treats this fleet as real: it pages its receivers, and "
    "counts the cost in its history. To keep it apart, set another kafka.prefix."
)


def command(
    gpus: Annotated[int, Option(min=8, max=100_000, metavar="N", help="Fleet size.")] = 100,
    seed: Annotated[int, Option(metavar="N", help="The same seed gives the same fleet.")] = 0,
    as_json: Annotated[bool, Option("--json", help="Print the report as JSON, and exit.")] = False,
    listen: Listen = SERVER_ADDRESS,
    kafka: Annotated[
        str | None,
        Option(
            metavar="HOST:PORT",
            help="Only publish its telemetry to these brokers. A server that reads them treats "
            "the fleet as real, and pages for it.",
        ),
    ] = None,
    config: Config = None,
) -> None:
    """Try gpuwarden on a simulated fleet. It needs no GPU, and no settings."""
    from gpuwarden_cli.daemons.runtime import run_daemon

    if as_json and kafka is not None:
        raise UserError("With --kafka the demo only publishes, and has no report. Drop one flag.")
    settings = load_settings(config, kafka=kafka)
    if kafka is not None:
        run_daemon(settings, _publish(settings, gpus, seed, listen))
        return
    with tempfile.TemporaryDirectory(prefix="gpuwarden-demo-") as folder:
        if as_json:
            asyncio.run(_report(gpus, seed, Path(folder)))
        else:
            # Log lines about made-up actions would bury the report, and alarm its reader.
            quiet = replace(settings, log_level="warning")
            logging.getLogger("gpuwarden_sinks.quarantine").setLevel(logging.ERROR)
            run_daemon(quiet, _serve(settings, gpus, seed, Path(folder), listen))


async def _report(gpus: int, seed: int, folder: Path) -> None:
    from gpuwarden_cli.daemons.demo import Demo

    await Demo(gpus, seed, folder).report_past(as_json=True)


async def _serve(settings: Settings, gpus: int, seed: int, folder: Path, listen: str) -> None:
    from gpuwarden_cli.client.server import server_urls
    from gpuwarden_cli.daemons.demo import Demo
    from gpuwarden_cli.daemons.tokens import server_token

    # The token is the user's own, in the usual place, so that `ack` and `reclaim undo` find it.
    demo = Demo(gpus, seed, folder, server_token(settings))
    waiting: str | None = "Simulating the past hours."
    async with demo.server.listening(listen, lambda: waiting) as url, asyncio.TaskGroup() as group:
        say(f"Simulating {counted(gpus, 'GPU')}. Every workload and price is made up.", "cyan")
        await demo.report_past(as_json=False)
        await demo.server.history.flush()
        group.create_task(demo.server.run())
        group.create_task(demo.live())
        _invite(url, elsewhere=server_urls(settings)[0] != url)
        waiting = None


async def _publish(settings: Settings, gpus: int, seed: int, listen: str) -> None:
    from gpuwarden_agent.kafka.publisher import Publisher
    from gpuwarden_agent.simulator.simulator import Simulator
    from gpuwarden_cli.daemons.demo import clock_ms, live_steps, past_steps
    from gpuwarden_cli.daemons.runtime import new_registry, serving
    from gpuwarden_cli.replay.backfill import backfilling

    registry, now_ms = new_registry(), clock_ms()
    simulator = Simulator(now_ms, gpus=gpus, seed=seed)
    publisher = Publisher(settings.kafka, registry, buffer_bytes=(64 << 20) + 2048 * gpus)
    async with serving(listen, registry, publisher.not_ready), asyncio.TaskGroup() as group:
        say(f"Publishing {counted(gpus, 'simulated GPU')} as the cluster `simulated`.")
        say(_TREATED_AS_REAL, "yellow")
        async with backfilling(settings) as past:
            for step in past_steps(now_ms, gpus):
                for message in simulator.step(*step):
                    await past.publish(message)
        group.create_task(publisher.run())
        async for step in live_steps(now_ms):
            for message in simulator.step(*step):
                publisher.publish(message)


def _invite(url: str, *, elsewhere: bool) -> None:
    say()
    say(f"The dashboard is live at {url}. Ctrl-C stops it.", "bold")
    say("In another terminal, try:")
    for words in _TRY_THESE:
        say(f"  gpuwarden {words}{f' --server {url}' if elsewhere else ''}")
    # Without a display, webbrowser would start a text browser over this terminal.
    display = sys.platform == "darwin" or os.getenv("DISPLAY") or os.getenv("WAYLAND_DISPLAY")
    if display and sys.stdout.isatty():
        import webbrowser

        threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
