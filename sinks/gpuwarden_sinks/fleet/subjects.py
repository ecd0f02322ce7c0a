"""What a finding is about. Findings with one subject share an alert and a line in the API."""

import hashlib
from collections.abc import Iterable
from typing import Final
from urllib.parse import quote

from gpuwarden_schemas import Finding
from gpuwarden_sinks.fleet.kinds import KINDS

# PagerDuty accepts keys of 255 characters, and an onset, a severity and a counter may be appended.
_SUBJECT_LENGTH_MAX: Final = 200


def identity(finding: Finding) -> dict[str, str]:
    """Return the names of a finding's subject. Their order is part of stored alert keys."""
    kind, workload = KINDS[finding.kind], finding.workload
    names = {"cluster": finding.cluster}
    if kind.is_about_workload and workload is not None:
        names |= {
            "namespace": workload.namespace,
            "workload_kind": workload.kind,
            "workload": workload.name,
        }
        # Two hosts that both run `python` do not run one job.
        if workload.kind in ("Process", "Unknown"):
            names["node"] = finding.node or ""
    elif kind.about in ("holder", "gpu"):
        names |= {"node": finding.node or "", "uuid": finding.uuid or ""}
    elif kind.about == "node":
        names["node"] = finding.node or ""
    if kind.about == "action" or (kind.about == "request" and workload is None):
        names["finding"] = finding.id
    return names


def subject_of(finding: Finding) -> str:
    """Return a finding's category and identity as one string, which starts its alert's key."""
    return join_subject(KINDS[finding.kind].category, *identity(finding).values())


def join_subject(*parts: str) -> str:
    subject = "/".join(["gpuwarden", *(quote(part, safe="") for part in parts)])
    if len(subject) <= _SUBJECT_LENGTH_MAX:
        return subject
    digest = hashlib.blake2b(subject.encode(), digest_size=10).hexdigest()
    return f"{subject[: _SUBJECT_LENGTH_MAX - len(digest) - 1]}~{digest}"


def namespace_of(finding: Finding) -> str:
    named = finding.workload or finding.holder
    return named.namespace if named else ""


def team_of(findings: Iterable[Finding]) -> str:
    return min((finding.team for finding in findings if finding.team), default="")
