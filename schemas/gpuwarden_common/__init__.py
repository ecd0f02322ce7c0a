"""The library that gpuwarden's own packages share. Nothing here is public."""
