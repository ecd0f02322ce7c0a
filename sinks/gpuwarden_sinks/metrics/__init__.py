"""The fleet as Prometheus metrics."""
