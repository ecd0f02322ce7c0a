"""What the routes that carry out a command answer."""

from msgspec import Struct


class Outcome(Struct):
    """What was done, as a sentence."""

    message: str
