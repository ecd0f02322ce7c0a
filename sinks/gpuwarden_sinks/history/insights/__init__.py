"""The signals in history, as sentences with numbers and what to do."""
