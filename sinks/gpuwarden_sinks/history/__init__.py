"""History in DuckDB, and what is learnt from it."""
