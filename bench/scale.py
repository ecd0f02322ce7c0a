"""The two runs of the pipeline: beside Prometheus at 10,000 GPUs, and alone at 100,000."""

import asyncio
import sys
from functools import partial
from unittest.mock import patch

from aiokafka.codec import gzip_encode
from aiokafka.record.default_records import DefaultRecordBatchBuilder

from bench import extender
from bench.background_feed import BackgroundFeed
from bench.baseline import prometheuses
from bench.faults import Faults
from bench.meters import metric, note, peak_rss_bytes, rss_bytes, spread
from bench.pipeline import SAMPLES, WINDOW_MS, Stack
from gpuwarden_common.clock import now_ms
from tests.support.processes import eventually_async

_SETTLE_SECONDS = 60
_FAULT_SECONDS = 150
_ALARM_SECONDS = 100


async def beside_prometheus(gpus, seconds):
    with Stack() as stack:
        await stack.start(gpus, backlog_ms=2 * WINDOW_MS, warm=True)
        feed = stack.feed
        note(f"Publishing half an hour of {gpus:,} GPUs")
        full_ms = feed.at_ms + WINDOW_MS
        await feed.fill_windows(lambda: full_ms)
        full_from_samples = feed.gpu_samples
        await feed.backlog(now_ms)
        note("Draining it")
        worker = stack.start_worker()
        backlog_us = await stack.backlog_cost(worker, full_from_samples)
        note(f"{backlog_us:.1f} µs a GPU-sample")
        note("Filling Prometheus's windows")
        with prometheuses(gpus) as baselines:
            await feed.backlog(now_ms)
            await stack.drained(worker)
            server = stack.start_server()
            await feed.live(_SETTLE_SECONDS)
            processes = {
                "worker": worker,
                "server": server,
                "broker": stack.broker,
            }
            result = await stack.live_costs(seconds, processes | baselines, alarms=False)
            for prometheus in baselines.values():
                assert prometheus.value("min(min_over_time(up[2m]))") == 1, "a scrape failed"
            result["idle_ratio"] = {
                "gpuwarden": round(metric(server, "gpuwarden_idle_ratio"), 3),
                "prometheus": round(baselines["prometheus"].value("gpu:idle:ratio"), 3),
            }
            result["rss_mb"] = {
                name: round(rss_bytes(p) / 1e6) for name, p in (processes | baselines).items()
            }
        result["cpu_us_per_gpu_sample"]["worker_backlog"] = round(backlog_us, 2)
        await feed.backlog(now_ms)
        alarmed = await stack.live_costs(min(seconds, _ALARM_SECONDS), processes)
        result |= {name: alarmed[name] for name in ("pages", "to_finding")}
        result["cpu_us_per_gpu_sample_with_alarms"] = alarmed["cpu_us_per_gpu_sample"]
        result["faults"] = await _time_faults(stack, server)
        note("Asking the extender")
        await feed.backlog(now_ms)
        result["extender_ms"] = await asyncio.to_thread(extender.latencies, server, feed.node_names)
        result["two_workers"] = await _share_load(stack, worker)
    return result


async def alone(gpus, seconds):
    """The feed shares the machine, so it saves CPU: it adds no noise, and compresses lightly."""
    record_format = sys.modules[DefaultRecordBatchBuilder.__module__]
    lightly = partial(gzip_encode, compresslevel=1)
    with Stack() as stack, patch.object(record_format, "gzip_encode", lightly):
        await stack.start(gpus, backlog_ms=WINDOW_MS, warm=True, noise=False)
        feed = stack.feed
        note(f"Filling the windows of {gpus:,} GPUs, with a sample a minute")
        worker = stack.start_worker().wait_ready()
        empty_bytes = rss_bytes(worker)
        await feed.fill_windows()
        await stack.drained(worker)
        server = stack.start_server()
        await feed.fill_windows()
        stack.feed = feed = BackgroundFeed(feed)
        stack.callback(feed.close)
        await feed.live(_SETTLE_SECONDS)
        # A worker that is a second behind is still working off the start.
        while await feed.live(10) > 1000 or feed.gpu_samples - metric(worker, SAMPLES) > gpus / 10:
            note("The worker is still catching up")
        processes = {"worker": worker, "server": server, "broker": stack.broker}
        result = await stack.live_costs(seconds, processes)
        result["rss_mb"] = {name: round(rss_bytes(p) / 1e6) for name, p in processes.items()}
        result["rss_mb"]["worker_peak"] = round(peak_rss_bytes(worker) / 1e6)
        result["rss_mb"]["empty_worker"] = round(empty_bytes / 1e6)
    return result


async def _time_faults(stack, server):
    note("Raising XIDs under real agents")
    with Faults(stack, server) as faults:
        await stack.feed.backlog(now_ms)
        delays_ms, _ = await asyncio.gather(
            faults.delays_ms(_FAULT_SECONDS), stack.feed.live(_FAULT_SECONDS)
        )
    return spread(delays_ms)


async def _share_load(stack, first):
    note("Adding a second worker")
    workers = [first, stack.start_worker()]

    def settled():
        owned = [metric(worker, "gpuwarden_stream_partitions") for worker in workers]
        return all(owned) and all(worker.get("/readyz").status == 200 for worker in workers)

    await eventually_async(settled, 120)
    before = [metric(worker, SAMPLES) for worker in workers]
    await stack.feed.live(20)
    await asyncio.sleep(1)
    read = [metric(worker, SAMPLES) - start for worker, start in zip(workers, before, strict=True)]
    return {"shares": [round(count / sum(read), 3) for count in read]}
