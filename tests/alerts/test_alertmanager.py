from gpuwarden_sinks.alerts.receivers.alertmanager import AlertmanagerSettings
from tests.support.alertmanager import Alertmanager
from tests.support.processes import eventually_async as until
from tests.support.sinks import MINUTE, finding


def to(*replicas):
    urls = tuple(replica.url for replica in replicas)
    return {"alertmanager": {"main": AlertmanagerSettings(urls=urls, resend_seconds=0.2)}}


def severities(alertmanager):
    return [alert["labels"]["severity"] for alert in alertmanager.alerts()]


async def test_every_replica_gets_keeps_and_resolves_an_alert(serve, alertmanager):
    idle = finding("idle", job="train", team="vision", cost_usd_per_hour=0.526)
    with Alertmanager() as second:
        second.kill()
        async with serve(idle, **to(alertmanager, second)) as server:
            (alert,) = await until(alertmanager.alerts)
            assert alert["labels"] == {
                "alertname": "GPUWorkloadWasteful",
                "severity": "warning",
                "cluster": "default",
                "namespace": "ml",
                "workload_kind": "Job",
                "workload": "train",
                "team": "vision",
            }
            assert alert["generatorURL"].startswith("https://gpus.example/#/workload?")
            second.start().wait_ready()
            await until(second.alerts)

            server.open(more := finding("memory_held", job="train", node="n2", team="vision"))
            await until(lambda: "2 GPUs" in alertmanager.alerts()[0]["annotations"]["summary"])
            (kept,) = alertmanager.alerts()
            assert (kept["fingerprint"], kept["startsAt"]) == (
                alert["fingerprint"],
                alert["startsAt"],
            )
            assert kept["endsAt"] > alert["endsAt"]

            alertmanager.kill()
            alertmanager.start().wait_ready()
            await until(alertmanager.alerts)
            server.resolve(idle, more)
            await until(lambda: not alertmanager.alerts() and not second.alerts())


async def test_changed_labels_and_restarts_leave_no_alert_behind(serve, alertmanager):
    async with serve(**to(alertmanager)) as server:
        ahead_ms = server.fleet.now_ms() + 60 * MINUTE
        fault = server.open(finding(node='odd "\\\n{{ name }}', at=ahead_ms))
        await until(lambda: severities(alertmanager) == ["warning"])
        server.change(fault, severity="critical")
        await until(lambda: severities(alertmanager) == ["critical"])
        server.change(fault, severity="warning")
        await until(lambda: severities(alertmanager) == ["warning"])
        server.open(*(finding("idle", job=f"j{n}") for n in range(450)))
        await until(lambda: len(alertmanager.alerts()) == 451)
    async with serve():
        await until(lambda: not alertmanager.alerts())
