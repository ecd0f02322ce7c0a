"""The seeded nodes that fill a simulated fleet up to its size."""

from collections.abc import Iterator
from random import Random

from gpuwarden_agent.simulator import faults, showcase
from gpuwarden_agent.simulator import profiles as p
from gpuwarden_agent.simulator.faults import SimulatedFault
from gpuwarden_agent.simulator.hardware import A100, H100, L40S
from gpuwarden_agent.simulator.jobs import SimulatedJob
from gpuwarden_agent.simulator.nodes import SimulatedNode, SimulatedPod

_GPUS_PER_NODE = 8
_MODELS = (("h100", H100), ("a100", A100), ("h100", H100), ("l40s", L40S))
_SHAPES = ((8,), (8,), (8,), (4, 4), (4, 2, 2), (4, 2, 1), (2, 2, 1, 1), (2, 2, 1, 1, 1, 1))
_WORK = (
    ("PyTorchJob", "train", p.TENSOR_HEAVY),
    ("PyTorchJob", "finetune", p.TENSOR_HEAVY),
    ("Deployment", "generate", p.MEMORY_BOUND),
    ("Deployment", "classify", p.TENSOR),
    ("StatefulSet", "index", p.MEMORY_ACTIVE),
    ("Job", "solve", p.FP64),
    ("Job", "evaluate", p.COMPUTE_ACTIVE),
    ("Notebook", "explore", p.MIXED),
)
_IDLE_SHARE = 0.08
_CHURNING_IDLE_SHARE = 0.25
_WORN_SHARE = 0.004


def nodes(random: Random, *, churn: bool) -> Iterator[SimulatedNode]:
    """Yield nodes without end. With `churn`, pods last minutes and nodes a few hours."""
    number = 0
    while True:
        prefix, model = _MODELS[number % len(_MODELS)]
        node = SimulatedNode(f"{prefix}-{100 + number}", model, _GPUS_PER_NODE)
        first = 0
        for size in random.choice(_SHAPES):
            job = _job(f"{number}{'abcdefgh'[first]}", random, churn=churn)
            node.pods.append(SimulatedPod(job, range(first, first + size)))
            first += size
        if random.random() < _WORN_SHARE:
            node.faults.append(SimulatedFault(0, random.uniform(-300, -20), faults.replay_pcie))
        if churn:
            node.life_minutes = random.uniform(60, 240)
        yield node
        number += 1


def _job(suffix: str, random: Random, *, churn: bool) -> SimulatedJob:
    kind, verb, profile = random.choice(_WORK)
    namespace = random.choice(showcase.NAMESPACES)
    job = showcase.job(f"{namespace}/{'Job' if churn else kind}/{verb}-{suffix}", profile)
    if churn:
        job.run_minutes = random.uniform(2, 45)
        job.results = ("succeeded",) * 9 + ("failed",)
        if random.random() < _CHURNING_IDLE_SHARE:
            job.profile = p.PARKED
    elif random.random() < _IDLE_SHARE:
        job.changes = {random.uniform(-420, -10): p.PARKED}
    return job
