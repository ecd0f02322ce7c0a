"""Jobs and nodes as `scontrol --details show` and `sacct` print them.

Slurm prints users' text as it is, line breaks included. So a job's name and ids are read only from
its first line, the first value of each key counts, and allocations are read only where they belong.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from gpuwarden_common.slurm import gres
from gpuwarden_common.slurm.hostlist import expand
from gpuwarden_common.text import bounded
from gpuwarden_schemas import Holder, SlurmFacts, Workload

SACCT_FIELDS = "JobIDRaw,JobID,State,End,User,Account,NodeList,AllocTRES,JobName"
REASON_PREFIX = "gpuwarden: "
"""It starts the Reason of a node that gpuwarden has drained."""
OPT_IN = "gpuwarden.io/reapable"
"""In a job's comment, with `=true` or `=false`."""

_COMMENT = re.compile(r"^   Comment=(.*?)(?=^   \w+=|\Z)", re.MULTILINE | re.DOTALL)
_OPT_IN = re.compile(rf"{re.escape(OPT_IN)}=(\w*)")
_GROUP_KEYS = ("ArrayJobId", "ArrayTaskId", "HetJobId")
_REASON = re.compile(r"^ +Reason=(.*)", re.MULTILINE)
_FIELD = re.compile(r"(?<!\S)([A-Za-z_/:]+)=(\S*)")
_JOB_START = re.compile(r"(?:\A|\n[ \t]*\n)(?=JobId=\d)")
_NODE_START = re.compile(r"(?:\A|\n[ \t]*\n)(?=NodeName=\S)")
_ALLOCATION = re.compile(r"^ +Nodes=(\S+) CPU_IDs=.* GRES=(\S*)", re.MULTILINE)
_NOTHING = ("(null)", "N/A", "None", "Unknown")
_REQUEST_KEYS = ("TresPerNode", "TresPerJob", "TresPerTask", "TresPerSocket", "TRES", "AllocTRES")
_HOLDING_STATES = ("RUNNING", "SUSPENDED", "STOPPED", "CONFIGURING", "SIGNALING", "RESIZING")
_YEAR_2100_SECONDS = 4_102_444_800


@dataclass(frozen=True)
class SlurmJob:
    """`allocations` pairs a list of nodes with the GRES that the job has on each of them."""

    fields: Mapping[str, str]
    allocations: tuple[tuple[str, str], ...] = ()

    def __getitem__(self, key: str) -> str:
        value = self.fields.get(key, "")
        return "" if value in _NOTHING else value

    @property
    def id(self) -> str:
        return self["JobId"]

    @property
    def holder(self) -> Holder:
        task = self["ArrayTaskId"]  # Tasks that still wait are one record, with a range here.
        return Holder(
            kind="job",
            name=bounded(self.id),
            uid=bounded(f"{self['ArrayJobId']}_{task}") if task.isdecimal() else "",
            namespace=bounded(self["Account"]),
            user=bounded(self["UserId"].partition("(")[0]),
            job_name=bounded(self["JobName"]),
        )

    @property
    def workload(self) -> Workload:
        """The tasks of an array are one workload, so that an idle sweep is one alert."""
        name = self["ArrayJobId"] or self["HetJobId"] or self.id
        return Workload(kind="SlurmJob", name=bounded(name), namespace=bounded(self["Account"]))

    @property
    def exact_id(self) -> str:
        """The id that means this job alone. One task's JobId is also that of its whole array."""
        return f"{self['ArrayJobId']}_{self['ArrayTaskId']}" if self["ArrayJobId"] else self.id

    @property
    def facts(self) -> SlurmFacts:
        choices = set(_OPT_IN.findall(self["Comment"]))
        return SlurmFacts(
            partition=bounded(self["Partition"]),
            opt_in=choices == {"true"} if choices else None,
            heterogeneous=bool(self["HetJobId"]),
            requeued=self["Restarts"] not in ("", "0"),
        )

    @property
    def holds_resources(self) -> bool:
        return self["JobState"] in _HOLDING_STATES

    @property
    def uses_gpus(self) -> bool:
        return any(gres.mentions_gpus(self[key]) for key in _REQUEST_KEYS)

    @cached_property
    def gres_by_node(self) -> dict[str, str]:
        """What the job has now, on each node where that includes a GPU."""
        return {
            node: held
            for nodes, held in (self.allocations if self.holds_resources else ())
            if gres.mentions_gpus(held)
            for node in names_in(nodes)
        }

    def time_ms(self, key: str) -> int | None:
        text = self[key]
        known = re.fullmatch(r"[0-9]{1,10}", text) and int(text) < _YEAR_2100_SECONDS
        return int(text) * 1000 if known else None


@dataclass(frozen=True)
class SlurmNode:
    name: str
    states: frozenset[str]
    gres: str
    gres_used: str
    allocated: str
    partitions: tuple[str, ...]
    features: tuple[str, ...]
    reason: str = ""

    @property
    def drained_by_gpuwarden(self) -> bool:
        drained = any(state.startswith("DRAIN") for state in self.states)
        return drained and self.reason.startswith(REASON_PREFIX)

    @property
    def gpu_count(self) -> int:
        return sum(entry.amount for entry in gres.gpus(self.gres))


def parse_jobs(text: str) -> Iterator[SlurmJob]:
    for record in _JOB_START.split(text)[1:]:
        head, _, body = record.partition("\n")
        ids, _, name = head.partition(" JobName=")
        texts = {"JobName": name, "Comment": " ".join(_COMMENT.findall(body)).strip()}
        fields = _fields(body) | dict.fromkeys(_GROUP_KEYS, "") | _fields(ids) | texts
        # Everything that a user writes, but for the name, comes after MinCPUsNode.
        details = body.partition("\n   NumNodes=")[2].partition("\n   MinCPUsNode=")[0]
        yield SlurmJob(fields, tuple(_ALLOCATION.findall(details)))


def parse_accounting(text: str) -> Iterator[SlurmJob]:
    """Read `sacct --parsable2` with SACCT_FIELDS. The name is last, because it may hold a `|`."""
    for line in text.split("\n"):
        cells = line.split("|", SACCT_FIELDS.count(","))
        if len(cells) > SACCT_FIELDS.count(",") and cells[0].isdecimal():
            id, spelled, state, end, user, account, nodes, tres, name = cells
            yield SlurmJob(
                {
                    "JobId": id,
                    "ArrayJobId": re.split(r"[_+]", spelled)[0],
                    "ArrayTaskId": spelled.partition("_")[2],
                    "JobState": state.partition(" ")[0],
                    "EndTime": end,
                    "UserId": user,
                    "Account": account,
                    "NodeList": "" if nodes == "None assigned" else nodes,
                    "AllocTRES": tres,
                    "JobName": name,
                }
            )


def parse_nodes(text: str) -> Iterator[SlurmNode]:
    for record in _NODE_START.split(text)[1:]:
        fields = {key: value for key, value in _fields(record).items() if value not in _NOTHING}
        yield SlurmNode(
            name=bounded(fields.get("NodeName", "None")),
            # Older versions mark flags with a sign, as in `IDLE*` and `IDLE~`.
            states=frozenset(re.findall(r"[A-Z_]+|[^A-Z_+]", fields.get("State", ""))),
            gres=fields.get("Gres", ""),
            gres_used=fields.get("GresUsed", ""),
            allocated=fields.get("AllocTRES", ""),
            partitions=tuple(filter(None, fields.get("Partitions", "").split(","))),
            features=tuple(filter(None, fields.get("AvailableFeatures", "").split(","))),
            reason=reason[1] if (reason := _REASON.search(record)) else "",
        )


def names_in(hostlist: str) -> list[str]:
    """Return the names of a list that Slurm printed, or none if it is not one."""
    try:
        return expand(hostlist)
    except ValueError:
        return []


def _fields(text: str) -> dict[str, str]:
    return dict(reversed(_FIELD.findall(text)))
