"""Parsers for what GPU tools print. They do no I/O, and serve live sources and recordings."""
