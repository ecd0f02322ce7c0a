"""Generates the reference tables and JSON Schemas under docs/ from the code."""
