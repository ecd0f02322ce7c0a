"""The errors that are shown to people without a traceback."""

from gpuwarden_schemas._errors import UserError

__all__ = ["SourceUnavailable", "UserError"]


class SourceUnavailable(Exception):
    """The source cannot read now. The message names the cause and the remedy."""
