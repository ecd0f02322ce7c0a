"""`gpuwarden diag`."""

from typing import Annotated

from typer import Option

from gpuwarden_cli.client.history import HistoryClient, hours_of
from gpuwarden_cli.config.loader import load_settings
from gpuwarden_cli.config.options import Config, Json, Server
from gpuwarden_cli.output.fleet import health_cell
from gpuwarden_cli.output.history import JSON_ROWS, Hours, Node, heading, say_empty
from gpuwarden_cli.output.terminal import Cell, percent_cell, print_json, print_table, say
from gpuwarden_sinks.history.models import DeviceDiag, Diag, GpuDiag, Utilization
from gpuwarden_sinks.history.requests import DiagRequest

_ROWS = 16


def command(
    node: Node = None,
    hours: Hours = 24,
    health: Annotated[
        bool, Option("--health", help="Show hardware counters in place of utilization.")
    ] = False,
    as_json: Json = False,
    server: Server = None,
    config: Config = None,
) -> None:
    """Show how well GPUs were used, how hot they ran, and their hardware counters."""
    limit = JSON_ROWS if as_json or node else _ROWS
    request = DiagRequest(node=node, hours=hours_of(hours, "--hours"), limit=limit)
    history = HistoryClient(load_settings(config), server)
    diag = history.query(request, Diag)
    if as_json:
        return print_json(diag)
    history.print_caveats()
    if not (diag.devices or diag.gpus):
        return say_empty(diag.period, "--hours", node)
    heading("Hardware" if health else "Diagnosis", diag.period, node)
    if not health:
        _print_summary(diag.utilization)
    worst_first = reversed(diag.gpus_by_health.items())
    say(f"Worst health of each GPU: {', '.join(f'{n:,} {state}' for state, n in worst_first)}.")
    if not health:
        _print_devices(diag)
    _print_temperatures(diag)
    if health:
        _print_counters(diag)
    say()
    if diag.gpus_omitted or (diag.devices_omitted and not health):
        say(f"These are the worst of {len(diag.gpus) + diag.gpus_omitted:,} GPUs. Try --node.")
    if not health:
        say("--health adds the error counters, and `gpuwarden insights` says what to do.", "dim")
    return None


def _print_summary(used: Utilization) -> None:
    if used.held_ratio is not None:
        idle = "" if used.idle_ratio is None else f", and idle for {used.idle_ratio:.0%} of that"
        say(f"Held {used.held_ratio:.0%} of the time{idle}.")
    means = {"GPU util": used.gpu_util_percent, "Real Util": used.real_util_percent}
    if known := [f"{name} {value:.0f}%" for name, value in means.items() if value is not None]:
        gap = "" if used.gap_points is None else f": a gap of {_gap(used)} points"
        say(f"Mean {' and '.join(known)}{gap}.")
    if used.class_ratios:
        say(f"Classes: {_mix(used, most=12)}.")
    else:
        say("Real Util and classes need profiling counters, and this source gave none.", "dim")


def _print_devices(diag: Diag) -> None:
    def cells(device: DeviceDiag) -> list[Cell]:
        used = device.utilization
        part = "" if device.instance is None else f" MIG {device.instance} {device.profile}"
        return [
            device.node,
            f"{_index(device)}{part}".rstrip(),
            percent_cell(used.held_ratio),
            percent_cell(used.idle_ratio),
            _number(used.gpu_util_percent, "%"),
            _number(used.real_util_percent, "%"),
            _gap(used),
            None if used.memory_peak_mib is None else f"{used.memory_peak_mib / 1024:.1f}",
            _mix(used, most=2) or None,
        ]

    columns = ["Node", "GPU", ">Held", ">Idle", ">Util", ">Real", ">Gap", ">Peak GiB", "Classes"]
    print_table("Utilization, widest gap first", columns, map(cells, diag.devices))


def _print_temperatures(diag: Diag) -> None:
    def cells(gpu: GpuDiag) -> list[Cell]:
        return [
            gpu.node,
            _index(gpu),
            gpu.model or None,
            health_cell(gpu.health),
            _number(gpu.temperature_celsius),
            _number(gpu.temperature_peak_celsius),
            _number(gpu.temperature_limit_celsius),
            _number(gpu.power_watts),
        ]

    columns = ["Node", "GPU", "Model", "Health", ">Mean °C", ">Peak", ">Limit", ">Mean W"]
    print_table("Temperatures, worst health and hottest first", columns, map(cells, diag.gpus))


def _print_counters(diag: Diag) -> None:
    def cells(gpu: GpuDiag) -> list[Cell]:
        rate = gpu.pcie_replays_peak_per_second
        state = " FAILED" if gpu.row_remap_failed else " pending" if gpu.row_remap_pending else ""
        remapped = _pair(gpu.rows_remapped_corrected, gpu.rows_remapped_uncorrected)
        return [
            gpu.node,
            _index(gpu),
            _number(gpu.new_pcie_replays),
            None if rate is None else f"{rate:,.3f}",
            _pair(gpu.ecc_corrected_volatile, gpu.ecc_uncorrected_volatile),
            _pair(gpu.ecc_corrected_lifetime, gpu.ecc_uncorrected_lifetime),
            f"{remapped or ''}{state}".strip() or None,
            ", ".join(map(str, gpu.xids)) or None,
        ]

    columns = ["Node", "GPU", ">PCIe replays", ">Peak/s", ">ECC", ">Lifetime", ">Remapped", "XIDs"]
    print_table("Error counters", columns, map(cells, diag.gpus))
    say()
    say("Pairs are corrected/uncorrected, at their highest. ECC counts since a reset.", "dim")


def _gap(used: Utilization) -> str | None:
    """Let the rounded figures add up, unless GPUs without Real Util set them further apart."""
    util, real, gap = used.gpu_util_percent, used.real_util_percent, used.gap_points
    if util is not None and real is not None and gap is not None and abs(util - real - gap) < 0.5:
        gap = round(util) - round(real)
    return _number(gap)


def _index(gpu: DeviceDiag | GpuDiag) -> str:
    return gpu.uuid if gpu.index is None else str(gpu.index)


def _mix(used: Utilization, most: int) -> str:
    shares = list(used.class_ratios.items())[:most]
    return ", ".join(f"{name} {share:.0%}" for name, share in shares if share >= 0.01)


def _number(value: float | None, unit: str = "") -> str | None:
    return None if value is None else f"{round(value):,}{unit}"


def _pair(corrected: int | None, uncorrected: int | None) -> str | None:
    if corrected is None and uncorrected is None:
        return None
    return f"{_number(corrected) or '-'}/{_number(uncorrected) or '-'}"
