"""The settings and the price file of release 1.0 mean what they meant."""

import json
import tomllib

import msgspec
import pytest

from gpuwarden_agent.prices.file import PriceFile
from gpuwarden_agent.prices.settings import PriceSettings
from gpuwarden_agent.prices.table import Offering
from gpuwarden_cli.config.loader import load_settings
from tests.release.samples import V1, assert_includes
from tests.support.messages import START_MS, gpu, sample


@pytest.mark.parametrize("name", ["settings.toml", "settings-prometheus.toml"])
def test_every_setting_is_read_with_its_value(name):
    loaded = json.loads(msgspec.json.encode(load_settings(V1 / name, env={})))
    assert_includes(loaded, tomllib.loads((V1 / name).read_text()))


def test_every_table_of_the_price_file_gives_its_price():
    prices = PriceFile(PriceSettings(file=str(V1 / "prices.toml")))

    def gpu_price(node):
        one = sample(START_MS, [gpu(0.0, model="NVIDIA A100-SXM4-80GB")], node)
        return prices.priced(one).gpus[0].price_usd_per_hour

    assert (gpu_price("dgx-1"), gpu_price("other")) == (2.5, 1.4)
    assert prices.node_price("other", Offering("g4dn.xlarge", "spot", "eu-west-1a")) == 0.21
    assert prices.node_price("other", Offering("g4dn.xlarge", "spot", "eu-west-1b")) is None
