"""Real services and stand-ins for the tests and benchmarks. All bind loopback only."""
