"""The fleet view and all that is done with it. Private: only `gpuwarden_schemas` is public."""
