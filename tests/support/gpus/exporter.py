"""A dcgm-exporter on loopback."""

import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.gpus.readings import MILLIWATTS, PER_INSTANCE, READINGS

_DEFAULT_IDS = {1001, 1004, 1005, 1009, 1010, 150, 155, 156, 202, 203, 206, 207, 230, 252}
_DEFAULT_IDS |= {393, 394, 395}


class Exporter:
    """Serves the default list of fields, or all with `all_fields`. Its attributes may be changed.

    `page` replaces the whole page and `status` its status. With `only_allocated`, devices without
    a pod are left out. `overrides` are readings that it alone gives, for every GPU.
    """

    def __init__(self, state: dict) -> None:
        self.all_fields = False
        self.only_allocated = False
        self.overrides: dict[str, float | None] = {}
        self.page: str | None = None
        self.status = 200
        self.delay_seconds = 0.0
        self.answering = threading.Event()
        self.answering.set()
        self._state = state
        exporter = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                exporter.answering.wait()
                time.sleep(exporter.delay_seconds)
                body = (exporter.render() if exporter.page is None else exporter.page).encode()
                self.send_response(exporter.status)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_: object) -> None:
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.handle_error = lambda *_: None
        self.url = f"http://127.0.0.1:{self._server.server_port}/metrics"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def freeze(self) -> None:
        """Serve the present values from now on, as it does after its host engine has died."""
        self.page = self.render()

    def close(self) -> None:
        self.answering.set()
        self._server.shutdown()
        self._server.server_close()

    def render(self) -> str:
        series: dict[str, list[str]] = {}
        for index, gpu in enumerate(self._state["gpus"]):
            for device in gpu["instances"] or [gpu]:
                if device["pods"] or not self.only_allocated:
                    for name, value in self._values(gpu, device).items():
                        lines = [f"{name}{{{one}}} {value}" for one in _labels(index, gpu, device)]
                        series.setdefault(name, []).extend(lines)
        return "".join(
            f"# HELP {name} A reading.\n# TYPE {name} gauge\n" + "\n".join(lines) + "\n"
            for name, lines in series.items()
        )

    def _values(self, gpu: dict, device: dict) -> dict[str, float]:
        readings = gpu["readings"] | {key: device["readings"][key] for key in PER_INSTANCE}
        if readings["energy_millijoules"] is not None:
            readings["energy_millijoules"] += int(
                (time.time() - self._state["started"]) * MILLIWATTS
            )
        readings |= self.overrides
        values = {
            f"DCGM_FI_{name}": readings[key]
            for key, (_, id, name) in READINGS.items()
            if readings[key] is not None and (self.all_fields or id in _DEFAULT_IDS)
        }
        if None not in (used := readings["memory_used_mib"], readings["memory_total_mib"]):
            values["DCGM_FI_DEV_FB_FREE"] = max(0, readings["memory_total_mib"] - used)
        return values


def _labels(index: int, gpu: dict, device: dict) -> list[str]:
    labels = (
        f'gpu="{index}",UUID="{gpu["uuid"]}",pci_bus_id="{gpu["bus"]}",'
        f'device="nvidia{gpu["minor"]}",modelName="{gpu["name"]}",Hostname="stand-in"'
    )
    if device is not gpu:
        labels += f',GPU_I_PROFILE="{device["profile"]}",GPU_I_ID="{device["instance"]}"'
    pods = [pod.split("/") for pod in device["pods"]]
    held = [f'{labels},container="main",namespace="{space}",pod="{name}"' for space, name in pods]
    return held or [labels]
