"""Recordings in files, told apart by their content."""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Final

from gpuwarden_agent.recordings.context import UNNAMED_NODE, Arrival, ReadContext
from gpuwarden_agent.recordings.csv_table import CsvLayout, check_columns
from gpuwarden_agent.recordings.dmon_log import read_dmon
from gpuwarden_agent.recordings.exporter_text import ExporterText
from gpuwarden_agent.recordings.prometheus_json import read_responses
from gpuwarden_agent.recordings.smi_log import SmiLog
from gpuwarden_agent.recordings.sort_buffer import SortBuffer
from gpuwarden_agent.recordings.telemetry_dump import read_dump
from gpuwarden_agent.recordings.text import TextFile, open_text
from gpuwarden_common.text import bounded

_SIGNS: Final = {
    "telemetry": r'"type\\?" ?: ?\\?"(sample|facts|outcome|ack|tick)\\?"',
    "prometheus": r'"resultType"\s*:|"metric"\s*:\s*\{|"errorType"\s*:',
    "exporter": r"^[ \t]*(# (HELP|TYPE) \w|(DCGM|dcgm)_\w+ ?\{)",
    "dmon": r"^[ \t]*(#[ \t]*Entity\s|GPU(-I)?[ \t]+\d+[ \t]+(\d|N/A))",
}
_QUERY: Final = (
    "nvidia-smi --query-gpu=timestamp,uuid,utilization.gpu,memory.used --format=csv -l 10"
)
_OTHER_VIEWS: Final = r"NVIDIA-SMI \d|NVSMI LOG|<nvidia_smi_log|^# *(gpu|Date|Time) +\w+ +\w+"


def read_files(paths: Sequence[str], context: ReadContext) -> Iterator[Arrival]:
    """Yield all the files' messages by time. Nothing is yielded unless every file can be read."""
    check_columns(context.columns)
    paths = list(dict.fromkeys(paths))
    with closing(SortBuffer(context)) as buffer:
        exporter = ExporterText(buffer)
        nodes_by_uuid: dict[str, str] = {}
        for path, node in zip(paths, _node_names(paths), strict=True):
            with open_text(path, context) as text:
                match _format_of(text):
                    case "telemetry":
                        read_dump(text, buffer)
                    case "prometheus":
                        read_responses(text, buffer)
                    case "exporter":
                        exporter.read(text)
                    case "dmon":
                        read_dmon(text, buffer, node)
                    case _:
                        SmiLog(text, node, nodes_by_uuid).read(buffer)
        yield from buffer.arrivals()


def _format_of(text: TextFile) -> str:
    if not text.head.strip():
        raise text.error(None, "it is empty. Check the command that wrote it")
    for name, sign in _SIGNS.items():
        if re.search(sign, text.head, re.MULTILINE):
            return name
    lines = [line for line in text.head_lines()[:1000] if line]
    if any(map(CsvLayout.headed_by, lines)):
        return "csv"
    if re.search(_OTHER_VIEWS, text.head, re.MULTILINE):
        raise text.error(1, f"this view of nvidia-smi is not read. Record with `{_QUERY}`")
    rows = sum(re.search(r"(^|[,;\t|])[ \"]*\d", line) is not None for line in lines)
    if 2 * rows >= len(lines) and lines[0][0] not in "{[<":
        return "csv"
    raise text.error(
        1,
        "its format is unknown. Give dcgm-exporter text, OpenMetrics, Prometheus query JSON, "
        "nvidia-smi CSV, a dcgmi dmon log or gpuwarden telemetry",
    )


def _node_names(paths: Sequence[str]) -> list[str]:
    """Name the node of each log that names none itself. Several logs are several nodes."""
    if len(paths) == 1:
        return [UNNAMED_NODE]
    stems = [Path(path.removesuffix(".gz")).stem for path in paths]
    names = stems if len(set(stems)) == len(stems) else paths
    return [bounded(name.replace("/", "-")) or UNNAMED_NODE for name in names]
