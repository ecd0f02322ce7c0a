import subprocess
import sys

from gpuwarden_schemas import Secret
from gpuwarden_sinks.alerts.outbox import Outbox, stored_addresses
from gpuwarden_sinks.alerts.sent import Address, Sent
from gpuwarden_sinks.alerts.settings import RECEIVERS
from gpuwarden_sinks.server.store import FILE_NAME, Store
from tests.support.alerts import open_alerts
from tests.support.sinks import T0, finding


def test_each_row_of_the_settings_names_its_own_class():
    assert {"pagerduty", "alertmanager", "webhook"} <= RECEIVERS.keys()
    assert all(receiver.__name__.lower() == type_ for type_, receiver in RECEIVERS.items())


async def test_a_stored_alert_of_an_unknown_type_is_sent_nowhere(serve, tmp_path, caplog):
    (alert,) = open_alerts([finding()], T0).values()
    store = Store(tmp_path / FILE_NAME)
    outbox = Outbox(store, "place", Address("pigeon.roof", secret=Secret(env="NOT_SET")))
    outbox.write({(alert.subject, alert.key): Sent(alert.key, "open", "warning", alert)})
    store.close()
    async with serve() as server:
        assert not stored_addresses(server.store)
    assert f"resolve {alert.key} by hand. This version has no receiver of type" in caplog.text


def test_the_settings_load_no_library_that_only_the_server_needs():
    code = "import sys, gpuwarden_sinks.alerts.settings; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"aiohttp", "orjson", "sqlite3"} & set(loaded)
