import logging

import pytest

from gpuwarden_agent.prices.file import PriceFile
from gpuwarden_agent.prices.settings import PriceSettings
from gpuwarden_agent.prices.table import Offering
from gpuwarden_common.errors import UserError
from gpuwarden_schemas import GpuSample, NodeSample

PRICES = """
node = [
  { instance_type = "g4dn.xlarge", usd_per_hour = 0.526 },
  { instance_type = "g4dn.xlarge", capacity_type = "spot", usd_per_hour = 0.2 },
  { instance_type = "g4dn.xlarge", capacity_type = "spot", zone = "b", usd_per_hour = 0.3 },
  { instance_type = "g4dn.xlarge", capacity_type = "reserved", usd_per_hour = 0 },
  { name = "dgx-*", usd_per_hour = 16 },
  { name = "dgx-7", usd_per_hour = 24, gpus = 8 },
]
gpu = [
  { model = "A10", usd_per_hour = 1 },
  { model = "h100", usd_per_hour = 2 },
  { model = "H100 NVL", usd_per_hour = 3 },
  { model = "T4", usd_per_hour = 0 },
]
"""


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "prices.toml"
    path.write_text(PRICES)
    return path


@pytest.fixture
def prices(path):
    return PriceFile(PriceSettings(file=str(path)))


def gpu_prices(prices, node, count=1, model="NVIDIA H100 80GB HBM3", lists_all=True, own=None):
    gpus = tuple(GpuSample(uuid=f"{n}", model=model, price_usd_per_hour=own) for n in range(count))
    sample = NodeSample(
        cluster="c", node=node, at_ms=0, interval_ms=1, source="s", gpus=gpus,
        lists_all_gpus=lists_all,
    )  # fmt: skip
    return [gpu.price_usd_per_hour for gpu in prices.priced(sample).gpus]


@pytest.mark.parametrize(
    ("node", "offering", "expected"),
    [
        ("n", Offering("g4dn.xlarge", "on-demand", "a"), 0.526),
        ("n", Offering("g4dn.xlarge", "spot", "a"), 0.2),
        ("n", Offering("g4dn.xlarge", "spot", "b"), 0.3),
        ("n", Offering("g4dn.xlarge", "reserved", "a"), None),
        ("dgx-1", Offering("g4dn.xlarge", "spot", "b"), 16),
        ("dgx-7", Offering(), 24),
        ("n", Offering(), None),
    ],
)
def test_the_most_precise_entry_prices_a_node(prices, node, offering, expected):
    assert prices.node_price(node, offering) == expected


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("NVIDIA A10", 1),
        ("NVIDIA A100-SXM4-80GB", None),
        ("NVIDIA A10G", None),
        ("NVIDIA H100 80GB HBM3", 2),
        ("NVIDIA H100 NVL", 3),
        ("Tesla T4", None),
        ("", None),
    ],
)
def test_a_model_matches_by_whole_words(prices, model, expected):
    assert gpu_prices(prices, "n", model=model) == [expected]


def test_a_node_is_divided_by_all_its_gpus_even_after_one_is_lost(prices):
    assert gpu_prices(prices, "dgx-1", 4) == [4] * 4
    assert gpu_prices(prices, "dgx-1", 3) == [4] * 3


def test_a_partial_list_divides_a_node_only_by_a_stated_count(prices, caplog):
    assert gpu_prices(prices, "dgx-7", 2, lists_all=False) == [3, 3]
    assert gpu_prices(prices, "dgx-1", 2, lists_all=False) == [None, None]
    assert "Add gpus = N" in caplog.text


def test_a_price_already_in_the_sample_stands(prices):
    assert gpu_prices(prices, "dgx-1", own=9) == [9]


def test_an_edit_applies_and_a_broken_one_keeps_the_last_prices(prices, path, caplog):
    path.write_text('[[node]]\nname = "dgx-*"\nusd_per_hour = 20')
    assert prices.node_price("dgx-1") == 20
    for broken in ("", "[[node]"):
        path.write_text(broken)
        assert prices.node_price("dgx-1") == prices.node_price("dgx-2") == 20
    path.unlink()
    assert prices.node_price("dgx-1") == 20
    assert [record.levelno for record in caplog.records].count(logging.WARNING) == 2


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('gpu = [{model = "T4", usd_per_hour = -1}]', r"\[\[gpu\]\] number 1, usd_per_hour"),
        ('gpu = [{model = "T4", usd_per_hour = nan}]', "usd_per_hour"),
        ('gpu = [{model = "T4", usd_per_hour = "$1"}]', "expected a number, got text"),
        ('gpu = [{model = " ", usd_per_hour = 1}]', "model is empty"),
        ('gpu = [{model = "T4", price = 1}]', "unknown field `price`"),
        ("node = [{usd_per_hour = 1}]", "neither name nor instance_type"),
        ('node = [{name = "a", capacity_type = "SPOT", usd_per_hour = 1}]', "on-demand, spot"),
        ("T4: 0.5", "not valid TOML"),
    ],
)
def test_a_wrong_file_is_refused_at_the_start(path, text, complaint):
    path.write_text(text)
    with pytest.raises(UserError, match=complaint):
        PriceFile(PriceSettings(file=str(path)))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_from_windows_is_read(path, encoding):
    path.write_text(PRICES, encoding, newline="\r\n")
    assert PriceFile(PriceSettings(file=str(path))).node_price("dgx-1") == 16
