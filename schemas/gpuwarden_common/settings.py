"""The building blocks of settings."""

from gpuwarden_schemas._settings import Section, about

__all__ = ["Section", "about"]
