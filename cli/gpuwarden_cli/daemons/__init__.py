"""Starts and wires the long-running commands."""
