"""Slurm: its commands' output, and the reports made from it."""
