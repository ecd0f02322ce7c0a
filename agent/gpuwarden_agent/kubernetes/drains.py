"""What keeps an autoscaler from draining a node."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from gpuwarden_agent.kubernetes.nodes import KubernetesNode
from gpuwarden_agent.kubernetes.pods import Pod
from gpuwarden_common.kubernetes import selectors
from gpuwarden_common.kubernetes.pods import Json
from gpuwarden_common.limits import NAME_LENGTH_MAX
from gpuwarden_schemas import Requirement

_BLOCKERS_MAX = 16


class Budget(NamedTuple):
    """A disruption budget that allows no disruption now."""

    namespace: str
    name: str
    selector: tuple[Requirement, ...]


Budgets = Mapping[str, Mapping[str, Budget]]
"""By namespace and name."""


def compact_budget(body: Json, _: Budget | None) -> Budget | None:
    selector = (body.get("spec") or {}).get("selector")
    if selector is None or (body.get("status") or {}).get("disruptionsAllowed", 0) > 0:
        return None
    metadata = body["metadata"]
    return Budget(metadata["namespace"], metadata["name"], selectors.label_selector(selector))


def pod_blockers(pod: Pod, budgets: Budgets) -> Iterator[str]:
    """Yield the reasons why a pod cannot be evicted."""
    if not pod.evicted_by_drain:
        return
    for budget in budgets.get(pod.namespace, {}).values():
        if selectors.meets(pod.labels, budget.selector):
            yield f"disruption budget {budget.namespace}/{budget.name} allows no eviction"
    if pod.keep_mark:
        yield f"pod {pod.namespace}/{pod.name} is marked {pod.keep_mark}"
    if not pod.has_controller:
        yield f"pod {pod.namespace}/{pod.name} has no controller"


def drain_blockers(node: KubernetesNode, pods: Iterable[Pod], budgets: Budgets) -> tuple[str, ...]:
    found = sorted({text[:NAME_LENGTH_MAX] for pod in pods for text in pod_blockers(pod, budgets)})
    if node.keep_mark:
        found.insert(0, f"the node is marked {node.keep_mark}")
    if len(found) > _BLOCKERS_MAX:
        found[_BLOCKERS_MAX - 1 :] = [f"{len(found) - _BLOCKERS_MAX + 1} more"]
    return tuple(found)
