"""`gpuwarden replay`."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from gpuwarden_cli.config import options
from gpuwarden_cli.config.loader import load_settings
from gpuwarden_cli.config.settings import Settings
from gpuwarden_common import clock
from gpuwarden_common.errors import UserError
from gpuwarden_common.times import parse_moment

if TYPE_CHECKING:
    from gpuwarden_agent.recordings.context import Arrival, ReadContext

_OTHER, _HINTS = "Other inputs", "Details that a file may lack"


def _option(name: str, metavar: str, help: str, panel: str | None = None) -> object:
    return Option(name, metavar=metavar, help=help, rich_help_panel=panel, show_default=False)


def command(
    files: Annotated[
        list[str] | None,
        Argument(
            metavar="FILE...",
            show_default=False,
            help="dcgm-exporter text, OpenMetrics, Prometheus query JSON, nvidia-smi CSV, "
            "dcgmi dmon logs or gpuwarden telemetry; gzipped or not; - for standard input.",
        ),
    ] = None,
    json: options.Json = False,
    html: Annotated[
        Path | None, _option("--html", "FILE", "Also write the report as one page, for mailing.")
    ] = None,
    config: options.Config = None,
    price: Annotated[
        float | None, _option("--price", "USD_PER_GPU_HOUR", "Default: from prices.file.")
    ] = None,
    kafka: Annotated[
        str | None, _option("--kafka", "HOST:PORT", "Publish to the telemetry topic, and exit.")
    ] = None,
    prometheus: Annotated[
        str | None,
        _option(
            "--prometheus",
            "URL",
            "Read dcgm-exporter's metrics there. Token: $GPUWARDEN_PROMETHEUS_TOKEN.",
            _OTHER,
        ),
    ] = None,
    from_kafka: Annotated[
        str | None, _option("--from-kafka", "HOST:PORT", "Read the telemetry kept there.", _OTHER)
    ] = None,
    since: Annotated[
        str | None, _option("--since", "WHEN", "Such as 12h or 2026-03-01. Default: 7d.", _OTHER)
    ] = None,
    until: Annotated[str | None, _option("--until", "WHEN", "Default: now.", _OTHER)] = None,
    every_point: Annotated[
        bool,
        Option(
            "--every-point", help="With --prometheus: never thin the data.", rich_help_panel=_OTHER
        ),
    ] = False,
    columns: Annotated[
        str | None, _option("--columns", "A,B,C", "The fields of a CSV with no header.", _HINTS)
    ] = None,
    interval: Annotated[
        float | None,
        _option(
            "--interval",
            "SECONDS",
            "Time between samples that have no timestamps. With --prometheus: read one this often.",
            _HINTS,
        ),
    ] = None,
    gpus: Annotated[
        int | None, _option("--gpus", "N", "GPUs in a CSV with no index or uuid.", _HINTS)
    ] = None,
) -> None:
    """Report the waste in a recording or a Prometheus, and what would have paged or been reclaimed.

    It changes nothing and alerts nobody. To try other settings on the past, add --config.
    """
    from gpuwarden_agent.recordings.context import ReadContext
    from gpuwarden_cli.output.html_report import check_writable, write_html
    from gpuwarden_cli.replay import replaying

    _check_range("--price", price, 0, 1e6)
    _check_range("--gpus", gpus, 1, 128)
    if kafka is not None and from_kafka is not None:
        raise UserError("--kafka publishes and --from-kafka reads. Give one of them.")
    if html and kafka is not None:
        raise UserError("--kafka only publishes, so --html has no report to write. Drop one flag.")
    if html:
        check_writable(html)
    settings = load_settings(
        config, kafka=from_kafka if kafka is None else kafka, prometheus=prometheus
    )
    inputs = bool(files) + (prometheus is not None) + (from_kafka is not None)
    # With no other input, a time range means the Prometheus in the settings.
    if not inputs and (since or until) and settings.prometheus.url:
        inputs, prometheus = 1, settings.prometheus.url
    if inputs > 1 or (not inputs and sys.stdin.isatty()):
        raise UserError("Give one input: FILE..., --prometheus URL or --from-kafka HOST:PORT.")
    _check_range("--interval", interval, *((1, 300) if prometheus else (0.001, 86_400)))
    context = ReadContext(
        cluster=settings.cluster,
        columns=tuple(columns.removeprefix("--query-gpu=").split(",")) if columns else (),
        interval_ms=None if interval is None else round(interval * 1000),
        gpus=gpus,
    )
    if prometheus is None:
        arrivals = _read(files or [], from_kafka, (since, until), settings, context)
    else:
        from gpuwarden_cli.replay.prometheus import read_prometheus

        # What is published must be whole, and old facts must not replace the live ones.
        arrivals = read_prometheus(
            settings,
            _times(since, until),
            context,
            may_thin=kafka is None and interval is None and not every_point,
            with_facts=kafka is None,
            with_prices=price is None,
        )
    arrivals = replaying.priced(arrivals, price, settings)
    if kafka is None:
        report = replaying.analyze(arrivals, settings, context)
        if html:
            write_html(report.build(), html)
        report.print(json)
    else:
        replaying.publish(arrivals, settings, context, json)


def _check_range(flag: str, value: float | None, least: float, most: float) -> None:
    if value is not None and not least <= value <= most:
        raise UserError(f"{flag} is {value:g}. Give a number from {least:g} to {most:,.0f}.")


def _read(
    files: list[str],
    from_kafka: str | None,
    span: tuple[str | None, str | None],
    settings: Settings,
    context: "ReadContext",
) -> Iterator["Arrival"]:
    if from_kafka is not None:
        from gpuwarden_agent.recordings.kafka import read_kafka

        from_ms, to_ms = _times(*span)
        return read_kafka(settings.kafka, from_ms, to_ms if span[1] else None, context)
    if any(span):
        raise UserError("--since and --until go with --prometheus or --from-kafka, not files.")
    from gpuwarden_agent.recordings.files import read_files

    return read_files(files or ["-"], context)


def _times(since: str | None, until: str | None) -> tuple[int, int]:
    now_ms = clock.now_ms()
    to_ms = parse_moment("--until", until, now_ms) if until else now_ms
    from_ms = parse_moment("--since", since or "7d", now_ms if since else to_ms)
    if from_ms >= to_ms:
        raise UserError("--since is not before --until, or now. Give an earlier time.")
    return from_ms, to_ms
