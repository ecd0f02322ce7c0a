"""Everything that produces telemetry. Private: only `gpuwarden_schemas` is public."""
