"""The engine and its Faust worker. Private: only `gpuwarden_schemas` is public."""
