import pytest

from gpuwarden_schemas import Counters
from tests.support.dashboard import Site
from tests.support.messages import Timeline, facts, gpu, owned, pod

HOG, TRAINER, LEFT, RIGHT = pod("hog-1"), pod("trainer-1"), pod("left-1"), pod("right-1")


@pytest.fixture
def site(tmp_path):
    with Site(Timeline(), tmp_path) as started:
        yield started


def fill(timeline):
    """n1, at $2 a GPU: an idle hog on two, a trainer, two pods sharing one. n2: two faults."""
    owners = [owned(p, p.name[:-2], team="vision") for p in (HOG, TRAINER, LEFT, RIGHT)]
    timeline.feed(facts(*owners, price_usd_per_hour=10.0, physical_gpus=5))
    n1 = [
        gpu(0.0, HOG, memory_used_mib=1144.0),
        gpu(0.0, HOG, index=1, memory_used_mib=1144.0),
        gpu(0.8, TRAINER, index=2),
        gpu(0.01, LEFT, RIGHT, index=3),
        gpu(0.0, index=4),
    ]
    remap = gpu(0.0, uuid="GPU-remap", counters=Counters(row_remap_failed=True))
    timeline.step({"n1": n1, "n2": [remap, gpu(0.0, index=1, uuid="GPU-reset", xids=(119,))]})
    timeline.run(40, {"n1": n1, "n2": [remap, gpu(0.0, index=1, uuid="GPU-reset")]})


@pytest.fixture
def filled(site):
    site.change(lambda: fill(site.timeline))
    return site
