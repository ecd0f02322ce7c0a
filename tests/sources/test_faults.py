"""What the two sources that ask the driver say about a failing GPU."""

import pytest

from tests.sources.waiting import until

pytestmark = pytest.mark.parametrize("name", ["nvml", "nvidia-smi"])


async def test_failing_sensors_are_not_hidden_by_memory_or_by_a_cache(gpus, watch, name):
    source = watch(name, "dcgm-exporter")
    gpus.set(1, sensors_fail=True, recovery_action=1)

    well, failing = (await until(source, lambda reading: reading.gpus[1].unresponsive)).gpus

    assert (failing.power_watts, failing.recovery_action) == (None, "reset")
    assert (well.unresponsive, well.power_watts) == (False, 70)


async def test_unsupported_sensors_are_no_fault(gpus, watch, name):
    gpus.set(0, power_watts=None, temperature_celsius=None, gpu_util_percent=None)
    assert not (await until(watch(name))).gpus[0].unresponsive


async def test_a_gpu_that_requires_a_reset_asks_for_one(gpus, watch, name):
    await until(source := watch(name))

    gpus.set(1, error=16)

    gpu = (await until(source, lambda reading: reading.gpus[1].lost)).gpus[1]
    assert (gpu.recovery_action, gpu.serial) == ("reset", "0165242300001")


async def test_without_a_threshold_the_margin_gives_the_slowdown_temperature(gpus, watch, name):
    gpus.set(0, slowdown_celsius=None, temperature_celsius=40, margin_celsius=47)
    assert (await until(watch(name))).gpus[0].slowdown_celsius == 89
