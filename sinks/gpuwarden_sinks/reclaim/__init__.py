"""Taking idle GPUs back."""
