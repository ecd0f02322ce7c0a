"""A seeded, made-up fleet for the demo, the benchmark and the tests."""
