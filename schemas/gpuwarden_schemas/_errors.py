"""The one error that is shown to people without a traceback."""


class UserError(Exception):
    """A problem that the user can fix. The message is one line that names cause and remedy."""
