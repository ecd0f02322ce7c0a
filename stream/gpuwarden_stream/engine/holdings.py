"""Who holds a device, and how a holder in a sample is matched to its workload."""

from collections.abc import Iterable
from sys import intern
from typing import TypeVar

from msgspec.structs import replace

from gpuwarden_schemas import Holder, HolderFacts, Workload
from gpuwarden_stream.engine.stored import Stored, shared

UNKNOWN = (Holder(kind="unknown", name="unknown"),)
XIDS_KEPT = 8
_COMMON = ("kind", "namespace", "api_version", "user")

N = TypeVar("N", Holder, Workload)


class TrackedHolding(Stored):
    """One holder of one device."""

    holder: Holder
    workload: Workload
    since_ms: int
    team: str = ""
    reapable: bool = False
    labels: tuple[tuple[str, str], ...] = ()
    xids: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        self.holder, self.workload = _compact(self.holder), _compact(self.workload)
        self.team, self.labels = shared(self.team), shared(self.labels)


def _compact(named: N) -> N:
    """Return an equal holder or workload, which has no copy of the words that many others have."""
    words = {name: intern(getattr(named, name)) for name in _COMMON if hasattr(named, name)}
    return shared(replace(named, **words))


def same_holder(a: Holder, b: Holder) -> bool:
    """Whether two names may mean one holder. Sources differ in how much they know of it."""
    return (
        a.name == b.name
        and a.kind == b.kind
        and (a.kind != "pod" or a.namespace == b.namespace)
        and (a.uid == b.uid or not a.uid or not b.uid)
    )


class HolderLookup:
    """What a node's facts say about its holders."""

    def __init__(self, node: str, facts: Iterable[HolderFacts]) -> None:
        self._node = node
        self._facts: dict[str, list[HolderFacts]] = {}
        for each in facts:
            self._facts.setdefault(each.holder.name, []).append(each)

    def knows(self, reported: Holder) -> bool:
        return self._facts_of(reported) is not None

    def _facts_of(self, reported: Holder) -> HolderFacts | None:
        namesakes = self._facts.get(reported.name, ())
        return next((each for each in namesakes if same_holder(each.holder, reported)), None)

    def resolve(
        self, reported: Holder, known: Iterable[TrackedHolding], now_ms: int
    ) -> tuple[TrackedHolding, TrackedHolding | None]:
        """Return the holding for a name in a sample, and the one of `known` that it continues."""
        facts = self._facts_of(reported)
        holder = reported if facts is None else facts.holder
        if reported.uid and not holder.uid:
            holder = replace(holder, uid=reported.uid)
        old = next((holding for holding in known if same_holder(holding.holder, holder)), None)
        if facts is not None:
            since_ms, xids = (now_ms, ()) if old is None else (old.since_ms, old.xids)
            labels = tuple(sorted(facts.labels.items()))
            holding = TrackedHolding(
                holder, facts.workload, since_ms, facts.team, facts.reapable, labels, xids
            )
            return holding, old
        if old is not None and (old.holder.uid or not holder.uid):
            return old, old
        return TrackedHolding(
            holder, self._own_workload(holder), old.since_ms if old else now_ms
        ), old

    def _own_workload(self, holder: Holder) -> Workload:
        match holder.kind:
            case "pod":
                return Workload(
                    kind="Pod",
                    name=holder.name,
                    namespace=holder.namespace,
                    api_version="v1",
                    uid=holder.uid,
                )
            case "job":
                return Workload(kind="SlurmJob", name=holder.name, namespace=holder.namespace)
            case "process":
                name = f"{holder.name[:200]}@{self._node[:300]}"
                return Workload(kind="Process", name=name, namespace=holder.user)
            case "unknown":
                return Workload(kind="Unknown", name=self._node)
