import pytest

from tests.support.kafka import Kafka
from tests.support.stack import Stack

pytest.register_assert_rewrite("tests.faults.story")

LONG_SEEDS = range(2, 5)


@pytest.fixture(params=[1, *(pytest.param(seed, marks=pytest.mark.long) for seed in LONG_SEEDS)])
def seed(request):
    return request.param


@pytest.fixture
def run(stack, pagerduty, seed):
    from tests.faults.story import Run

    return Run(stack, pagerduty, seed)


@pytest.fixture
def own_kafka(request):
    """A cluster to disturb. An indirect parameter gives the number of brokers."""
    with Kafka(getattr(request, "param", 1)) as cluster:
        yield cluster


@pytest.fixture
def own_stack(own_kafka, tmp_path):
    with Stack(own_kafka.bootstrap, tmp_path) as stack:
        yield stack
