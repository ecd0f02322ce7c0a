"""`make bench`: runs the benchmarks, and writes build/bench.json."""

import argparse
import asyncio
import json
import resource
from pathlib import Path

from bench import agent, history, month, recordings, replay, scale
from bench.meters import machine, note

OUTPUT = Path(__file__).parents[1] / "build" / "bench.json"
SMALL, LARGE = 10_000, 100_000


def headline(parts):
    """Work out the figures that the parts which ran allow."""
    figures = {}
    if small := parts.get("small"):
        cpu = small["cpu_us_per_gpu_sample"]
        ours = {
            "backlog": cpu["worker_backlog"],
            "live": cpu["worker"],
            "pipeline": cpu["worker"] + cpu["server"] + cpu["broker"],
        }
        for name, cost in ours.items():
            figures[f"{name}_cpu_ratio"] = round(cpu["prometheus"] / cost, 1)
            figures[f"{name}_cpu_ratio_trimmed"] = round(cpu["prometheus_trimmed"] / cost, 1)
        figures["kafka_bytes_per_gpu_day"] = small["kafka_bytes_per_gpu_day"]
        figures["fault_to_page_p99_ms"] = small["faults"]["p99_ms"]
    if large := parts.get("large"):
        figures["worker_bytes_per_gpu"] = round(large["rss_mb"]["worker"] * 1e6 / LARGE)
    if paged := [part["pages"]["p99_ms"] for part in (small, large) if part]:
        figures["page_latency_p99_ms"] = max(paged)
    if small and large:
        costs = [part["cpu_us_per_gpu_sample"] for part in (large, small)]
        at_large, at_small = (cost["worker"] + cost["server"] for cost in costs)
        figures["growth_ratio"] = round(at_large / at_small, 2)
    if footprint := parts.get("agent"):
        figures["agent_rss_mb"] = footprint["rss_mb"]
        figures["agent_cpu_percent"] = footprint["cpu_percent"]
    if seconds := parts.get("month"):
        figures["month_query_seconds"] = max(seconds.values())
    if replayed := parts.get("replay"):
        figures["replay_cpu_us_per_gpu_sample"] = replayed["thinned"]["cpu_us_per_gpu_sample"]
    return figures


def main():
    runs = {
        "small": lambda seconds: asyncio.run(scale.beside_prometheus(SMALL, seconds)),
        "large": lambda seconds: asyncio.run(scale.alone(LARGE, seconds)),
        "agent": lambda seconds: agent.footprint(min(seconds, 100)),
        "history": lambda _: history.latencies(),
        "month": lambda _: month.query_seconds(),
        "recordings": lambda _: recordings.compression(),
        "replay": lambda _: replay.costs(),
    }
    parser = argparse.ArgumentParser(prog="make bench ARGS=...")
    parser.add_argument("--only", choices=runs, action="append", help="run just this part")
    parser.add_argument(
        "--seconds", type=int, default=300, help="length of a live run; 300 covers every cycle"
    )
    arguments = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    parts = {}
    OUTPUT.parent.mkdir(exist_ok=True)
    for name in arguments.only or runs:
        parts[name] = runs[name](arguments.seconds)
        OUTPUT.write_text(json.dumps(headline(parts) | parts | {"machine": machine()}, indent=2))
    note(f"Wrote {OUTPUT}")
    print(OUTPUT.read_text())


main()
