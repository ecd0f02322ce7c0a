"""Stand-ins for the programs dcgmi and nvidia-smi: `python tools.py FOLDER PROGRAM ARGUMENT...`."""

import marshal
import os
import sys
import time

SMI_FIELDS = {
    "utilization.gpu": "gpu_util_percent",
    "utilization.encoder": "encoder_percent",
    "utilization.decoder": "decoder_percent",
    "memory.total": "memory_total_mib",
    "memory.used": "memory_used_mib",
    "temperature.gpu": "temperature_celsius",
    "power.draw": "power_watts",
    "enforced.power.limit": "power_limit_watts",
    "ecc.errors.corrected.volatile.total": "ecc_corrected_volatile",
    "ecc.errors.uncorrected.volatile.total": "ecc_uncorrected_volatile",
    "ecc.errors.corrected.aggregate.total": "ecc_corrected_lifetime",
    "ecc.errors.uncorrected.aggregate.total": "ecc_uncorrected_lifetime",
    "remapped_rows.correctable": "rows_remapped_corrected",
    "remapped_rows.uncorrectable": "rows_remapped_uncorrected",
    "remapped_rows.pending": "row_remap_pending",
    "remapped_rows.failure": "row_remap_failed",
    "clocks_event_reasons.active": "throttle_reasons",
    "clocks_throttle_reasons.active": "throttle_reasons",
    "memory.reserved": "memory_reserved_mib",
    "temperature.gpu.tlimit": "margin_celsius",
    "clocks.current.sm": "sm_clock_mhz",
    "clocks.max.sm": "sm_clock_max_mhz",
    "pcie.link.width.current": "pcie_link_width",
    "pcie.link.width.max": "pcie_link_width_max",
    "retired_pages.single_bit_ecc.count": "pages_retired_corrected",
    "retired_pages.double_bit.count": "pages_retired_uncorrected",
    "retired_pages.pending": "page_retirement_pending",
    "gpu_recovery_action": "recovery_action",
}
SENSORS = ("gpu_util_percent", "power_watts", "temperature_celsius")
SMI_NEWER = (
    "gpu_recovery_action",
    "remapped_rows.",
    "clocks_event_reasons.",
    "utilization.encoder",
    "utilization.decoder",
)
LOST, NEEDS_RESET = 15, 16


def load():
    with open(f"{sys.argv[1]}/state", "rb") as file:  # noqa: PTH123
        return marshal.load(file)


def option(arguments, flag, default=""):
    return arguments[arguments.index(flag) + 1] if flag in arguments else default


def fail(status, text, stream=sys.stdout):
    print(text, file=stream)
    sys.exit(status)


def smi(arguments):
    state = load()
    identity = ["index", "uuid", "name", "pci.bus_id", "mig.mode.current", "serial"]
    fields = [f for f in (*identity, *SMI_FIELDS) if not (state["old"] and f.startswith(SMI_NEWER))]
    if state["smi_fails"] or state["smi_refuses"] in arguments:
        fail(9, "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.")
    query, _, names = arguments[0].partition("=")
    if query == "--help-query-gpu":
        return print("\n\n".join(f'"{field}"\nA field.' for field in fields))
    if query == "--query-gpu" and (unknown := set(names.split(",")) - set(fields)):
        fail(2, f'Field "{unknown.pop()}" is not a valid field to query.')
    chosen = option(arguments, "-i")
    gpus = [gpu for gpu in state["gpus"] if not chosen or gpu["uuid"] in chosen.split(",")]
    if not gpus:
        fail(6, "No devices were found")
    while any(gpu["hangs"] for gpu in gpus) and any(gpu["hangs"] for gpu in load()["gpus"]):
        time.sleep(0.1)
    lost = [gpu for gpu in gpus if gpu["error"] == LOST]
    for gpu in lost:
        index = "" if state["old"] else f"{state['gpus'].index(gpu)}:"
        print(
            f"Unable to determine the device handle for GPU{index} {gpu['bus'][4:]}: GPU is lost."
        )
        if state["old"]:
            sys.exit(LOST)
    gpus = [gpu for gpu in gpus if gpu not in lost]
    if query == "-q":
        print(f'<?xml version="1.0" ?>\n<nvidia_smi_log>{"".join(map(xml, gpus))}</nvidia_smi_log>')
    for gpu in gpus if query != "-q" else ():
        smi_rows(query, names.split(","), state["gpus"].index(gpu), gpu)
    return sys.exit(255 if lost else 0)


def smi_rows(query, names, index, gpu):
    if query == "-L":
        print(f"GPU {index}: {gpu['name']} (UUID: {gpu['uuid']})")
        for slot, one in enumerate(gpu["instances"]):
            print(f"  MIG {one['profile']:<11} Device {slot:>2}: (UUID: {one['uuid']})")
    elif query == "nvlink":
        print(f"GPU {index}: {gpu['name']} (UUID: {gpu['uuid']})")
        for link in range(load()["nvlinks"]):
            print(f"\t Link {link}: {'26.562 GB/s' if link < gpu['nvlinks_up'] else '<inactive>'}")
    elif query == "--query-compute-apps":
        for device in (gpu, *gpu["instances"]):
            print("".join(f"{gpu['uuid']}, {pid}\n" for pid in device["pids"]), end="")
    else:
        print(", ".join(smi_cell(name, index, gpu) for name in names))


def smi_cell(name, index, gpu):
    identity = {
        "index": index,
        "uuid": gpu["uuid"],
        "gpu_uuid": gpu["uuid"],
        "name": gpu["name"],
        "pci.bus_id": gpu["bus"],
        "serial": gpu["serial"],
        "mig.mode.current": "Enabled" if gpu["mig"] else "Disabled",
    }
    if name in identity:
        return str(identity[name])
    key = SMI_FIELDS[name]
    value = gpu["readings"][key]
    if gpu["error"] or (gpu["sensors_fail"] and key in SENSORS):
        return "[GPU requires reset]" if gpu["error"] == NEEDS_RESET else "[Unknown Error]"
    if value is None:
        return "[N/A]"
    if key == "recovery_action":
        return ("None", "Reset", "Reboot", "Drain P2P", "Drain and Reset")[value]
    if key.endswith(("_pending", "_failed")):
        return "Yes" if value else "No"
    return f"0x{value:016X}" if key == "throttle_reasons" else str(value)


def xml(gpu):
    def tag(name, *content):
        return f"<{name}>{''.join(map(str, content))}</{name}>\n"

    def memory(device):
        sizes = ((part, device["readings"][f"memory_{part}_mib"]) for part in ("total", "used"))
        return tag("fb_memory_usage", *(tag(part, size, " MiB") for part, size in sizes))

    devices = [
        tag("mig_device", tag("index", slot), tag("gpu_instance_id", one["instance"]), memory(one))
        for slot, one in enumerate(gpu["instances"])
    ]
    processes = [
        tag("process_info", tag("gpu_instance_id", one.get("instance", "N/A")), tag("pid", pid))
        for one in (gpu, *gpu["instances"])
        for pid in one["pids"]
    ]
    identity = (tag("uuid", gpu["uuid"]), tag("minor_number", gpu["minor"]))
    return tag("gpu", *identity, tag("mig_devices", *devices), tag("processes", *processes))


def entities(state):
    """DCGM numbers instances by itself, and not as NVML does."""
    for index, gpu in enumerate(state["gpus"]):
        yield f"GPU {index}", str(index), gpu
        for slot, instance in enumerate(gpu["instances"]):
            yield f"GPU-I {index * 7 + slot}", f"i:{index * 7 + slot}", instance


def dcgmi(arguments):
    state = load()
    if state["dcgm_fails"]:
        fail(235, "Error: unable to establish a connection to the specified host: localhost")
    if arguments[0] == "dmon":
        return dmon(arguments, state)
    if arguments[0] == "nvlink":
        print("GPUs:")
        for index, gpu in enumerate(state["gpus"]):
            links = ("U" * gpu["nvlinks_up"]).ljust(state["nvlinks"], "D")
            print(f"    gpuId {index}:\n        {' '.join(links)} _ _")
        return print("NvSwitches:\n    physicalId 8:\n        U U\n\nKey: Up=U, Down=D")
    rule = f"+{'-' * 8}+{'-' * 70}+"
    if "-l" in arguments:
        print(f"{len(state['gpus'])} GPUs found.\n{rule}\n| GPU ID | {'Device Information':<69}|")
        for index, gpu in enumerate(state["gpus"]):
            print(f"{rule}\n| {index:<7}| Name: {gpu['name']:<63}|")
            print(f"|        | PCI Bus ID: {gpu['bus']:<57}|")
            print(f"|        | Device UUID: {gpu['uuid']:<56}|")
        return print(f"{rule}\n0 NvSwitches found.")
    print(f"{rule}\n| {'Instance Hierarchy':<78}|")
    for index, gpu in enumerate(state["gpus"]):
        if gpu["instances"]:
            print(f"| GPU {index:<14}| GPU {gpu['uuid']} (EntityID: {index})   |")
        for slot, one in enumerate(gpu["instances"]):
            place, entity = f"{index}/{one['instance']}", index * 7 + slot
            print(f"| -> I {place:<13}| GPU Instance (EntityID: {entity})   |")
            print(f"|    -> CI {place}/0    | Compute Instance (EntityID: {entity + 50})   |")
    return print(rule)


def dmon(arguments, state):
    ids = [int(id) for id in option(arguments, "-e").split(",")]
    print("#Entity   " + "".join(f"F{id:<12}" for id in ids) + "\nID", flush=True)
    for id in ids:
        if code := state["dcgm_refuses"].get(id):
            fail(code % 256, f"Error setting watches. Result: {code}: Refused", sys.stderr)
    chosen = option(arguments, "-i").split(",")
    tick = 0
    while not (state := load())["dcgm_fails"]:
        for name, spelling, device in entities(state) if not state["dcgm_silent"] else ():
            if spelling in chosen or (chosen == [""] and name.startswith("GPU ")):
                cells = [dmon_cell(state, device, id, tick) for id in ids]
                if name in state["dcgm_garbles"]:
                    cells[1] = ""
                print(f"{name:<10}" + "".join(f"{cell:<12} " for cell in cells))
        sys.stdout.flush()
        tick += 1
        time.sleep(int(option(arguments, "-d", "1000")) / 1000)
    return fail(235, "Error getting values information. Return -21: Connection lost", sys.stderr)


def dmon_cell(state, device, id, tick):
    value = device["readings"].get(state["dcgm_keys"].get(id))
    if value is None or device.get("error") or (1000 < id < 1100 and tick == 0):
        return "N/A"
    if id == 156:
        value += int((time.time() - state["started"]) * state["milliwatts"])
    return f"{value:.3f}" if isinstance(value, float) else str(value)


if __name__ == "__main__":
    with open(f"{sys.argv[1]}/runs", "a") as runs:  # noqa: PTH123
        runs.write(f"{os.getpid()} {' '.join(sys.argv[2:])}\n")
    {"nvidia-smi": smi, "dcgmi": dcgmi}[sys.argv[2]](sys.argv[3:])
