"""The topic reference, from the settings with which the worker creates them."""

from typing import Any

from gpuwarden_schemas import DEMAND, FINDINGS, INCIDENTS, REJECTED, STATE, TELEMETRY, USAGE, Topic
from gpuwarden_schemas.kafka import KafkaSettings
from gpuwarden_stream.settings import StreamSettings
from gpuwarden_stream.worker.topics import _configs
from tools.docs.markdown import table

_NODE = "`cluster/node`"
TOPICS: dict[Topic[Any], tuple[str, str]] = {
    TELEMETRY: (
        _NODE,
        "The input. By `type`: `sample`, `facts`, `outcome`, `ack`; `tick` has no key",
    ),
    DEMAND: ("Cluster", "GPU requests that wait"),
    STATE: (_NODE, "Each device's verdict, means, class, health, holders and price"),
    FINDINGS: ("Finding id", "Each finding as it opens, changes and resolves"),
    INCIDENTS: ("Incident id", "Each hardware fault, with its victims, cost and timeline"),
    USAGE: (_NODE, "By `type`: `usage`, five minutes of time and cost; `outcome`, a job's end"),
    REJECTED: ("As received", "Telemetry that could not be used, with the reason"),
}


def schema_file(topic: Topic[Any]) -> str:
    return f"schemas/{topic.name().partition('.')[2]}.json"


def reference() -> str:
    configs = _configs(KafkaSettings().prefix, StreamSettings())
    rows = [
        (f"[`{topic.name()}`]({schema_file(topic)})", key, _kept(configs.pop(topic.name())), what)
        for topic, (key, what) in TOPICS.items()
    ]
    server, checkpoints = configs
    rows.append((f"`{server}`", "Private", "Compacted", "The servers' memory, and which one leads"))
    rows.append((f"`{checkpoints}`", "Private", "Trimmed by the workers", "The workers' memory"))
    return table(("Topic and JSON Schema", "Key", "Kept", "Carries"), rows)


def _kept(config: dict[str, Any]) -> str:
    if config["cleanup.policy"] == "compact":
        return "Compacted"
    size = config.get("retention.bytes")
    return f"{config['retention.ms'] // 3_600_000} hours" + (
        f", or {size >> 20} MiB" if size else ""
    )
