"""Silences: what people have asked not to be alerted about, for a time."""
