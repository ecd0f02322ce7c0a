"""Turns the bytes of people's files into text. This is the only place that picks an encoding."""

import codecs
import math
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Final

# Latin-1 accepts the five bytes that Windows-1252 lacks, so every input has a match.
_ENCODINGS: Final = ["ascii", "utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]


def decode_blocks(blocks: Iterable[bytes]) -> Iterator[str]:
    """Decode one file. Its first block that is not ASCII decides, and must end on a character.

    Byte-order marks and NULs are dropped: joined files have marks inside, and a crash leaves zeros.
    """
    # Imported here because it takes 2 MB, which a node agent that reads no file can save.
    from charset_normalizer import from_bytes

    blocks = iter(blocks)
    for block in blocks:
        # The library also scores how much a sample looks like prose, which misjudges tables of
        # numbers. With a sample of one byte, only the byte-order mark and validity count.
        encoding = from_bytes(
            block,
            steps=1,
            chunk_size=1,
            threshold=math.inf,
            cp_isolation=_ENCODINGS,
            preemptive_behaviour=False,
        )[0].encoding
        covered = [block] if encoding == "ascii" else chain([block], blocks)
        for text in codecs.iterdecode(covered, encoding, "replace"):
            yield text.replace("\ufeff", "").replace("\0", "")


def decode_text(data: bytes) -> str:
    return "".join(decode_blocks([data]))
