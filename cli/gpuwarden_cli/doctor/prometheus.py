"""Whether Prometheus has current GPU metrics, and which of the exporter's fields it lacks."""

import asyncio
import re
from collections.abc import Iterator

from gpuwarden_agent.formats.fields import BY_NAME
from gpuwarden_agent.prometheus.follower import NO_METRICS
from gpuwarden_agent.recordings.context import ReadContext
from gpuwarden_agent.recordings.prometheus import PrometheusReader
from gpuwarden_agent.sources.base import NodeReading
from gpuwarden_cli.config.settings import Settings
from gpuwarden_cli.doctor.check import Check
from gpuwarden_cli.doctor.readings import lacking
from gpuwarden_common.clock import now_ms
from gpuwarden_common.errors import UserError
from gpuwarden_common.prometheus import PrometheusClient
from gpuwarden_common.text import counted, duration
from gpuwarden_common.times import MINUTE_MS
from gpuwarden_schemas import NodeSample

AREA = "prometheus"
_SPAN_MS = 3 * MINUTE_MS


async def check_prometheus(settings: Settings) -> list[Check]:
    try:
        return await asyncio.to_thread(lambda: list(_checks(settings)))
    except UserError as error:
        return [Check(AREA, "metrics", "problem", str(error))]


def _checks(settings: Settings) -> Iterator[Check]:
    client = PrometheusClient.from_settings(settings.prometheus, timeout_seconds=30)
    context = ReadContext(cluster=settings.cluster)
    to_ms = now_ms() - round(settings.prometheus.delay_seconds * 1000)
    pages = PrometheusReader(client, context).pages(to_ms - _SPAN_MS, to_ms)
    latest = list({sample.key: sample for page in pages for sample in page}.values())
    if not latest:
        raise UserError(f"For the last {duration(_SPAN_MS)}, {client.name} {NO_METRICS}")
    gpus, nodes = [gpu for sample in latest for gpu in sample.gpus], counted(len(latest), "node")
    every = duration(max(sample.interval_ms for sample in latest))
    found = f"{client.name} has {counted(len(gpus), 'GPU')} on {nodes}, scraped every {every}."
    yield Check(AREA, "metrics", "ok", found)
    for note in context.notes:
        yield Check(AREA, "labels", "warning", note)
    if settings.cluster not in (clusters := {sample.cluster for sample in latest}):
        detail = f'Nodes get no owners. Set cluster = "{min(clusters)}", as in the label `cluster`.'
        yield Check(AREA, "cluster", "warning", detail)
    if not any(device.holders for gpu in gpus for device in gpu.instances or (gpu,)):
        detail = (
            "No series names a pod or job, so holders are guesses, which page nobody. Set "
            "DCGM_EXPORTER_KUBERNETES=true for the exporter, or DCGM_HPC_JOB_MAPPING_DIR on Slurm."
        )
        yield Check(AREA, "holders", "warning", detail)
    yield from _missing_fields(latest)


def _missing_fields(latest: list[NodeSample]) -> Iterator[Check]:
    readings = [NodeReading(each.source, list(each.gpus), each.lists_all_gpus) for each in latest]
    needs = [need for need in lacking(readings) if need.fields]
    for need in needs:
        lines = tuple(_line(number, need.reading) for number in need.fields)
        yield Check(AREA, need.reading, "warning", need.without, lines)
    if not needs:
        yield Check(AREA, "readings", "ok", "Every field that the rules use is there.")


def _line(number: int, reading: str) -> str:
    name = next(name for name, field in BY_NAME.items() if field.id == number)
    is_counter = re.search("ENERGY|REPLAY|ECC|RETIRED", name)
    return f"{name}, {'counter' if is_counter else 'gauge'}, {reading}"
