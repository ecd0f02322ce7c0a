"""Builds the stand-in NVML, and writes the memory that it reads."""

import ctypes
import hashlib
import math
import mmap
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from tests.support.gpus.readings import MILLIWATTS, NVLINKS, READINGS
from tests.support.programs import CACHE, program

GPUS, SLOTS, LIST = 16, 8, 64
_SOURCE = Path(__file__).with_name("nvml.c")
_LIBC = ctypes.CDLL(None)
_DEVICE_INTS = (
    "slot",
    "minor",
    "instance",
    "mig",
    "island",
    "error",
    "hangs",
    "nvlinks_up",
    "sensors_fail",
)
_NODE_INTS = ("count", "error", "gpm", "calls", "clients", "buffers", "waits", "misuses")


class Device(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_double) for name in READINGS),
        *((name, ctypes.c_int) for name in (*_DEVICE_INTS, "pid_count", "xid_count")),
        *((name, ctypes.c_int * LIST) for name in ("pids", "xids")),
        *((name, ctypes.c_char * 96) for name in ("uuid", "name", "serial")),
    ]


class Node(ctypes.Structure):
    """`calls` counts calls about a device, `clients` open libraries, and `buffers` GPM samples.

    `waits` counts waits for an event, and `misuses` the frees and shutdowns during one.
    `xid_raised` is a POSIX semaphore, which ends a wait.
    """

    _fields_ = [
        ("started", ctypes.c_double),
        ("xid_raised", ctypes.c_double * 4),
        *((name, ctypes.c_int) for name in _NODE_INTS),
        ("devices", Device * (GPUS * SLOTS)),
    ]


@cache
def build() -> Path:
    """Return the path of libnvidia-ml.so.1, compiled once for each version of its source."""
    limits = f"enum {{ GPUS = {GPUS}, SLOTS = {SLOTS}, LIST = {LIST}, MILLIWATTS = {MILLIWATTS} }};"
    header = "\n".join([limits, f"#define NVLINKS {NVLINKS}", _declare(Device), _declare(Node)])
    digest = hashlib.sha256(header.encode() + _SOURCE.read_bytes()).hexdigest()[:8]
    library = CACHE / f"nvml-{digest}" / "libnvidia-ml.so.1"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            (Path(folder) / "state.h").write_text(header)
            built = Path(folder) / library.name
            flags = ["-shared", "-fPIC", "-O1", f"-Wl,-soname,{library.name}", f"-I{folder}"]
            subprocess.run([program("cc"), *flags, "-o", built, _SOURCE], check=True)
            built.replace(library)
    return library


def map_node(path: Path) -> Node:
    path.write_bytes(bytes(ctypes.sizeof(Node)))
    with path.open("r+b") as file:
        node = Node.from_buffer(mmap.mmap(file.fileno(), 0))
    assert _LIBC.sem_init(node.xid_raised, 1, 0) == 0
    return node


def end_wait(node: Node) -> None:
    assert _LIBC.sem_post(node.xid_raised) == 0


def write(node: Node, state: dict) -> None:
    node.started, node.gpm, node.error = state["started"], state["gpm"], state["nvml_error"]
    for index, gpu in enumerate(state["gpus"]):
        devices = [gpu, *gpu["instances"]]
        for slot in range(SLOTS):
            device = node.devices[index * SLOTS + slot]
            device.slot = slot
            if slot < len(devices):
                _write_device(device, devices[slot])
            else:
                device.uuid = b""
    node.count = len(state["gpus"])


def _write_device(device: Device, values: dict) -> None:
    for key in READINGS:
        value = values["readings"].get(key)
        setattr(device, key, math.nan if value is None else value)
    for key in _DEVICE_INTS[1:]:
        setattr(device, key, values.get(key, 0))
    for key in ("pids", "xids"):
        for place, number in list(enumerate(values.get(key, ())))[-LIST:]:
            getattr(device, key)[place % LIST] = number
    device.pid_count, device.xid_count = len(values["pids"]), len(values.get("xids", ()))
    device.serial = values.get("serial", "").encode()
    device.name, device.uuid = values["name"].encode(), values["uuid"].encode()


def _declare(structure: type[ctypes.Structure]) -> str:
    names = {ctypes.c_double: "double", ctypes.c_int: "int", ctypes.c_char: "char"}
    members = [
        f"{names[kind]} {name};"
        if kind in names
        else f"{names.get(kind._type_, 'struct Device')} {name}[{kind._length_}];"
        for name, kind in structure._fields_
    ]
    return f"struct {structure.__name__} {{ {' '.join(members)} }};"
