"""The exporter's two counts and its gauge show the same XIDs, at slightly different times."""

from collections import Counter

import pytest

from gpuwarden_agent.formats.exporter import LineParser, read_page
from gpuwarden_agent.formats.xid_counts import XidCounts
from tests.support.replay import series


def events(count=(), total=(), gauge=()):
    """Return how many times the engine would count XID 79 at each scrape. None is no series."""
    tracker, found, last_gauge = XidCounts(), [], None
    for step in range(max(map(len, (count, total, gauge)))):
        page = series("DEV_GPU_UTIL", 90)
        page += series("DEV_XID_ERRORS", gauge[step]) if gauge else ""
        for name, values in (("COUNT", count), ("TOTAL", total)):
            if values and values[step] is not None:
                page += series(f"XID_ERRORS_{name}", values[step], xid=79).replace("_FI_", "_EXP_")
        [gpu] = read_page(page, LineParser(), Counter()).gpus(tracker, step * 30_000)
        found.append(gpu.xids.count(79) + (gpu.xid_gauge == 79 != last_gauge))
        last_gauge = gpu.xid_gauge
    return found


@pytest.mark.parametrize(
    ("metrics", "expected"),
    [
        ({"count": [0, 1, 1, 3, 2, 0]}, [0, 1, 0, 2, 0, 0]),
        ({"count": [1, 1, 2]}, [0, 0, 1]),
        ({"count": [0, 1, 1], "gauge": [0, 79, 79]}, [0, 1, 0]),
        ({"count": [0, 1, 1], "gauge": [0, 0, 79]}, [0, 1, 0]),
        ({"total": [None, None, 1, 2], "gauge": [0, 79, 79, 79]}, [0, 1, 0, 1]),
        ({"count": [0, 1, 1, 1], "total": [None, None, 1, 2]}, [0, 1, 0, 1]),
        ({"total": [None, 2, None, 2]}, [0, 2, 0, 0]),
        ({"total": [3, 3, 1]}, [0, 0, 1]),
        ({"total": [1, None, None, None, None, 1]}, [0, 0, 0, 0, 0, 1]),
    ],
)
def test_each_xid_is_counted_once(metrics, expected):
    assert events(**metrics) == expected
