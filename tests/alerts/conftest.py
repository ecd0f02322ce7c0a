import pytest

from gpuwarden_schemas import Secret
from gpuwarden_sinks.alerts.service import Alerts
from gpuwarden_sinks.alerts.settings import AlertSettings
from tests.support.sinks import Server


@pytest.fixture
def secret(tmp_path):
    def write(name, value):
        (tmp_path / f"{name}.new").write_text(value + "\n")
        return Secret(file=str((tmp_path / f"{name}.new").replace(tmp_path / name)))

    return write


@pytest.fixture
def serve(tmp_path):
    def start(*findings, settle_seconds=0, caught_up=True, **receivers):
        settings = AlertSettings(settle_seconds=settle_seconds, **receivers)
        return Server(
            tmp_path, lambda context: [Alerts(context, settings)], findings, caught_up=caught_up
        )

    return start
