"""Reading a source until it shows something."""

import msgspec

from gpuwarden_common.errors import SourceUnavailable
from gpuwarden_schemas import GpuSample
from tests.support.processes import eventually_async


async def until(source, check=lambda reading: True, seen=None):
    """Return the first reading that passes. All must fit the schema, and are added to `seen`."""

    async def attempt():
        try:
            reading = await source.read()
        except SourceUnavailable as error:
            raise AssertionError(error) from error
        msgspec.json.decode(msgspec.json.encode(reading.gpus), type=list[GpuSample])
        if seen is not None:
            seen.append(reading)
        assert check(reading), reading
        return reading

    return await eventually_async(attempt, timeout=60, interval=0.02)


async def failure(source, words):
    """Return the first reason for being unavailable that has these words."""

    async def attempt():
        try:
            await source.read()
        except SourceUnavailable as error:
            assert words in str(error)
            return str(error)
        return None

    return await eventually_async(attempt, timeout=60, interval=0.02)
