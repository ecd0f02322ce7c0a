"""The cheapest way to free devices on one node or island, by reclaiming and moving.

Ways are compared by `Cost`. A reclaim interrupts no work, so any number of them beats one move.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, product
from typing import NamedTuple

from gpuwarden_common.kubernetes.selectors import NodeTerms
from gpuwarden_sinks.fragmentation.node_resources import NodeResource, Occupant

# Both are beyond what a node with 12 devices can reach, and bound the time for one with 56.
_CHOICES_MAX = 4096
_TRIALS_MAX = 20_000


class Cost(NamedTuple):
    moved_gpus: int
    reclaimed_gpus: int
    steps: int


class Option(NamedTuple):
    """A workload to reclaim or a pod to move: it frees `gain` here, and disturbs `gpus` in all."""

    occupant: Occupant
    gain: int
    gpus: int


class Way(NamedTuple):
    cost: Cost
    reclaims: tuple[Option, ...]
    moves: tuple[tuple[Option, NodeResource], ...]


Homes = Callable[[Occupant], Sequence[tuple[NodeResource, int]]]
"""The shelves that a pod could move to, best first, each with its room."""


def least_cost(need: int, reclaims: list[Option], moves: list[Option]) -> Cost | None:
    """Return a cost that no way can beat, or None if there surely is no way."""
    reclaimable = sum(option.gain for option in reclaims)
    if reclaimable + sum(option.gain for option in moves) < need:
        return None
    moved = max(need - reclaimable, 0)
    largest = max(option.gain for option in (*reclaims, *moves))
    return Cost(moved, need - moved, -(-need // largest))


def cheapest_way(
    need: int, reclaims: list[Option], moves: list[Option], homes: Homes
) -> Way | None:
    by_gain = _cheapest_reclaims(need, reclaims)
    candidates = []
    for moved in _choices(moves):
        reclaimed = by_gain.get(max(need - sum(option.gain for option in moved), 0))
        if reclaimed is not None:
            cost = Cost(_gpus(moved), _gpus(reclaimed), len(moved) + len(reclaimed))
            candidates.append((cost, reclaimed, moved))
    packer = _Packer(homes)
    for cost, reclaimed, moved in sorted(candidates, key=lambda candidate: candidate[0]):
        if (shelves := packer.pack(moved)) is not None:
            return Way(cost, reclaimed, tuple(zip(moved, shelves, strict=True)))
    return None


def _cheapest_reclaims(need: int, options: list[Option]) -> dict[int, tuple[Option, ...]]:
    """Return the cheapest reclaims that free at least 0, 1, ... `need` devices: a knapsack."""
    best: dict[int, tuple[Option, ...]] = {0: ()}
    for option in options:
        for gain in range(need, 0, -1):
            if (rest := best.get(max(gain - option.gain, 0))) is not None:
                rivals = (best[gain], (*rest, option)) if gain in best else ((*rest, option),)
                best[gain] = min(rivals, key=lambda rival: (_gpus(rival), len(rival)))
    return best


def _choices(moves: list[Option]) -> Iterator[tuple[Option, ...]]:
    """Yield the sets of pods to move, largest pod first. Among like pods only the number counts."""
    alike: defaultdict[tuple[int, int, NodeTerms], list[Option]] = defaultdict(list)
    for option in sorted(moves, key=lambda option: -option.gpus):
        alike[option.gpus, option.gain, option.occupant.node_terms].append(option)
    heads = [[group[:count] for count in range(len(group) + 1)] for group in alike.values()]
    for picked in islice(product(*heads), _CHOICES_MAX):
        yield tuple(option for head in picked for option in head)


def _gpus(options: tuple[Option, ...]) -> int:
    return sum(option.gpus for option in options)


class _Packer:
    """Finds a home for each pod by backtracking, which first fit alone would sometimes miss."""

    def __init__(self, homes: Homes) -> None:
        self._homes = homes
        self._used: Counter[NodeResource] = Counter()
        self._trials = 0

    def pack(self, pods: tuple[Option, ...], first: int = 0) -> list[NodeResource] | None:
        if not pods:
            return []
        pod, rest = pods[0], pods[1:]
        homes = self._homes(pod.occupant)
        like_next = bool(rest) and homes is self._homes(rest[0].occupant)
        for place, (shelf, room) in islice(enumerate(homes), first, None):
            self._trials += 1
            if self._trials > _TRIALS_MAX:
                break
            if room - self._used[shelf] >= pod.gpus:
                self._used[shelf] += pod.gpus
                # Swapping like pods changes nothing, so only one of their orders is tried.
                others = self.pack(rest, place if like_next else 0)
                self._used[shelf] -= pod.gpus
                if others is not None:
                    return [shelf, *others]
        return None
