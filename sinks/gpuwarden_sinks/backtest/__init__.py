"""What given settings would have done, over telemetry of the past."""
