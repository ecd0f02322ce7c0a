"""The worker's own metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge


class WorkerMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(name: str, text: str) -> Counter:
            return Counter(f"gpuwarden_stream_{name}", text, registry=registry)

        def gauge(name: str, text: str) -> Gauge:
            return Gauge(f"gpuwarden_stream_{name}", text, registry=registry)

        self.messages = counter("messages", "Telemetry messages read, including repeats.")
        self.gpu_samples = counter("gpu_samples", "GPU readings in the messages read.")
        self.rejected = counter("rejected_messages", "Messages sent to the rejected topic.")
        self.dropped = counter(
            "dropped_samples", "Samples left out of windows and costs because of their time."
        )
        self.expired = counter("expired_messages", "Messages deleted by retention while unread.")
        self.checkpoints = counter("checkpoints", "Checkpoints stored.")
        self.partitions = gauge("partitions", "Partitions that this worker owns.")
        self.lag = gauge("lag_messages", "Consumer lag of this worker, in messages.")
