"""Free GPUs that nobody can use: measures, plans and placement."""
