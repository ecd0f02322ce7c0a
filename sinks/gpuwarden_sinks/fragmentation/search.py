"""The cheapest way to free devices on one node or island, by reclaiming and moving.

A reclaim interrupts no work, so any number of reclaims costs less than one move.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, product
from typing import NamedTuple

from gpuwarden_common.kubernetes.selectors import NodeTerms
from gpuwarden_sinks.fragmentation.device_groups import DeviceGroup, Occupant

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


class Solution(NamedTuple):
    cost: Cost
    reclaims: tuple[Option, ...]
    moves: tuple[tuple[Option, DeviceGroup], ...]


Destinations = Callable[[Occupant], Sequence[tuple[DeviceGroup, int]]]
"""The groups that a pod could move to, best first, each with its room."""


def least_cost(need: int, reclaims: list[Option], moves: list[Option]) -> Cost | None:
    """Return a lower bound on the cost, or None if there can be no solution."""
    reclaimable = sum(option.gain for option in reclaims)
    if reclaimable + sum(option.gain for option in moves) < need:
        return None
    moved = max(need - reclaimable, 0)
    largest = max(option.gain for option in (*reclaims, *moves))
    return Cost(moved, need - moved, -(-need // largest))


def cheapest_solution(
    need: int, reclaims: list[Option], moves: list[Option], destinations: Destinations
) -> Solution | None:
    by_gain = _cheapest_reclaims(need, reclaims)
    candidates = []
    for moved in _choices(moves):
        reclaimed = by_gain.get(max(need - sum(option.gain for option in moved), 0))
        if reclaimed is not None:
            cost = Cost(_gpus(moved), _gpus(reclaimed), len(moved) + len(reclaimed))
            candidates.append((cost, reclaimed, moved))
    packer = _Packer(destinations)
    for cost, reclaimed, moved in sorted(candidates, key=lambda candidate: candidate[0]):
        if (groups := packer.pack(moved)) is not None:
            return Solution(cost, reclaimed, tuple(zip(moved, groups, strict=True)))
    return None


def _cheapest_reclaims(need: int, options: list[Option]) -> dict[int, tuple[Option, ...]]:
    """Return the cheapest reclaims that free at least 0, 1, ... `need` devices: a knapsack."""
    best: dict[int, tuple[Option, ...]] = {0: ()}
    for option in options:
        for gain in range(need, 0, -1):
            if (rest := best.get(max(gain - option.gain, 0))) is not None:
                choices = (best[gain], (*rest, option)) if gain in best else ((*rest, option),)
                best[gain] = min(choices, key=lambda choice: (_gpus(choice), len(choice)))
    return best


def _choices(moves: list[Option]) -> Iterator[tuple[Option, ...]]:
    """Yield the sets of pods to move, largest pod first. Similar pods are interchangeable."""
    alike: defaultdict[tuple[int, int, NodeTerms], list[Option]] = defaultdict(list)
    for option in sorted(moves, key=lambda option: -option.gpus):
        alike[option.gpus, option.gain, option.occupant.node_terms].append(option)
    heads = [[similar[:count] for count in range(len(similar) + 1)] for similar in alike.values()]
    for picked in islice(product(*heads), _CHOICES_MAX):
        yield tuple(option for head in picked for option in head)


def _gpus(options: tuple[Option, ...]) -> int:
    return sum(option.gpus for option in options)


class _Packer:
    """Finds each pod a destination by backtracking, because first fit can miss a solution."""

    def __init__(self, destinations: Destinations) -> None:
        self._destinations = destinations
        self._used: Counter[DeviceGroup] = Counter()
        self._trials = 0

    def pack(self, pods: tuple[Option, ...], first: int = 0) -> list[DeviceGroup] | None:
        if not pods:
            return []
        pod, rest = pods[0], pods[1:]
        destinations = self._destinations(pod.occupant)
        like_next = bool(rest) and destinations is self._destinations(rest[0].occupant)
        for place, (group, room) in islice(enumerate(destinations), first, None):
            self._trials += 1
            if self._trials > _TRIALS_MAX:
                break
            if room - self._used[group] >= pod.gpus:
                self._used[group] += pod.gpus
                # Swapping similar pods changes nothing, so only one of their orders is tried.
                others = self.pack(rest, place if like_next else 0)
                self._used[group] -= pod.gpus
                if others is not None:
                    return [group, *others]
        return None
