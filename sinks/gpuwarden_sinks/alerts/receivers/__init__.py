"""The systems that alerts are delivered to."""
