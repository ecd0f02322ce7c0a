"""A real Alertmanager, alone, which by default notifies nobody.

    def test_alerts(alertmanager):
        configure(url=alertmanager.url)  # Clients add /api/v2/alerts.
        (alert,) = eventually(alertmanager.alerts)
        assert alert["labels"]["severity"] == "critical"
        alertmanager.kill()  # It forgets its alerts, but keeps its address.
        alertmanager.start().wait_ready()

Use `with Alertmanager(resolve_timeout="2s") as alertmanager` to see alerts expire, and `config=`
to replace top-level settings such as `route` and `receivers`.
"""

import json
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from tests.support import loopback
from tests.support.processes import Process, free_port
from tests.support.programs import program


class Alertmanager(Process):
    def __init__(
        self, *, resolve_timeout: str = "5m", config: Mapping[str, object] | None = None
    ) -> None:
        executable = shutil.which("alertmanager") or program("prometheus-alertmanager")
        self._folder = Path(tempfile.mkdtemp(prefix="gpuwarden-alertmanager-"))
        self.address = f"127.0.0.1:{free_port()}"
        self.url = f"http://{self.address}"
        settings = {
            "global": {"resolve_timeout": resolve_timeout},
            "route": {"receiver": "nobody"},
            "receivers": [{"name": "nobody"}],
            **(config or {}),
        }
        (self._folder / "alertmanager.yml").write_text(json.dumps(settings))
        flags = [
            f"--config.file={self._folder / 'alertmanager.yml'}",
            f"--storage.path={self._folder / 'data'}",
            f"--web.listen-address={self.address}",
            f"--web.external-url={self.url}",
            "--cluster.listen-address=",
        ]
        super().__init__([executable, *flags])

    def wait_ready(self) -> Self:
        self.wait_until(lambda: loopback.request("GET", f"{self.url}/-/ready").status == 200)
        return self

    def alerts(self) -> list[dict[str, Any]]:
        """The alerts that have not ended, each with `labels`, `annotations` and `startsAt`."""
        response = loopback.request("GET", f"{self.url}/api/v2/alerts")
        assert response.status == 200, response.text
        return response.json()

    def __enter__(self) -> Self:
        try:
            return self.start().wait_ready()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        self.kill()
        shutil.rmtree(self._folder, ignore_errors=True)
