"""The report that `replay` and `demo` print."""
