"""Slurm's commands and what they print, for the agents and the server alike."""
