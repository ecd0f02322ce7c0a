"""The state that all four stand-ins show. The package's docstring has an example."""

import ctypes
import json
import marshal
import os
import select
import shlex
import shutil
import sys
import tempfile
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from gpuwarden_agent.sources.settings import SOURCE_NAMES, SourceSettings
from tests.support.gpus import library
from tests.support.gpus.exporter import Exporter
from tests.support.gpus.readings import MILLIWATTS, NOT_UNDER_MIG, NVLINKS, PER_INSTANCE, READINGS

_FREE = {key: value for key, (value, _, _) in READINGS.items()}
_LOST = 15


class Gpus:
    """Up to 16 GPUs. Minor numbers are the indexes, unless `set` changes them."""

    def __init__(self, count: int = 2, model: str = "NVIDIA H100 80GB HBM3", gpm: bool = True):
        self._folder = Path(tempfile.mkdtemp(prefix="gpuwarden-test-gpus-"))
        self._model = model
        self._state = {
            "gpus": [],
            "started": time.time(),
            "nvlinks": NVLINKS,
            "milliwatts": MILLIWATTS,
            "dcgm_keys": {id: key for key, (_, id, _) in READINGS.items()},
            "gpm": gpm,
            "old": False,
            "nvml_error": 0,
            "smi_fails": False,
            "smi_refuses": None,
            "dcgm_fails": False,
            "dcgm_silent": False,
            "dcgm_refuses": {},
            "dcgm_garbles": [],
        }
        self.nvml = library.map_node(self._folder / "nvml")
        self.exporter = Exporter(self._state)
        self.bin = self._folder / "bin"
        self.bin.mkdir()
        (self._folder / "runs").touch()
        self.kernel_log = self._folder / "kmsg"
        # Like /dev/kmsg, a pipe that is held open has no end, and can be waited for.
        os.mkfifo(self.kernel_log)
        self._log_pipe = os.open(self.kernel_log, os.O_RDWR)
        tools = Path(__file__).with_name("tools.py")
        for name in ("dcgmi", "nvidia-smi"):
            words = shlex.join([sys.executable, "-IS", str(tools), str(self._folder), name])
            (self.bin / name).write_text(f'#!/bin/sh\nexec {words} "$@"\n')
            (self.bin / name).chmod(0o755)
        self.resize(count)

    @property
    def uuids(self) -> list[str]:
        return [gpu["uuid"] for gpu in self._state["gpus"]]

    def mig_uuid(self, index: int, instance: int) -> str:
        return self._device(index, instance)["uuid"]

    def env(self, *sources: str) -> dict[str, str]:
        """The environment in which gpuwarden reads these GPUs, through `sources` or all four."""
        return {
            "LD_LIBRARY_PATH": str(library.build().parent),
            "STAND_IN_NVML": str(self._folder / "nvml"),
            "PATH": f"{self.bin}{os.pathsep}{os.environ['PATH']}",
            "GPUWARDEN_SOURCES__USE": json.dumps(sources or SOURCE_NAMES),
            "GPUWARDEN_SOURCES__EXPORTER_URL": self.exporter.url,
            "GPUWARDEN_SOURCES__KERNEL_LOG": str(self.kernel_log),
        }

    def settings(self, *sources: str) -> SourceSettings:
        return SourceSettings(
            use=sources or SOURCE_NAMES,
            exporter_url=self.exporter.url,
            kernel_log=str(self.kernel_log),
        )

    def install(self, monkeypatch) -> Self:
        """Show these GPUs to this process. The loader finds a loaded library by its soname."""
        ctypes.CDLL(str(library.build()))
        for name in ("STAND_IN_NVML", "PATH"):
            monkeypatch.setenv(name, self.env()[name])
        return self

    def set(self, index: int, instance: int | None = None, **values) -> None:
        """Change readings, or `pids`, `pods` ("namespace/name"), `minor`, the NVLink `island`,
        `nvlinks_up`, NVML's `error`, or `sensors_fail` (util, power and heat give errors)."""
        device = self._device(index, instance)
        for key, value in values.items():
            assert key in READINGS or key in device, f"No such reading: {key}"
            (device["readings"] if key in READINGS else device)[key] = value
        self._publish()

    def mig(self, index: int, profiles: dict[int, str] | None) -> None:
        """Divide a GPU into instances, by id. None turns MIG off."""
        gpu = self._device(index)
        gpu["mig"] = profiles is not None
        gpu["readings"] |= {key: None if gpu["mig"] else _FREE[key] for key in NOT_UNDER_MIG}
        gpu["instances"] = [self._instance(id, name) for id, name in (profiles or {}).items()]
        self._publish()

    def xid(self, index: int, *codes: int) -> None:
        self.set(index, xids=[*self._device(index)["xids"], *codes], xid_gauge=codes[-1])
        library.end_wait(self.nvml)

    def log_xid(self, index: int, code: int, text: str = "pid=1, name=python") -> None:
        """Write a record to the stand-in for /dev/kmsg. `xid` tells the other sources."""
        slot = self._device(index)["bus"][4:-2].lower()
        self.log(f"NVRM: Xid (PCI:{slot}): {code}, {text}")

    def log(self, text: str) -> None:
        os.write(self._log_pipe, f"4,1,5000000,-;{text}\n".encode())

    def log_is_unread(self) -> bool:
        watch = select.poll()
        watch.register(self._log_pipe, select.POLLIN)
        return bool(watch.poll(0))

    def lose(self, index: int) -> None:
        self.set(index, error=_LOST)

    def hang(self, index: int) -> None:
        self.set(index, hangs=True)

    def heal(self, index: int) -> None:
        self.set(index, hangs=False, error=0)

    def resize(self, count: int) -> None:
        """Add GPUs at the end, or take them away without a word."""
        gpus = self._state["gpus"]
        gpus[:] = [*gpus[:count], *map(self._gpu, range(len(gpus), count))]
        self._publish()

    def switch(self, source: str, works: bool) -> None:
        """Make one source fail as it does without its driver or host engine, or mend it."""
        if source == "dcgm-exporter":
            self.exporter.status = 200 if works else 503
        elif source == "nvml":
            self.configure(nvml_error=0 if works else 9)
        else:
            self.configure(**{"dcgm_fails" if source == "dcgmi" else "smi_fails": not works})

    def configure(self, **faults) -> None:
        """Set `nvml_error` (NVML's code), `old` (an older nvidia-smi), `dcgm_refuses` (a result
        by field id), `dcgm_silent` or `dcgm_garbles` (entities such as "GPU 0")."""
        assert faults.keys() <= self._state.keys()
        self._state.update(faults)
        self._publish()

    def runs(self, *words: str) -> list[int]:
        """The process ids of the dcgmi and nvidia-smi runs that had all these words."""
        lines = (self._folder / "runs").read_text().splitlines()
        return [int(line.split()[0]) for line in lines if all(word in line for word in words)]

    def close(self) -> None:
        for index in range(len(self.uuids)):
            self.heal(index)
        self.exporter.close()
        os.close(self._log_pipe)
        shutil.rmtree(self._folder)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _device(self, index: int, instance: int | None = None) -> dict:
        gpu = self._state["gpus"][index]
        devices: Sequence[dict] = [gpu, *gpu["instances"]]
        return next(device for device in devices if device.get("instance") == instance)

    def _gpu(self, index: int) -> dict:
        return {
            "uuid": f"GPU-{uuid.uuid5(uuid.NAMESPACE_URL, f'{self._folder}/{index}')}",
            "name": self._model,
            "bus": f"00000000:{0x1A + index:02X}:00.0",
            "minor": index,
            "serial": f"0165242300{index:03}",
            "nvlinks_up": NVLINKS,
            "readings": dict(_FREE),
            **{key: [] for key in ("pids", "pods", "xids", "instances")},
            **dict.fromkeys(("mig", "island", "error", "hangs", "sensors_fail"), 0),
        }

    def _instance(self, id: int, profile: str) -> dict:
        readings = {key: _FREE[key] for key in PER_INSTANCE}
        readings["memory_total_mib"] = int(profile.split(".")[1].removesuffix("gb")) * 1000
        return {
            "instance": id,
            "profile": profile,
            "uuid": f"MIG-{uuid.uuid4()}",
            "name": f"{self._model} MIG {profile}",
            "readings": readings,
            "pids": [],
            "pods": [],
        }

    def _publish(self) -> None:
        library.write(self.nvml, self._state)
        (self._folder / "state.new").write_bytes(marshal.dumps(self._state))
        (self._folder / "state.new").replace(self._folder / "state")
