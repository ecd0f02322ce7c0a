"""Telemetry from the past: files, a Prometheus, or what Kafka has kept."""
