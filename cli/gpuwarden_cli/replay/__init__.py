"""Takes recorded telemetry through the engine, or to Kafka."""
