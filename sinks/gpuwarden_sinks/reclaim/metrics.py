"""The reclaimer's own metrics. Savings by team or workload are in `gpuwarden cost`."""

from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge

from gpuwarden_sinks.reclaim.models import Action


class ReclaimMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self.actions = Counter(
            "gpuwarden_reclaim_actions",
            "Entries in the reclaim log.",
            ["action"],
            registry=registry,
        )
        self.released = Counter(
            "gpuwarden_reclaim_released_gpu_seconds",
            "GPU time that reclaimed workloads were seen to leave free. It is still billed.",
            registry=registry,
        )
        self.saved = Counter(
            "gpuwarden_reclaim_saved_usd",
            "Price of the released hours in which the node was gone or other work used the GPU.",
            registry=registry,
        )
        self.tripped = Gauge(
            "gpuwarden_reclaim_breaker_tripped",
            "1 while the breaker waits for a person.",
            registry=registry,
        )
        self.enforcing = Gauge(
            "gpuwarden_reclaim_enforcing",
            "1 while this server is in enforce mode, holds the Lease and can write its records.",
            registry=registry,
        )
        for action in get_args(Action):
            self.actions.labels(action)
