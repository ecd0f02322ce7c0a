"""Faults that show only when a GPU is compared with the others on its node."""

from collections.abc import Mapping

from gpuwarden_common.health_causes import GONE, LOST, UNRESPONSIVE
from gpuwarden_schemas import NodeSample
from gpuwarden_stream.engine.config import ms
from gpuwarden_stream.engine.gpu import Gpu
from gpuwarden_stream.engine.sample_context import SampleContext


def count_unanswered(
    gpus: Mapping[str, Gpu], sample: NodeSample, span_ms: int, context: SampleContext
) -> None:
    """Count a span in which other GPUs answered against those that did not. 0 starts again."""
    allowed_ms = max(ms(context.config.rules.health.gone_seconds), 1)
    for uuid in dict.fromkeys(reading.uuid for reading in sample.gpus):
        gpu = gpus[uuid]
        if gpu.unanswered_ms is None:
            continue
        gpu.unanswered_ms = gpu.unanswered_ms + span_ms if span_ms else 0
        is_known = {LOST, GONE, UNRESPONSIVE}.intersection(gpu.health.codes)
        if gpu.unanswered_ms >= allowed_ms and not is_known:
            gpu.health.add(UNRESPONSIVE, context.at_ms)
            context.changed = True


def compare_links(gpus: Mapping[str, Gpu], sample: NodeSample) -> None:
    """Expect of each PCIe link the width that most others of the same model have."""
    listed = [(gpus[reading.uuid], reading.pcie_link_width_max) for reading in sample.gpus]
    widths = [(gpu.model, gpu.health.link_width_expected) for gpu, _ in listed]
    for gpu, slot_width in listed:
        own = gpu.health.link_width_expected
        same_model = [width for model, width in widths if model == gpu.model and width]
        wider = [width for width in same_model if width > own]
        # Desktop boards mix slots of different widths, and some servers have two kinds.
        as_narrow = len(same_model) - len(wider) - 1
        if own and len(wider) > 2 * as_narrow and "geforce" not in gpu.model.lower():
            gpu.health.link_width_expected = max(own, min(*wider, slot_width or wider[0]))
