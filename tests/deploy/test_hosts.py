"""The Compose file and the systemd unit, as far as they can be checked without running them."""

import re
import shutil
import subprocess

import pytest

from gpuwarden_cli.config.loader import load_settings
from tests.deploy.helpers import ALERTS, documents, parse_arguments
from tests.support.chart import DEPLOY
from tests.support.processes import GPUWARDEN
from tests.support.programs import program
from tests.support.prometheus import promtool

UNIT = DEPLOY / "systemd" / "gpuwarden@.service"
INSTANCES = sorted(set(re.findall(r"gpuwarden@([a-z-]+)", UNIT.read_text())))


@pytest.fixture(scope="module")
def services():
    return documents("compose/compose.yaml")[0]["services"]


def test_compose_publishes_on_loopback_only_and_mounts_files_that_exist(services):
    for service in services.values():
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", ()))
        sources = [volume.partition(":")[0] for volume in service.get("volumes", ())]
        assert all((DEPLOY / "compose" / path).is_file() for path in sources if "/" in path)


def test_composes_commands_are_accepted_and_listen_where_prometheus_scrapes(services, tmp_path):
    listening = set()
    for name, service in services.items():
        if "build" in service:
            listening.add(parse_arguments(*service["command"])["listen"].replace("0.0.0.0", name))
            broker = load_settings(env=service["environment"]).kafka.bootstrap
            assert f"//{broker}," in services["kafka"]["environment"]["KAFKA_ADVERTISED_LISTENERS"]
    jobs = documents("compose/prometheus.yaml")[0]["scrape_configs"]
    assert listening == {job["static_configs"][0]["targets"][0] for job in jobs}
    shutil.copy(ALERTS, tmp_path)
    promtool("check", "config", shutil.copy(DEPLOY / "compose" / "prometheus.yaml", tmp_path))


@pytest.mark.parametrize("instance", INSTANCES)
def test_every_instance_of_the_unit_is_a_command_that_listens_on_loopback(instance):
    assert parse_arguments(instance)["listen"].startswith("127.0.0.1:")


def test_systemd_accepts_the_unit_whose_settings_keep_to_its_folder(tmp_path):
    text = UNIT.read_text()
    (tmp_path / UNIT.name).write_text(text.replace("/opt/gpuwarden/bin/gpuwarden", GPUWARDEN))
    command = [program("systemd-analyze"), "verify", tmp_path / "gpuwarden@cluster-agent.service"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "gpuwarden@" not in done.stderr, done.stderr
    settings = load_settings(DEPLOY / "systemd" / "gpuwarden.toml", env={})
    assert f"StateDirectory={settings.state_path.relative_to('/var/lib')}\n" in text
