"""Programs for those who work on gpuwarden. None is shipped."""
