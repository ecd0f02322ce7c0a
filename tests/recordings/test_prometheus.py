"""`replay --prometheus` against a real Prometheus, and a proxy in front of it that misbehaves."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

from gpuwarden_agent.recordings.context import ReadContext
from gpuwarden_agent.recordings.prometheus import PrometheusReader
from gpuwarden_common.prometheus import PrometheusClient
from gpuwarden_common.prometheus_settings import PrometheusSettings
from tests.support import loopback
from tests.support.processes import free_port
from tests.support.prometheus import Prometheus
from tests.support.replay import START, column, holder_names, refusal, replay, replay_text, series

SPAN = ("--since", "2026-03-14T07:59", "--until", "2026-03-14T11:00")
EXPORTER = {"pod": "nvidia-dcgm-exporter-hblfm", "namespace": "gpu-operator"}
# Node, GPU, pod, from and to which minute, and utilization.
HISTORY = [
    ("n1", 0, "serve/embed-7d9f8c6b5d-x2k4p", 0, 180, 0),
    ("n1", 1, "serve/embed-7d9f8c6b5d-q4jr6", 0, 180, 0),
    ("n1", 2, "ml/first", 0, 60, 90),
    ("n1", 2, "ml/second", 60, 150, 0),
    ("n1", 2, "ml/second", 150, 180, 90),
    ("n2", 3, "ml/brief", 0, 30, 90),
    ("n2", 3, None, 30, 60, 0),
]


def history():
    for name in ("DEV_GPU_UTIL", "DEV_FB_USED"):
        for node, gpu, pod, first, last, util in HISTORY:
            held = dict(
                zip(("exported_namespace", "exported_pod"), (pod or "/").split("/"), strict=True)
            )
            value = util if name == "DEV_GPU_UTIL" else 400 * bool(pod)
            for second in range(first * 60, last * 60, 30):
                yield series(
                    name, value, START + second, gpu=gpu, Hostname=node, **EXPORTER, **held
                )


@pytest.fixture(scope="module")
def prometheus():
    # Low enough that the larger pages are refused.
    with Prometheus(backfill="".join(history()), flags=["--query.max-samples=400"]) as server:
        yield server


@pytest.fixture(scope="module")
def report(prometheus):
    return replay("--prometheus", prometheus.url, *SPAN, "--price", 2)


@contextmanager
def proxy(prometheus, interfere):
    """`interfere(request)` returns a status and a body, or None to let the request through."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            answer = interfere(self)
            status, body = answer or (None, None)
            if answer is None:
                passed = loopback.request("GET", prometheus.url + self.path)
                status, body = passed.status, passed.text
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_every_stored_point_is_read_once_across_pages(report):
    assert column(report, "samples") == [360] * 3


def test_waste_is_summed_by_workload_with_replicas_together(report):
    waste = report["waste"]
    assert waste["owners_guessed"]
    rows = {row["name"]: row for row in waste["by_workload"]}
    assert list(rows)[:2] == ["Pods serve/embed-*", "Pod ml/second"]
    embed = rows["Pods serve/embed-*"]
    assert (embed["holders"], embed["idle_devices_at_end"]) == (2, 2)
    assert embed["idle_gpu_hours"] == pytest.approx(2 * 2.75, abs=0.03)
    assert embed["idle_cost_usd"] == pytest.approx(2 * 2.75 * 2, abs=0.06)
    for group in ("by_workload", "by_namespace", "by_team", "by_model"):
        total = sum(column(waste, "idle_gpu_hours", group))
        assert total == pytest.approx(report["totals"]["idle_gpu_hours"], abs=1e-5)


def test_the_lookback_keeps_no_ended_pod_or_node_alive(report):
    held = {row["name"]: row["held_gpu_hours"] for row in report["waste"]["by_workload"]}
    assert held["Pod ml/first"] == pytest.approx(1, abs=0.01)
    assert held["Pod ml/brief"] == pytest.approx(0.5, abs=0.01)
    assert report["totals"]["gpu_hours_by_verdict"]["free"] == pytest.approx(0.5, abs=0.01)
    assert (report["totals"]["gpus_seen"], holder_names(report)[2:]) == (4, [["second"]])


def test_the_backtest_regrets_the_pod_that_went_on_to_work(report):
    (regret,) = report["backtest"]["regrets"]
    assert (regret["workload"]["name"], regret["worked_at"][:16]) == ("second", "2026-03-14T10:30")


def test_the_report_for_people_leads_with_the_answer(prometheus):
    text = replay_text("--prometheus", f"{prometheus.url}/graph", *SPAN, "--price", 2)
    assert text.splitlines()[2].startswith("Waste: 6.8 GPU-hours, costing $13.")
    for words in ("Pods serve/embed-*", "Waste by namespace", "are grouped", "1 regret"):
        assert words in text


def test_an_interval_reads_fewer_points_for_nearly_the_same_answer(prometheus, report):
    thinned = replay("--prometheus", prometheus.url, *SPAN, "--interval", 120)
    assert column(thinned, "samples") == [91] * 3
    idle_hours = report["totals"]["idle_gpu_hours"]
    assert thinned["totals"]["idle_gpu_hours"] == pytest.approx(idle_hours, rel=0.03)


@pytest.mark.parametrize("name", ["dcgm_fi_dev_gpu_util", "dcgm_gpu_utilization"])
def test_lower_cased_and_old_names_are_found(name):
    lines = "".join(series("X", 0, START + 60 * n, pod="a", namespace="ml") for n in range(30))
    with Prometheus(backfill=lines.replace("DCGM_FI_X", name)) as server:
        report = replay("--prometheus", server.url, *SPAN)
    assert (column(report, "samples"), column(report, "verdict")) == ([30], ["idle"])


def test_a_span_with_no_metrics_says_so(prometheus):
    span = ("--since", "2026-01-01", "--until", "2026-01-02")
    assert "has no dcgm-exporter metrics" in refusal("--prometheus", prometheus.url, *span)


def test_a_passing_failure_loses_nothing(prometheus, report):
    failures = iter([None, (503, "busy"), None, None, (200, '{"data":')])
    with proxy(prometheus, lambda _: next(failures, None)) as address:
        assert replay("--prometheus", address, *SPAN, "--price", 2) == report


def test_the_token_comes_from_the_environment(prometheus, report, monkeypatch):
    def guard(request):
        return None if request.headers["Authorization"] == "Bearer s3cret" else (401, "")

    with proxy(prometheus, guard) as address:
        assert "GPUWARDEN_PROMETHEUS_TOKEN" in refusal("--prometheus", address, *SPAN)
        assert "hunter2" not in refusal("--prometheus", f"http://me:hunter2@{address}", *SPAN)
        monkeypatch.setenv("GPUWARDEN_PROMETHEUS_TOKEN", "s3cret\n")
        assert replay("--prometheus", address, *SPAN, "--price", 2) == report


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((404, "not found"), "before /api/v1/query"),
        ((422, '{"error":"too many samples"}'), "refuses even 1 s"),
    ],
)
def test_a_server_that_will_not_serve_gets_one_line(prometheus, answer, cause):
    with proxy(prometheus, lambda request: answer if "/query" in request.path else None) as address:
        assert cause in refusal("--prometheus", address, *SPAN)


def test_a_login_page_gets_one_line(prometheus):
    with proxy(prometheus, lambda _: (200, "<html>Sign in</html>")) as address:
        assert "login page" in refusal("--prometheus", address, *SPAN)


def test_mimir_gets_its_tenant_and_google_no_pattern_of_names(prometheus, report, tmp_path):
    def guard(request):
        if "__name__=~" in unquote(request.path):
            return 400, '{"error":"=~ is an unsupported matchop for the __name__ label"}'
        return None if request.headers["X-Scope-OrgID"] == "ml" else (401, "no org id\n")

    (tmp_path / "tenant").write_text("ml\n")
    with proxy(prometheus, guard) as address:
        assert "prometheus.headers = { X-Scope-OrgID" in refusal("--prometheus", address, *SPAN)
        for value in ('"ml"', f'{{ file = "{tmp_path}/tenant" }}'):
            (config := tmp_path / "gpuwarden.toml").write_text(
                f"[prometheus.headers]\nX-Scope-OrgID = {value}"
            )
            arguments = ("--prometheus", address, *SPAN, "--price", 2, "--config", config)
            assert replay(*arguments) == report


def test_a_follower_gets_the_same_samples_a_little_at_a_time(prometheus):
    def samples(step_ms):
        client = PrometheusClient.from_settings(PrometheusSettings(url=prometheus.url))
        reader, start_ms = PrometheusReader(client, ReadContext()), (START + 1500) * 1000
        return [
            sample
            for after_ms in range(start_ms, start_ms + 620_000, step_ms)
            for page in reader.pages(after_ms, after_ms + step_ms)
            for sample in page
        ]

    whole, followed = samples(620_000), samples(15_500)
    # A node's first sample cannot know the interval yet.
    assert len(whole) == 40 and followed[2:] == whole[2:]


def test_nothing_listening_gets_one_line():
    assert "Connection refused" in refusal("--prometheus", f"http://127.0.0.1:{free_port()}")
