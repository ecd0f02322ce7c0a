"""A timeline with the real engine and decider, and the GPUs of a training job."""

from gpuwarden_schemas import GpuSample, Holder
from gpuwarden_sinks.incidents.decider import Decider
from gpuwarden_sinks.server.store import Store
from tests.support.messages import MINUTE_MS, START_MS, Timeline, facts, gpu

JOB = Holder(kind="job", name="77", namespace="llm")
WORKS = {"sm_ratio": 0.9, "tensor_ratio": 0.5, "dram_ratio": 0.4, "power_watts": 650.0}
SPINS = {"sm_ratio": 0.12, "tensor_ratio": 0.0, "dram_ratio": 0.0, "power_watts": 125.0}
H100 = {"model": "NVIDIA H100 80GB HBM3", "power_limit_watts": 700.0, "gpu_util_percent": 100.0}


def node(name, doing=WORKS, holder=JOB, count=4, **changes):
    """`gpu1={...}` changes one GPU's readings, and `gpu1="lost"` takes it off the bus."""
    gpus = []
    holders = (holder,) if holder else ()
    for index in range(count):
        uuid, change = f"GPU-{name}-{index}", changes.get(f"gpu{index}", {})
        if change == "lost":
            gpus.append(GpuSample(uuid=uuid, index=index, lost=True, holders=holders))
        else:
            readings = H100 | doing | {"uuid": uuid, "holders": holders} | change
            gpus.append(gpu(1.0 if holder else 0.0, index=index, **readings))
    return {name: gpus}


def free(name, **changes):
    return node(name, {"gpu_util_percent": 0.0, "power_watts": 70.0}, None, **changes)


def minute(at_ms):
    return round((at_ms - START_MS) / MINUTE_MS)


class Cluster(Timeline):
    """Each node in `priced` costs $12 an hour, which is $3 for each of four GPUs."""

    def __init__(self, priced=("n0", "n1"), store=None):
        super().__init__()
        self.store = store or Store()
        self.decider = Decider(self.fleet, self.store)
        self.pipeline.on_tick.append(lambda: self.decider.step())
        for name in priced:
            self.tell(name)

    def tell(self, name, *holders, **fields):
        at_ms = max(self.now_ms, START_MS)
        return self.feed(facts(*holders, node=name, at_ms=at_ms, price_usd_per_hour=12.0, **fields))

    def incidents(self):
        self.decider.step(refresh=True)
        return [self.decider.records.whole(each.id) for each in self.decider.records.all()]

    def incident(self):
        (only,) = self.incidents()
        return only


def hung(minutes=10, **options):
    """Eight GPUs of one job. GPU 3 of n1 is lost after minute 5, and the rest spin."""
    cluster = Cluster(**options).run(5, node("n0") | node("n1"))
    return cluster.run(minutes, node("n0", SPINS) | node("n1", SPINS, gpu3="lost"))
