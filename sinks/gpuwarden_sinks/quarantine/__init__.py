"""Takes a node with a CRIT GPU out of service, and returns it once it is healthy."""
