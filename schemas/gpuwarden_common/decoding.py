"""Turns the bytes of people's files into text. It lives with `Secret`, which reads files too."""

from gpuwarden_schemas._decoding import decode_blocks, decode_text

__all__ = ["decode_blocks", "decode_text"]
