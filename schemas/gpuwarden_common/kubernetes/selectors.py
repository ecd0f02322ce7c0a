"""Label selectors, node affinity and tolerations, as the Kubernetes scheduler reads them."""

import re
from collections.abc import Iterable, Mapping
from typing import Final

from gpuwarden_common.kubernetes.pods import Json
from gpuwarden_common.limits import NAME_LENGTH_MAX
from gpuwarden_schemas.facts import Requirement, Taint, Toleration

NodeTerms = tuple[tuple[Requirement, ...], ...]

NODE_NAME_KEY: Final = "metadata.name"

_NO_NODE: Final = (Requirement(key=NODE_NAME_KEY, operator="In"),)
_INTEGER: Final = re.compile(r"[+-]?[0-9]{1,19}")


def label_selector(selector: Json) -> tuple[Requirement, ...]:
    """Return the requirements of a LabelSelector."""
    return _equalities(selector.get("matchLabels")) + _expressions(selector.get("matchExpressions"))


def node_terms(pod_spec: Json) -> NodeTerms:
    """Return a pod's node selector and required node affinity, as alternatives."""
    common = _equalities(pod_spec.get("nodeSelector"))
    affinity = (pod_spec.get("affinity") or {}).get("nodeAffinity") or {}
    required = affinity.get("requiredDuringSchedulingIgnoredDuringExecution")
    if required is None:
        return (common,) if common else ()
    terms = [
        _expressions(term.get("matchExpressions")) + _expressions(term.get("matchFields"))
        for term in required.get("nodeSelectorTerms") or ()
    ]
    # Unlike an empty label selector, an empty term matches nothing.
    return tuple(common + term for term in terms if term) or (_NO_NODE,)


def tolerations(pod_spec: Json) -> tuple[Toleration, ...]:
    return tuple(
        Toleration(
            key=entry.get("key", ""),
            value=entry.get("value", "") if entry.get("operator", "") in ("", "Equal") else None,
            effect=entry.get("effect", ""),
        )
        for entry in pod_spec.get("tolerations") or ()
    )


def meets(labels: Mapping[str, str], requirements: Iterable[Requirement]) -> bool:
    return all(_passes(labels.get(test.key), test) for test in requirements)


def node_is_selected(name: str, labels: Mapping[str, str], terms: NodeTerms) -> bool:
    return not terms or any(
        all(_passes(name if t.key == NODE_NAME_KEY else labels.get(t.key), t) for t in term)
        for term in terms
    )


def repels(taint: Taint) -> bool:
    """Whether a taint keeps pods away, and does not just discourage them."""
    return taint.effect != "PreferNoSchedule"


def tolerates(given: tuple[Toleration, ...], taints: Iterable[Taint]) -> bool:
    return all(
        any(
            t.key in ("", taint.key)
            and t.value in (None, taint.value)
            and t.effect in ("", taint.effect)
            for t in given
        )
        for taint in taints
        if repels(taint)
    )


def _passes(value: str | None, test: Requirement) -> bool:
    match test.operator:
        case "In":
            return value in test.values
        case "NotIn":
            return value not in test.values
        case "Exists":
            return value is not None
        case "DoesNotExist":
            return value is None
    bound = test.values[0] if test.values else ""
    if value is None or not (_INTEGER.fullmatch(value) and _INTEGER.fullmatch(bound)):
        return False
    return int(value) > int(bound) if test.operator == "Gt" else int(value) < int(bound)


def _equalities(labels: Json | None) -> tuple[Requirement, ...]:
    pairs = sorted((labels or {}).items())
    return tuple(Requirement(key=key, operator="In", values=(value,)) for key, value in pairs)


def _expressions(expressions: Iterable[Json] | None) -> tuple[Requirement, ...]:
    return tuple(
        Requirement(
            key=expression["key"],
            operator=expression["operator"],
            values=tuple(value[:NAME_LENGTH_MAX] for value in expression.get("values") or ()),
        )
        for expression in expressions or ()
    )
