"""The input of `replay --prometheus`: samples, thinned if there are many, and the nodes' facts."""

import gc
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Final

from gpuwarden_agent.formats.metric_names import field_named
from gpuwarden_agent.recordings.context import Arrival, ReadContext
from gpuwarden_agent.recordings.prometheus import RETRIES, PrometheusReader
from gpuwarden_agent.recordings.prometheus_facts import PastFacts
from gpuwarden_cli.config.settings import Settings
from gpuwarden_cli.replay.moments import STEP_MS_MAX
from gpuwarden_cli.replay.thinning import ThinningReader
from gpuwarden_common.errors import UserError
from gpuwarden_common.prometheus import PrometheusClient, QueryTooLarge, seconds
from gpuwarden_common.text import duration, moment
from gpuwarden_common.times import DAY_MS, HOUR_MS, MINUTE_MS
from gpuwarden_schemas import Tick

THINNED_FROM_SAMPLES = 250_000
_COUNTED_KEYS: Final = ("gpu_util_percent", "engine_ratio", "memory_used_mib", "power_watts")
_TICK_MS: Final = 2 * MINUTE_MS
"""With rarer ticks, a node between two thinned samples could pass for silent."""


def read_prometheus(
    settings: Settings,
    span: tuple[int, int],
    context: ReadContext,
    *,
    may_thin: bool,
    with_facts: bool,
    with_prices: bool,
) -> Iterator[Arrival]:
    """Yield the messages of one span of time, which must have samples."""
    from_ms, to_ms = span
    client = PrometheusClient.from_settings(settings.prometheus, on_warning=context.note)
    context.progress(f"Reading {client.name}", 0)
    reader = PrometheusReader(client, context, RETRIES)
    names = client.metric_names(from_ms, to_ms)
    hours = _stored_samples(reader, names, from_ms, to_ms) if may_thin else {}
    after_ms, until_ms = from_ms - 1, to_ms
    if hours:
        after_ms, until_ms = max(after_ms, min(hours) - HOUR_MS - 1), max(hours)
    if thins := sum(hours.values()) >= THINNED_FROM_SAMPLES:
        gc.set_threshold(100_000)  # Pages make many objects and few cycles.
        reader = ThinningReader(client, context, settings.rules, max(hours.values()))
        context.note(
            "The data was thinned: changes of holder, verdict and health were kept, and the time "
            f"between them was averaged over up to {duration(STEP_MS_MAX)}. Pages and reclaims "
            "may show up to that much later. To read all of it, add --every-point."
        )
    teams, policies = settings.cluster_agent.team_labels, settings.rules.label_keys
    prices = settings.prices if with_prices else None
    facts = PastFacts(reader, names, context, teams, policies, prices)
    first_ms, ticks = None, _Ticks()
    for page in reader.pages(after_ms, until_ms):
        first_ms = page[0].at_ms if page and first_ms is None else first_ms
        for message in facts.with_facts(page) if with_facts and page else page:
            if thins:
                yield from map(Arrival, ticks.before(message.at_ms))
            yield Arrival(message)
    if first_ms is None:
        raise UserError(
            f"{client.name} has no dcgm-exporter metrics, such as DCGM_FI_DEV_GPU_UTIL, from "
            f"{moment(from_ms)} to {moment(to_ms)}. "
            "Check that it scrapes dcgm-exporter, or reach further back with --since."
        )
    if with_facts:
        facts.note_what_was_missing()
    if first_ms - from_ms > (to_ms - from_ms) / 10:
        context.note(
            f"{client.name} has no GPU metrics for the first {duration(first_ms - from_ms)}."
        )


def _stored_samples(
    reader: PrometheusReader, names: Iterable[str], from_ms: int, to_ms: int
) -> dict[int, int]:
    """Return the number of GPU-samples in each hour that has any, by the hour's end."""
    hours: Counter[int] = Counter()
    for name in names:
        if (field := field_named(name)) and field.key.startswith((*_COUNTED_KEYS, "DEV_FB_USED")):
            for end_ms in range(to_ms, from_ms - 1, -DAY_MS):
                start_ms = end_ms - min(23, (end_ms - from_ms) // HOUR_MS) * HOUR_MS
                hours |= _count(reader, name, start_ms, end_ms, from_ms)
    return hours


def _count(
    reader: PrometheusReader, name: str, start_ms: int, end_ms: int, from_ms: int
) -> Counter[int]:
    span = {"start": seconds(start_ms), "end": seconds(end_ms), "step": "3600"}
    try:
        results = reader.query("query_range", query=f"sum(count_over_time({name}[1h]))", **span)
    except QueryTooLarge:
        # Nothing is known of these hours, so they are read, and add next to nothing to the sum.
        return Counter({start_ms: 1, end_ms: 1})
    counts = {round(at * 1000): float(n) for series in results for at, n in series.values}
    return Counter({at: round(n * min(1, (at - from_ms) / HOUR_MS)) for at, n in counts.items()})


class _Ticks:
    """Ticks steadily while there are samples, and less and less often between them."""

    def __init__(self) -> None:
        self._last_ms: int | None = None

    def before(self, at_ms: int) -> Iterator[Tick]:
        due_ms = at_ms - 1 - (at_ms - 1) % _TICK_MS
        step_ms = _TICK_MS
        if self._last_ms is None:
            self._last_ms = due_ms - step_ms
        while self._last_ms < due_ms:
            step_ms = min(step_ms, due_ms - self._last_ms)
            self._last_ms += step_ms
            yield Tick(at_ms=self._last_ms, interval_ms=step_ms)
            step_ms = min(2 * step_ms, HOUR_MS)
