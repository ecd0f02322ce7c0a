"""Streams a file as text, gzipped or not, in any encoding and with any line ends."""

import gzip
import io
import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Final, cast

from gpuwarden_agent.recordings.context import ReadContext
from gpuwarden_common.decoding import decode_blocks
from gpuwarden_common.errors import UserError

STDIN: Final = "-"
_CHUNK_BYTES: Final = 1 << 18
_LINE_LENGTH_MAX: Final = 1 << 22
_BLANK_LINES_MAX: Final = 1_000_000
_OTHER_ARCHIVES: Final = {
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save it as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Use `zstdcat FILE | gpuwarden replay -`",
    b"\xfd7zXZ": "compressed with xz. Use `xzcat FILE | gpuwarden replay -`",
    b"BZh9": "compressed with bzip2. Use `bzcat FILE | gpuwarden replay -`",
}


class TextFile:
    """One input. `head` is its start, and `chunks` or `lines` then give all of it, once."""

    def __init__(self, name: str, raw: io.BufferedReader, context: ReadContext) -> None:
        self.name = name
        self.context = context
        self.unterminated_line: int | None = None
        """The last line's number, from when it is yielded, if no line end follows it."""
        self._raw = raw
        self._chunks = self._decoded()
        self.head = ""
        while (
            len(self.head) < _CHUNK_BYTES // 2 and (chunk := next(self._chunks, None)) is not None
        ):
            self.head += chunk
        if len(self.head) >= _CHUNK_BYTES // 2 and self.head.isspace():
            raise self.error(None, "its first 128 KiB are blank. Check the command that wrote it")

    def chunks(self) -> Iterator[str]:
        return chain([self.head], self._chunks)

    def lines(self) -> Iterator[tuple[int, str]]:
        """Yield each line's number and its text, stripped."""
        number, blank, rest = 0, 0, ""
        for chunk in self.chunks():
            *lines, rest = (rest + chunk).split("\n")
            for line in lines:
                number += 1
                yield number, (stripped := line.strip())
                if not stripped:
                    blank += 1
            # Blank lines compress a thousandfold, so a small file could take minutes.
            if blank > max(_BLANK_LINES_MAX, number * 0.9):
                raise self.error(
                    number,
                    f"over {_BLANK_LINES_MAX:,} lines, and nine in ten, are blank. "
                    "Remove them with `grep '[^[:space:]]'`",
                )
            if len(rest) > _LINE_LENGTH_MAX:
                raise self.error(number + 1, "the line is over 4 MiB long. Check that it is a log")
        if rest.strip():
            self.unterminated_line = number + 1
            yield number + 1, rest.strip()

    def head_lines(self) -> list[str]:
        return [line.strip() for line in self.head.split("\n")]

    def skip(self, line: int | None, reason: str) -> None:
        cut = line is not None and line == self.unterminated_line
        self.context.skip(self.name, line, "it is cut off" if cut else reason)

    def error(self, line: int | None, cause_and_remedy: str) -> UserError:
        return UserError(f"{self.name}{f', line {line}' if line else ''}: {cause_and_remedy}.")

    def nothing_read(self, remedy: str) -> UserError:
        """Return the error for an input with no usable row, from the commonest reason."""
        reasons = self.context.skipped.get(self.name)
        if not reasons:
            return self.error(None, f"it has no readings of a GPU. {remedy}")
        reason, skips = max(reasons.items(), key=lambda item: item[1].count)
        return self.error(
            next(iter(skips.lines), None), f"{reason}, and no row is usable. {remedy}"
        )

    def _decoded(self) -> Iterator[str]:
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        yield from map(newlines.decode, decode_blocks(self._blocks()))
        yield newlines.decode("", final=True)

    def _blocks(self) -> Iterator[bytes]:
        """Yield the bytes in blocks that end between characters, whatever the encoding."""
        block = b""
        for number, data in enumerate(self._unpacked()):
            if number == 0:
                self._refuse_archives(data)
            block += data
            # Two ASCII bytes at an even offset end a character in both UTF-8 and UTF-16.
            ends = range(len(block) // 2 * 2, 0, -2)
            end = next((end for end in ends if block[end - 2 : end].isascii()), len(block))
            yield block[:end]
            block = block[end:]
        yield block

    def _unpacked(self) -> Iterator[bytes]:
        try:
            size = os.fstat(self._raw.fileno()).st_size
            # A pipe may show only one byte, and no text starts with the first of gzip's two.
            gzipped = self._raw.peek(1).startswith(b"\x1f")
            # Unlike `read`, `read1` loses no data when the gzip stream is cut off.
            read = gzip.open(self._raw).read1 if gzipped else self._raw.read  # noqa: SIM115
            while data := read(_CHUNK_BYTES):
                done = self._raw.tell() / size if size and self._raw.seekable() else None
                self.context.progress(f"Reading {self.name}", done)
                yield data
        except EOFError:
            self.context.note(f"{self.name} is cut off inside its gzip data. The rest was read.")
        except (gzip.BadGzipFile, zlib.error) as error:
            raise self.error(None, f"its gzip data is damaged ({error}). Copy it again") from None
        except OSError as error:
            raise self.error(None, f"cannot read it: {error.strerror}. Check the disk") from None

    def _refuse_archives(self, start: bytes) -> None:
        for magic, what in _OTHER_ARCHIVES.items():
            if start.startswith(magic):
                raise self.error(None, f"it is {what}")
        if start[257:262] == b"ustar":
            raise self.error(None, "it is a tar archive. Unpack it, and name its files")


@contextmanager
def open_text(path: str, context: ReadContext) -> Iterator[TextFile]:
    """Open a file, or standard input for `-`."""
    with ExitStack() as stack:
        try:
            raw = sys.stdin.buffer if path == STDIN else stack.enter_context(Path(path).open("rb"))
        except OSError as error:
            folder = isinstance(error, IsADirectoryError)
            remedy = "Name the files in it" if folder else "Check the path and its permissions"
            raise UserError(f"Cannot read {path}: {error.strerror}. {remedy}.") from None
        name = "standard input" if path == STDIN else path
        yield TextFile(name, cast(io.BufferedReader, raw), context)
