"""The one error that is shown to people without a traceback."""


class UserError(Exception):
    """Something that a person can mend. The message is one line that names cause and remedy."""
