"""The JSON routes that tell of the fleet as it is now."""
