from msgspec.structs import replace

from gpuwarden_common.limits import PROMETHEUS_SOURCE
from tests.history.helpers import Server, holding, span


async def test_a_past_that_is_read_again_in_other_cuts_is_booked_once(tmp_path):
    def followed(step, later_ms):
        whole = span(step, holding(usd_per_hour=12))
        times = {"from_ms": whole.from_ms + later_ms, "to_ms": whole.to_ms + later_ms}
        return replace(whole, source=PROMETHEUS_SOURCE, **times)

    async with Server(tmp_path) as server:
        await server.add(followed(0, 0))
        await server.add(followed(1, 0))
        await server.add(followed(0, 7000), followed(2, 7000))
        assert (await server.total())["cost_usd"] == 3
