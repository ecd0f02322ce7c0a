"""The cluster agent: one watcher of the scheduler for all nodes."""
