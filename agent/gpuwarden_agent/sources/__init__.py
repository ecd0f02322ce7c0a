"""Ways to read GPUs."""
