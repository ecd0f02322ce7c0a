"""The engine: telemetry in, state, findings and usage out. It has no clock and does no I/O."""
