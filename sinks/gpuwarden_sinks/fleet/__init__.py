"""The fleet view, and the indexes and sums that all sinks share."""
