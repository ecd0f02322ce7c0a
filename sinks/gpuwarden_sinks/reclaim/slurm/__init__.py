"""Reclaiming on Slurm, where the only way to stop a job is to cancel it."""
