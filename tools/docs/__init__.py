"""Generates the reference tables, the topics' JSON Schemas and the chart's values schema."""
