"""The command, which wires the parts together. Private: only `gpuwarden_schemas` is public."""
