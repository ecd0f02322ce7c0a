"""`gpuwarden doctor`."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from itertools import groupby

import typer

from gpuwarden_cli.config.loader import load_settings
from gpuwarden_cli.config.options import Config, Json, Kafka, Nodes, Prometheus, SshUser
from gpuwarden_cli.config.settings import Settings
from gpuwarden_cli.doctor.check import Check
from gpuwarden_cli.output import terminal
from gpuwarden_common.errors import UserError
from gpuwarden_common.text import counted

_STYLES = {"ok": "green", "note": "dim", "warning": "yellow", "problem": "bold red"}


def command(
    config: Config = None,
    kafka: Kafka = None,
    nodes: Nodes = None,
    ssh_user: SshUser = None,
    json: Json = False,
    prometheus: Prometheus = None,
) -> None:
    """Say what this machine and these settings can see and reach, and what to change.

    It sends no alert and changes nothing. It exits with 1 if something that is set does not work.
    """
    settings = load_settings(config, kafka=kafka, prometheus=prometheus).over_ssh(nodes, ssh_user)
    logging.disable()  # Whatever a part would log is in the report.
    checks = asyncio.run(_examine(settings))
    problems, warnings = (sum(c.status == kind for c in checks) for kind in ("problem", "warning"))
    if json:
        terminal.print_json({"ok": not problems, "checks": checks})
    else:
        for area, group in groupby(checks, key=lambda check: check.area):
            rows = [
                (terminal.styled(c.status, _STYLES[c.status]), c.subject, c.detail) for c in group
            ]
            terminal.print_table(area[0].upper() + area[1:], ("Status", "Check", "Result"), rows)
        if lines := [line for check in checks for line in check.exporter_lines]:
            terminal.say()
            terminal.say("Add what your GPUs support to dcgm-exporter's metrics file:", "bold")
            for line in lines:
                terminal.say(line)
        terminal.say()
        terminal.say(f"{counted(problems, 'problem')}, {counted(warnings, 'warning')}.", "bold")
    raise typer.Exit(1 if problems else 0)


async def _examine(settings: Settings) -> list[Check]:
    from gpuwarden_cli.doctor import gpus, kafka, prometheus, schedulers, server

    async def guarded(area: str, run: Callable[[Settings], Awaitable[list[Check]]]) -> list[Check]:
        try:
            return await run(settings)
        except UserError as error:
            return [Check(area, "settings", "problem", str(error))]

    groups = await asyncio.gather(
        guarded(
            "nodes", prometheus.check_prometheus if settings.prometheus.url else gpus.check_nodes
        ),
        guarded("prices", server.check_karpenter),
        guarded("kafka", kafka.check_kafka),
        guarded("kubernetes", schedulers.check_kubernetes),
        guarded("slurm", schedulers.check_slurm),
        guarded("server", server.check_state),
        guarded("server", server.check_alerts),
        guarded("secrets", server.check_secrets),
    )
    return [check for group in groups for check in group]
