"""Settings and shared options."""
