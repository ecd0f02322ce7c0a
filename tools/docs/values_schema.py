"""The chart's values.schema.json, so that Helm refuses what the settings loader would."""

import json
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from gpuwarden_cli.config.settings import Settings

Json = dict[str, Any]

_SET_BY_THE_CHART = {
    "Settings": ("state_dir", "kubernetes"),
    "AgentSettings": ("node", "ssh_nodes", "ssh_user"),
    "PriceSettings": ("file",),
}
_KAFKA_FILES = ("ca_file", "cert_file", "key_file")
_SECRET_KEY = {
    "type": "object",
    "properties": {
        "secret": {"type": "string", "pattern": r"^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$"},
        "key": {"type": "string", "pattern": r"^[A-Za-z0-9._-]+$"},
    },
    "required": ["secret", "key"],
    "additionalProperties": False,
}
_PROSE = ("title", "description", "default")


class Table(msgspec.Struct, rename="camel", forbid_unknown_fields=True, kw_only=True):
    """A part of the values. Fields without a default have theirs in values.yaml.

    A new field needs a default here, because `helm upgrade --reuse-values` ignores the new file.
    """


class Image(Table):
    repository: str
    tag: str
    pull_policy: Literal["Always", "IfNotPresent", "Never"]
    pull_secrets: list[str]


class Monitoring(Table):
    enabled: bool
    labels: dict[str, str]


class Resources(Table):
    requests: dict[str, str | float] = {}
    limits: dict[str, str | float] = {}


class Pod(Table, kw_only=True):
    resources: Resources
    node_selector: dict[str, str] = {}
    affinity: Json = {}
    tolerations: list[Json] = []
    priority_class_name: str = ""
    pod_labels: dict[str, str] = {}
    pod_annotations: dict[str, str] = {}
    env: list[Json] = []
    volumes: list[Json] = []
    volume_mounts: list[Json] = []
    security_context: Json = {}
    pod_security_context: Json = {}


class Agent(Pod):
    runtime_class_name: str
    sys_admin: bool
    kernel_log: bool = False


class Worker(Pod):
    replicas: Annotated[int, Meta(ge=1)]


class Volume(Table):
    size: Annotated[str, Meta(pattern=r"^[0-9.]+[MGT]i?$")]
    storage_class_name: str
    existing_claim: str


class Server(Pod):
    replicas: Annotated[int, Meta(ge=1, le=2)]
    volume: Volume
    cluster_ip: str = msgspec.field(name="clusterIP")


class Values(Table):
    image: Image
    settings: Settings
    price_file: str
    owner_resources: list[Annotated[str, Meta(pattern=r"^[a-z0-9-]+\.[a-z0-9.-]+$")]]
    ipv6: bool
    monitoring: Monitoring
    agent: Agent
    cluster_agent: Pod
    worker: Worker
    server: Server
    # Helm adds this to a chart that another depends on.
    shared: Json = msgspec.field(name="global", default_factory=dict)


def text() -> str:
    _, found = msgspec.json.schema_components([Values], ref_template="#/definitions/{name}")
    tables = {name: _draft_7(table) for name, table in found.items()}
    for table, names in _SET_BY_THE_CHART.items():
        for name in names:
            del tables[table]["properties"][name]
    secret_key = {"$ref": "#/definitions/SecretKey"}
    tables["SecretKey"] = _SECRET_KEY
    one_place = {"minProperties": 1, "maxProperties": 1}
    tables["Secret"] = {"anyOf": [secret_key, tables["Secret"] | one_place]}
    tables["KafkaSettings"]["properties"] |= dict.fromkeys(_KAFKA_FILES, secret_key)
    draft = {"$schema": "http://json-schema.org/draft-07/schema#"}
    return json.dumps(draft | tables.pop("Values") | {"definitions": tables}, indent=2) + "\n"


def _draft_7(schema: Json) -> Json:
    """Keep only the rules, in the draft that Helm 3 knows, and without null, which TOML lacks."""
    schema = {key: value for key, value in schema.items() if key not in _PROSE and value != []}
    if "properties" in schema:
        schema["properties"] = {key: _draft_7(v) for key, v in schema["properties"].items()}
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            schema[key] = _draft_7(schema[key])
    if "prefixItems" in schema:
        schema["items"] = [_draft_7(item) for item in schema.pop("prefixItems")]
    choices = [_draft_7(each) for each in schema.pop("anyOf", ()) if each != {"type": "null"}]
    if len(choices) > 1:
        return schema | {"anyOf": choices}
    return schema | choices[0] if choices else schema
