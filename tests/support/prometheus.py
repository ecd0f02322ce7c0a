r"""A real Prometheus, and promtool's checks.

with Prometheus(targets=[server.address], rule_files=[path]) as prometheus:
    eventually(lambda: prometheus.value("gpuwarden_idle_ratio") == 0.5)  # Allow it 6 s.
    prometheus.query("gpuwarden_devices")  # [Sample(labels={...}, value=2.0), ...]
    prometheus.alerts()

history = 'busy{gpu="0"} 0.5 1700000000\nbusy{gpu="0"} 1 1700000030\n'  # OpenMetrics
with Prometheus(backfill=history) as prometheus:
    prometheus.value("avg_over_time(busy[15m])", at=1700000030)  # 0.75
    prometheus.query_range("busy", 1700000000, 1700000030, step_seconds=30)  # [Series, ...]

check_metrics(server.get("/metrics").text)  # Fails with promtool's complaints.
promtool("test", "rules", path)
"""

import json
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlencode

from tests.support import loopback
from tests.support.processes import Process, free_port
from tests.support.programs import program


@dataclass(frozen=True)
class Sample:
    labels: dict[str, str]
    value: float


@dataclass(frozen=True)
class Series:
    labels: dict[str, str]
    values: dict[float, float]
    """By Unix time in seconds."""


class Prometheus(Process):
    """`targets` and `alertmanagers` are HOST:PORT. `config` overrides top-level settings."""

    def __init__(
        self,
        targets: Sequence[str] = (),
        *,
        rule_files: Sequence[Path] = (),
        alertmanagers: Sequence[str] = (),
        backfill: str | None = None,
        interval: str = "1s",
        config: Mapping[str, object] | None = None,
        flags: Sequence[str] = (),
    ) -> None:
        executable = program("prometheus")
        self._folder = Path(tempfile.mkdtemp(prefix="gpuwarden-prometheus-"))
        self.address = f"127.0.0.1:{free_port()}"
        self.url = f"http://{self.address}"
        settings = {
            "global": {"scrape_interval": interval, "evaluation_interval": interval},
            "scrape_configs": [{"job_name": "gpuwarden", **_static(targets)}],
            "rule_files": [str(Path(path).resolve()) for path in rule_files],
            "alerting": {"alertmanagers": [_static(alertmanagers)]},
            **(config or {}),
        }
        (self._folder / "prometheus.yml").write_text(json.dumps(settings))
        if backfill is not None:
            self.backfill(backfill)
        flags = [
            *flags,
            f"--config.file={self._folder / 'prometheus.yml'}",
            f"--web.listen-address={self.address}",
            f"--web.external-url={self.url}",
            f"--storage.tsdb.path={self._folder / 'data'}",
            "--storage.tsdb.retention.time=100y",
        ]
        super().__init__([executable, *flags])

    def backfill(self, openmetrics: str) -> None:
        """Store more of the past, before the start. promtool reads it once for every two hours."""
        source = self._folder / "backfill.txt"
        source.write_text(openmetrics.rstrip().removesuffix("# EOF").rstrip() + "\n# EOF\n")
        promtool("tsdb", "create-blocks-from", "openmetrics", source, self._folder / "data")

    def wait_ready(self) -> Self:
        self.wait_until(lambda: loopback.request("GET", f"{self.url}/-/ready").status == 200)
        return self

    def api(self, endpoint: str, **parameters: object) -> Any:
        """Return the whole JSON answer of /api/v1/ENDPOINT, which must be a success."""
        query = urlencode({name: value for name, value in parameters.items() if value is not None})
        response = loopback.request("GET", f"{self.url}/api/v1/{endpoint}?{query}")
        if response.status != 200:
            raise RuntimeError(f"Prometheus refused {endpoint} {parameters}: {response.text}")
        return response.json()

    def query(self, expression: str, at: float | None = None) -> list[Sample]:
        data = self.api("query", query=expression, time=at)["data"]
        if data["resultType"] == "scalar":
            return [Sample({}, float(data["result"][1]))]
        return [Sample(row["metric"], float(row["value"][1])) for row in data["result"]]

    def value(self, expression: str, at: float | None = None) -> float | None:
        """The value of the only series that matches, or None if there is none."""
        samples = self.query(expression, at)
        assert len(samples) <= 1, f"{expression} gave several series: {samples}"
        return samples[0].value if samples else None

    def query_range(
        self, expression: str, start: float, end: float, step_seconds: float
    ) -> list[Series]:
        answer = self.api("query_range", query=expression, start=start, end=end, step=step_seconds)
        return [
            Series(row["metric"], {at: float(value) for at, value in row["values"]})
            for row in answer["data"]["result"]
        ]

    def alerts(self) -> list[dict[str, Any]]:
        """Each has `labels`, `annotations` and a `state` of pending or firing."""
        return self.api("alerts")["data"]["alerts"]

    def __enter__(self) -> Self:
        try:
            return self.start().wait_ready()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        self.kill()
        shutil.rmtree(self._folder, ignore_errors=True)


def promtool(*args: object, stdin: str = "") -> str:
    """Return promtool's output, or fail with it."""
    command = [program("promtool"), *map(str, args)]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}"
    return done.stdout


def check_metrics(text: str) -> None:
    """Fail unless the text parses and follows Prometheus's conventions for names and help."""
    promtool("check", "metrics", stdin=text)


def _static(addresses: Sequence[str]) -> dict[str, object]:
    return {"static_configs": [{"targets": list(addresses)}]}
