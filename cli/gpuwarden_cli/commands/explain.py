"""`gpuwarden explain`: why a GPU is or is not flagged, and how an ended job used its GPUs."""

import os
import socket
from typing import Annotated, Final

from msgspec import Struct
from typer import Argument

from gpuwarden_cli.client.history import HistoryClient
from gpuwarden_cli.client.server import Client, NotFound, ServerUnreachable
from gpuwarden_cli.client.visible_devices import deciding_variable, listed_uuids, visible
from gpuwarden_cli.config.loader import load_settings
from gpuwarden_cli.config.options import Config, Json, Server
from gpuwarden_cli.output.fleet import gpu_name, health_cell, print_caveats, print_findings
from gpuwarden_cli.output.jobs import print_jobs
from gpuwarden_cli.output.terminal import print_json, print_table, say, say_more
from gpuwarden_common.errors import UserError
from gpuwarden_common.text import dollars, duration, percent, workload_label
from gpuwarden_schemas import Workload
from gpuwarden_sinks.api.evidence import began_ms, caveats_of
from gpuwarden_sinks.api.models import Explanation, Findings, Selection, ServerState
from gpuwarden_sinks.history.jobs.models import PastJobs
from gpuwarden_sinks.history.requests import JobsRequest
from gpuwarden_sinks.owners.models import ROUTE as OWNERS_ROUTE
from gpuwarden_sinks.owners.models import Contact
from gpuwarden_sinks.reclaim.models import ROUTE as RECLAIMS_ROUTE
from gpuwarden_sinks.reclaim.models import Reclaimability

_CASES_MAX: Final = 8


class _Reclaiming(Struct):
    cluster: str
    workload: Workload
    answer: Reclaimability
    owner: Contact


class _ExplainOutput(Struct):
    """`narrowed_by` is the environment variable that chose the devices.

    `ended` is set if the subject holds no GPU now. `server` is null if the file was read.
    """

    server: ServerState | None
    narrowed_by: str | None
    devices: list[Explanation]
    omitted: int
    findings: Findings
    reclaiming: list[_Reclaiming]
    ended: PastJobs | None = None


def command(
    subject: Annotated[
        str | None,
        Argument(
            metavar="[POD|JOB|GPU]",
            help="A pod, job, workload, node, NODE:INDEX or UUID. Default: this job's GPUs.",
        ),
    ] = None,
    as_json: Json = False,
    server: Server = None,
    config: Config = None,
) -> None:
    """Show why a GPU is or is not flagged or reclaimable, or how an ended job used it."""
    settings = load_settings(config)
    client, history = Client(settings, server), HistoryClient(settings, server)
    try:
        state = client.get("/api/v1/server", ServerState)
    except ServerUnreachable:
        if subject and _explain_ended(history, subject, None, as_json=as_json):
            return
        raise
    variable = None if subject else deciding_variable(os.environ)
    found = _named(client, subject) if subject else _here(client, variable)
    if subject and not found.devices:
        if _explain_ended(history, subject, state, as_json=as_json):
            return
        raise UserError(
            f"No GPU, node or holder of a GPU is called {subject}, now or in history. Give a pod, "
            "job id, job name, workload, node, NODE:INDEX or UUID."
        )
    cases = _cases(found.devices)[:_CASES_MAX]
    reclaiming = _reclaiming(client, cases)
    output = _ExplainOutput(
        state, variable, found.devices, found.omitted, found.findings, reclaiming
    )
    if as_json:
        print_json(output)
    else:
        _print(state, output, cases)


def _explain_ended(
    history: HistoryClient, subject: str, state: ServerState | None, *, as_json: bool
) -> bool:
    """Print the jobs of that name in history, and return whether there are any."""
    ended = history.query(JobsRequest(subject=subject, running=True), PastJobs)
    if ended.jobs and as_json:
        print_json(_ExplainOutput(state, None, [], 0, Findings([], 0), [], ended))
    elif ended.jobs:
        history.print_caveats()
        print_jobs(ended)
    return bool(ended.jobs)


def _select(client: Client, subject: str | None) -> Selection:
    return client.get("/api/v1/explain", Selection, subject=subject)


def _host() -> str:
    """In a pod this is the pod's name, which finds its GPUs just as well."""
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def _named(client: Client, subject: str) -> Selection:
    found = _select(client, subject)
    if not found.devices and subject.isdecimal():
        found = _select(client, f"{_host()}:{subject}")
    return found


def _here(client: Client, variable: str | None) -> Selection:
    names = dict.fromkeys([_host(), _host().partition(".")[0]])
    found = next((s for s in (_select(client, name) for name in names) if s.devices), None)
    if variable is None:
        return found or _select(client, None)
    found = found or _node_of_uuids(client) or _select(client, None)
    if len({(each.cluster, each.node) for each in found.devices}) > 1:
        raise UserError(
            f"${variable} is set, but no one node or pod is called {_host()}. "
            "Name the pod, job or GPU to explain."
        )
    kept = visible([each.device for each in found.devices], os.environ)
    found.devices = [each for each in found.devices if each.device in kept]
    uuids = {None, *(device.uuid for device in kept)} if kept else set()
    owners = {holding.workload for device in kept for holding in device.holdings}
    found.findings.groups = [
        group
        for group in found.findings.groups
        if group.finding.uuid in uuids or (group.devices > 1 and group.finding.workload in owners)
    ]
    return found


def _node_of_uuids(client: Client) -> Selection | None:
    for uuid in listed_uuids(os.environ)[:1]:
        for each in _select(client, uuid).devices[:1]:
            return _select(client, f"{each.cluster}/{each.node}")
    return None


def _cases(devices: list[Explanation]) -> list[list[Explanation]]:
    """Group the held devices with the same workloads and reason, flagged ones first."""
    cases: dict[object, list[Explanation]] = {}
    for each in devices:
        if holdings := each.device.holdings:
            workloads = frozenset(holding.workload.key for holding in holdings)
            alike = each.cluster, workloads, each.device.reason, *caveats_of(each.device)
            cases.setdefault(alike, []).append(each)
    return sorted(cases.values(), key=lambda case: case[0].device.verdict == "busy")


def _reclaiming(client: Client, cases: list[list[Explanation]]) -> list[_Reclaiming]:
    firsts = (case[0] for case in cases)
    workloads = dict.fromkeys((e.cluster, h.workload) for e in firsts for h in e.device.holdings)
    route = f"{RECLAIMS_ROUTE}/workload"
    return [
        _Reclaiming(
            cluster,
            w,
            client.get(route, Reclaimability, workload=w.key, cluster=cluster),
            _owner(client, cluster, w),
        )
        for cluster, w in list(workloads)[:_CASES_MAX]
    ]


def _owner(client: Client, cluster: str, workload: Workload) -> Contact:
    try:
        return client.get(OWNERS_ROUTE, Contact, workload=workload.key, cluster=cluster)
    except NotFound:
        return Contact(reason="Upgrade the server to reach owners.")


def _print(state: ServerState, output: _ExplainOutput, cases: list[list[Explanation]]) -> None:
    print_caveats(state)
    if output.narrowed_by:
        setting = f"{output.narrowed_by}={os.environ[output.narrowed_by]}"
        say(f"Narrowed by {setting}{'.' if output.devices else ', which leaves no GPU.'}")
    elif not output.devices:
        say("No node has reported yet. Start `gpuwarden agent` on a GPU node.")
    if not output.devices:
        return
    _print_devices(output)
    for case in cases:
        _print_case(case, state.at_ms)
    if len(_cases(output.devices)) > len(cases):
        say()
        say("Name a pod, job or GPU to see the evidence for the others.", "dim")
    print_findings(output.findings)
    for reclaiming in output.reclaiming:
        say()
        say(f"Reclaiming {workload_label(reclaiming.workload)}", "bold")
        say(reclaiming.answer.summary)
        for veto in reclaiming.answer.vetoes:
            if veto.reason not in reclaiming.answer.summary:
                say(f"- {veto.reason}")
        owner = reclaiming.owner
        say(
            f"Notices about it go to {owner.recipient}."
            if owner.recipient
            else f"Its owner is not told. {owner.reason}"
        )


def _name(each: Explanation) -> str:
    device = each.device
    gpu = gpu_name(each.node, device.index, device.uuid)
    return gpu if device.instance is None else f"{gpu} MIG {device.instance}"


def _print_devices(output: _ExplainOutput) -> None:
    rows = (
        (
            _name(each),
            ", ".join(holding.holder.name for holding in each.device.holdings) or None,
            "silent" if each.silent else each.device.verdict,
            each.device.workload_class if each.device.holdings else None,
            health_cell(each.device.health),
            dollars(each.device.price_usd_per_hour),
        )
        for each in output.devices
    )
    print_table("Devices", ("GPU", "Holder", "Verdict", "Class", "Health", ">Per hour"), rows)
    say_more(output.omitted, "name a pod, job or GPU to see fewer")
    for gpu, reasons in {
        gpu_name(e.node, e.device.index, e.device.uuid): e.device.health_reasons
        for e in output.devices
        if e.device.health != "OK"
    }.items():
        say(f"Health of {gpu}: {'; '.join(reasons)}.")
    # A held device's caveats are part of its evidence.
    free = [each for each in output.devices if not each.device.holdings]
    for sentence in dict.fromkeys(s for each in free for s in caveats_of(each.device)):
        first, *more = (_name(each) for each in free if sentence in caveats_of(each.device))
        say(f"On {first}{f' and {len(more):,} more' if more else ''}: {sentence}")


def _print_case(case: list[Explanation], now_ms: int) -> None:
    first, device = case[0], case[0].device
    alike = f", like {len(case) - 1:,} more of that workload" if case[1:] else ""
    span = duration(max(0, now_ms - began_ms(device)))
    title = f"{_name(first)} has been {device.verdict} for {span}{alike}"
    if first.checks:
        rows = (
            (
                "any verdict" if check.towards == "any" else check.towards,
                check.name,
                percent(check.value, precise=True),
                ("under " if check.comparison == "<" else "at least ")
                + percent(check.threshold, precise=True),
                None if check.met is None else "yes" if check.met else "no",
            )
            for check in first.checks
        )
        print_table(title, ("To be", "Mean of", ">Is", "Must be", "Met"), rows)
    else:
        say()
        say(title, "bold")
    say(first.why)
    if policy := device.policy:
        window, wait = policy.window_seconds * 1000, policy.warn_after_seconds * 1000
        threshold = percent(policy.idle_below_ratio, precise=True)
        say(
            f"Policy {policy.name}: idle under {threshold} over "
            f"{duration(window)}, and a warning {duration(wait)} later. Source: {first.source}."
        )
    if xids := sorted({xid for holding in device.holdings for xid in holding.xids}):
        say(f"The holder's own code caused XID {', '.join(map(str, xids))}.")
