"""What these settings may do in Kubernetes, or can see of Slurm."""

import asyncio
import shutil
from collections.abc import Iterator
from typing import NamedTuple

from gpuwarden_cli.config.settings import Settings
from gpuwarden_cli.doctor.check import Check
from gpuwarden_common.kubernetes import kueue
from gpuwarden_common.kubernetes.api import KubernetesApi, json_resource
from gpuwarden_common.shell import LocalShell, ShellError
from gpuwarden_common.slurm.client import Slurm
from gpuwarden_common.text import counted
from gpuwarden_sinks.quarantine import settings as quarantine
from gpuwarden_sinks.reclaim.owners import READ_ONLY, OwnerKinds, cannot_stop
from gpuwarden_sinks.reclaim.settings import LEASE_NAME
from gpuwarden_sinks.reclaim.slurm.cluster import NO_RIGHTS

_TIMEOUT_SECONDS = 20
_ACCESS_REVIEWS = json_resource(
    "authorization.k8s.io/v1",
    "SelfSubjectAccessReview",
    "selfsubjectaccessreviews",
    namespaced=False,
)
_LEASING = tuple(f"{verb} leases.coordination.k8s.io" for verb in ("get", "create", "update"))
_QUARANTINE_RIGHTS = {
    "condition": ("patch nodes/status",),
    "cordon": ("patch nodes",),
    "drain": ("get pods", "create pods/eviction"),
}


class _Use(NamedTuple):
    """Each right is a verb and a resource, as `kubectl auth can-i` takes them.

    With a `namespace`, the rights are needed only on the one object there called `object_name`.
    """

    name: str
    rights: tuple[str, ...]
    without: str
    namespace: str = ""
    object_name: str = ""


def _watching(*resources: str) -> tuple[str, ...]:
    return tuple(f"{verb} {resource}" for resource in resources for verb in ("list", "watch"))


class _Installed(NamedTuple):
    """A kind that is not installed needs no rights. Resources are RESOURCE.GROUP."""

    stoppable: list[str]
    read_only: list[tuple[str, str]]
    kueue: bool


async def _installed(api: KubernetesApi, settings: Settings) -> _Installed:
    kinds = OwnerKinds(settings.reclaim.owners)
    return _Installed(
        [kind.resource for kind in kinds if await api.discover(kind.api_version, kind.kind)],
        [kind for kind in READ_ONLY if not kinds.find(*kind) and await api.discover(*kind)],
        any([await api.discover(version, "Workload") for version in kueue.API_VERSIONS]),
    )


def _uses(settings: Settings, installed: _Installed) -> Iterator[_Use]:
    owners = [*installed.stoppable, *(READ_ONLY[kind] for kind in installed.read_only)]
    yield _Use("cluster agent", _watching("pods", "nodes"), "the cluster agent cannot run")
    without = "workloads of those kinds are misnamed, and their teams and opt-ins are unknown"
    yield _Use("owners", tuple(f"get {kind}" for kind in owners), without)
    queues = ["resourceclaims.resource.k8s.io", *([kueue.RESOURCE] if installed.kueue else [])]
    yield _Use("demand", _watching(*queues), "requests that wait there are not counted")
    yield _Use(
        "context",
        _watching("namespaces", "poddisruptionbudgets.policy", "resourceslices.resource.k8s.io"),
        "the cluster agent knows less about teams, drains and DRA",
    )
    if settings.events.enabled:
        rights = ("create events.events.k8s.io", "get pods", "get nodes")
        annotating = ("patch pods",) if settings.events.annotate_pods else ()
        yield _Use("events", (*rights, *annotating), "the server cannot write Events")
    if settings.reclaim.mode == "enforce":
        yield from _reclaiming(settings, installed.stoppable)
        if installed.kueue:
            verbs = tuple(f"{verb} {kueue.RESOURCE}" for verb in ("get", "list", "patch"))
            yield _Use("Kueue", verbs, "the server cannot stop jobs that Kueue has admitted")
    if steps := settings.quarantine.steps:
        needed = ("get nodes", *(right for step in steps for right in _QUARANTINE_RIGHTS[step]))
        without = "the server cannot quarantine a node"
        yield _Use("quarantine", needed, without)
        namespace = settings.reclaim.lease_namespace
        yield _Use("quarantine lease", _LEASING, without, namespace, quarantine.LEASE_NAME)


def _reclaiming(settings: Settings, owners: list[str]) -> Iterator[_Use]:
    rights = (
        *(f"{verb} {kind}" for kind in ("pods", *owners) for verb in ("get", "patch")),
        "list pods",
        "create pods/eviction",
        "list poddisruptionbudgets.policy",
        "create events.events.k8s.io",
    )
    without = "the server cannot reclaim"
    yield _Use("reclaiming", rights, without)
    yield _Use("lease", _LEASING, without, settings.reclaim.lease_namespace, LEASE_NAME)


async def check_kubernetes(settings: Settings) -> list[Check]:
    if not settings.kubernetes.configured:
        detail = "Not used. Outside a pod, set kubernetes.kubeconfig."
        return [Check("kubernetes", "API", "note", detail)]
    checks = []
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS), settings.kubernetes.client() as client:
            api = KubernetesApi(client)
            installed = await _installed(api, settings)
            for use in _uses(settings, installed):
                if denied := [right for right in use.rights if not await _may(api, right, use)]:
                    role = f"a Role in {use.namespace}" if use.namespace else "its ClusterRole"
                    detail = (
                        f"This identity may not {', '.join(denied)}, so {use.without}. "
                        f"If that runs as this identity, grant these in {role}."
                    )
                    checks.append(Check("kubernetes", use.name, "warning", detail))
                else:
                    checks.append(Check("kubernetes", use.name, "ok", "All rights are granted."))
            for version, kind in installed.read_only:
                checks.append(Check("kubernetes", kind, "note", cannot_stop(version, kind)))
    # A timeout, a KubernetesError, or whatever lightkube raises for a damaged kubeconfig.
    except Exception as error:
        cause = str(error).rstrip(".") or "Kubernetes did not answer in time"
        detail = f"{cause}. Check kubernetes.kubeconfig and the network."
        checks.append(Check("kubernetes", "API", "problem", detail))
    return checks


async def _may(api: KubernetesApi, right: str, use: _Use) -> bool:
    verb, _, target = right.partition(" ")
    target, _, subresource = target.partition("/")
    resource, _, group = target.partition(".")
    asked = {"verb": verb, "group": group, "resource": resource, "subresource": subresource}
    asked |= {"namespace": use.namespace, "name": use.object_name}
    review = await api.create(_ACCESS_REVIEWS, {"spec": {"resourceAttributes": asked}})
    return bool(review["status"].get("allowed"))


async def _may_drain(slurm: Slurm) -> Check:
    if await slurm.is_administrator():
        return Check("slurm", "quarantine", "ok", "This user may drain nodes.")
    detail = (
        "This user may not drain nodes, so the server cannot quarantine one if it runs as this "
        "user. Run it as SlurmUser, or give its user AdminLevel=Admin with sacctmgr."
    )
    return Check("slurm", "quarantine", "warning", detail)


async def _cancelling(settings: Settings, slurm: Slurm) -> list[Check]:
    problems = [] if await slurm.is_operator() else [NO_RIGHTS]
    if not shutil.which("scancel"):
        problems.append("scancel is not on PATH. Add the folder of Slurm's commands.")
    if not settings.owners.slurm_address:
        problems.append("No user can be warned, so no job is cancelled. Set owners.slurm_address.")
    known = {name for node in await slurm.nodes() for name in node.partitions}
    if unknown := sorted(set(settings.reclaim.slurm_partitions) - known):
        problems.append(
            f"Slurm has no partition {', '.join(unknown)}. Check reclaim.slurm_partitions."
        )
    checks = [Check("slurm", "reclaiming", "warning", problem) for problem in problems]
    return checks or [Check("slurm", "reclaiming", "ok", "This user may cancel jobs.")]


async def check_slurm(settings: Settings) -> list[Check]:
    shell = LocalShell()
    slurm = Slurm(shell)
    checks = []
    try:
        if not await slurm.is_configured():
            detail = "Not used. It needs scontrol on PATH, and slurm.conf or $SLURM_CONF."
            return [Check("slurm", "controller", "note", detail)]
        count = sum(bool(node.gpu_count) for node in await slurm.nodes())
        detail = f"It lists {counted(count, 'node')} with a GRES named gpu."
        checks.append(Check("slurm", "controller", "ok" if count else "warning", detail))
        if settings.quarantine.cordon and not settings.kubernetes.configured:
            checks.append(await _may_drain(slurm))
        if settings.reclaim.mode == "enforce" and not settings.kubernetes.configured:
            checks += await _cancelling(settings, slurm)
        await slurm.ended_jobs(within_seconds=60)
        checks.append(Check("slurm", "accounting", "ok", "sacct answers."))
    except ShellError as error:
        if checks:
            detail = (
                f"{error} Without it, jobs that end while the cluster agent is down are missed."
            )
            checks.append(Check("slurm", "accounting", "warning", detail))
        else:
            checks.append(Check("slurm", "controller", "problem", str(error)))
    finally:
        await shell.close()
    return checks
