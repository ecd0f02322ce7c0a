"""The Faust worker: one engine for each partition of the telemetry topic."""
