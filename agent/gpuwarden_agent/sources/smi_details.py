"""What nvidia-smi's CSV does not tell: device minors, NVLinks, and MIG instances."""

import re
from dataclasses import dataclass, field
from xml.etree import ElementTree

from gpuwarden_agent.formats.fields import BY_KEY, Dropped, Readings
from gpuwarden_agent.formats.samples import mig_sample, whole_number
from gpuwarden_agent.sources.base import GpuProcess
from gpuwarden_common.limits import INSTANCES_PER_GPU_MAX
from gpuwarden_common.text import bounded
from gpuwarden_schemas import MigSample

MigNames = dict[tuple[str, int], tuple[str, str]]
"""The profile and UUID of each MIG device, by its GPU's UUID and its own index."""

_GPU_LINE = re.compile(r"GPU \d+: .*\(UUID: (\S+)\)")
_LINK_UP = re.compile(r"Link \d+: *(?:[1-9]|\W?sleep)", re.IGNORECASE)
_MIG_LINE = re.compile(r"\s+MIG (?:\d+c\.)?(\S+)\s+Device\s+(\d{1,9}): \(UUID: (\S+)\)")


@dataclass
class Details:
    minor: int | None
    instances: tuple[MigSample, ...] = ()
    processes: list[GpuProcess] = field(default_factory=list)


def parse_listing(text: str) -> MigNames:
    """Read the output of `nvidia-smi -L`."""
    names: MigNames = {}
    parent = ""
    for line in text.splitlines():
        if match := _GPU_LINE.match(line):
            parent = match[1]
        elif match := _MIG_LINE.match(line):
            names[parent, int(match[2])] = (bounded(match[1]), bounded(match[3]))
    return names


def parse_nvlinks(text: str) -> dict[str, int]:
    """Return how many links each UUID has up, from the output of `nvidia-smi nvlink -s`."""
    _, *parts = _GPU_LINE.split(text)
    return {
        uuid: len(_LINK_UP.findall(links))
        for uuid, links in zip(parts[::2], parts[1::2], strict=True)
    }


def parse_report(text: str, names: MigNames, dropped: Dropped) -> dict[str, Details]:
    """Read the output of `nvidia-smi -q -x`, by UUID. Output that is not XML gives nothing."""
    try:
        root = ElementTree.fromstring(text.strip())
    except ElementTree.ParseError:
        return {}
    gpus = {gpu.findtext("uuid", "").strip(): gpu for gpu in root.iterfind("gpu")}
    return {uuid: _details(uuid, gpu, names, dropped) for uuid, gpu in gpus.items()}


def _details(uuid: str, gpu: ElementTree.Element, names: MigNames, dropped: Dropped) -> Details:
    processes = [
        GpuProcess(pid, uuid, _number(process, "gpu_instance_id"))
        for process in gpu.iterfind("processes/process_info")
        if (pid := _number(process, "pid")) is not None and process.findtext("type") != "G"
    ]
    instances: dict[int, MigSample] = {}
    for device in gpu.iterfind("mig_devices/mig_device"):
        id = _number(device, "gpu_instance_id")
        if id is None or id in instances:  # Compute instances share their GPU instance's memory.
            continue
        profile, own_uuid = names.get((uuid, _number(device, "index") or 0), ("", ""))
        instance = instances[id] = mig_sample(id, _memory(device, dropped), profile=profile)
        instance.uuid = own_uuid
        instance.process_count = sum(process.instance == id for process in processes)
    in_order = tuple(instances[id] for id in sorted(instances))[:INSTANCES_PER_GPU_MAX]
    return Details(_number(gpu, "minor_number"), in_order, processes)


def _memory(device: ElementTree.Element, dropped: Dropped) -> Readings:
    readings: Readings = {}
    for part in ("used", "total"):
        if (mib := _number(device, f"fb_memory_usage/{part}")) is not None:
            BY_KEY[f"memory_{part}_mib"].store(mib, readings, dropped)
    return readings


def _number(element: ElementTree.Element, path: str) -> int | None:
    return whole_number(element.findtext(path, "").strip().removesuffix(" MiB"))
