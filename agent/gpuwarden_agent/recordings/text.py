"""A file as text, however it was packed and saved, and never all in memory."""

import codecs
import gzip
import io
import os
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import IO, Final

from gpuwarden_agent.recordings.context import ReadContext
from gpuwarden_common.errors import UserError

STDIN: Final = "-"
_CHUNK_BYTES: Final = 1 << 18
_LINE_LENGTH_MAX: Final = 1 << 22
_OTHER_PACKINGS: Final = {
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save it as CSV",
    b"\x28\xb5\x2f\xfd": "packed with zstd. Use `zstdcat FILE | gpuwarden replay -`",
    b"\xfd7zXZ": "packed with xz. Use `xzcat FILE | gpuwarden replay -`",
    b"BZh9": "packed with bzip2. Use `bzcat FILE | gpuwarden replay -`",
}


class TextFile:
    """One input. `head` is its start, and `chunks` or `lines` then give all of it, once."""

    def __init__(self, name: str, raw: IO[bytes], context: ReadContext) -> None:
        self.name = name
        self.context = context
        self.unterminated_line: int | None = None
        """The last line's number, from when it is yielded, if no line end follows it."""
        self._raw = raw
        self._read_bytes = 0
        self._chunks = self._decoded()
        self.head = ""
        while (
            len(self.head) < _CHUNK_BYTES // 2 and (chunk := next(self._chunks, None)) is not None
        ):
            self.head += chunk

    def chunks(self) -> Iterator[str]:
        return chain([self.head], self._chunks)

    def lines(self) -> Iterator[tuple[int, str]]:
        """Yield each line's number and its text, stripped."""
        number, rest = 0, ""
        for chunk in self.chunks():
            *lines, rest = (rest + chunk).split("\n")
            for line in lines:
                number += 1
                yield number, line.strip()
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
        decoder = None
        for data in self._unpacked():
            if decoder is None:
                codec = codecs.getincrementaldecoder(self._encoding(data))("replace")
                decoder = io.IncrementalNewlineDecoder(codec, translate=True)
            # Files that were joined have byte-order marks inside, and a crash leaves zeros.
            yield decoder.decode(data).replace("\ufeff", "").replace("\0", "")
        if decoder:
            yield decoder.decode(b"", final=True)

    def _unpacked(self) -> Iterator[bytes]:
        try:
            first = self._read()
            blocks = chain([first], iter(self._read, b""))
            yield from self._gunzipped(blocks) if first.startswith(b"\x1f\x8b") else blocks
        except OSError as error:
            raise self.error(None, f"cannot read it: {error.strerror}. Check the disk") from None

    def _gunzipped(self, blocks: Iterator[bytes]) -> Iterator[bytes]:
        unpacking = gzip.GzipFile(fileobj=_Blocks(blocks))
        try:
            while data := unpacking.read1(_CHUNK_BYTES):
                yield data
        except EOFError:
            self.context.note(f"{self.name} is cut off inside its gzip data. The rest was read.")
        except (gzip.BadGzipFile, zlib.error) as error:
            raise self.error(None, f"its gzip data is damaged ({error}). Copy it again") from None

    def _read(self) -> bytes:
        data = self._raw.read(_CHUNK_BYTES)
        self._read_bytes += len(data)
        size = os.fstat(self._raw.fileno()).st_size
        self.context.progress(f"Reading {self.name}", self._read_bytes / size if size else None)
        return data

    def _encoding(self, start: bytes) -> str:
        for magic, what in _OTHER_PACKINGS.items():
            if start.startswith(magic):
                raise self.error(None, f"it is {what}")
        if start[257:262] == b"ustar":
            raise self.error(None, "it is a tar archive. Unpack it, and name its files")
        if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
            return "utf-32-le" if start[0] else "utf-32-be"
        if start.startswith(codecs.BOM_UTF16_LE) or (
            start[0:1] != b"\0" == start[1:2] == start[3:4]
        ):
            return "utf-16-le"
        if start.startswith(codecs.BOM_UTF16_BE) or (
            start[1:2] != b"\0" == start[0:1] == start[2:3]
        ):
            return "utf-16-be"
        return "utf-8"


class _Blocks(io.RawIOBase):
    """Blocks as a file, so that bytes already taken from a pipe can be unpacked."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self._block = io.BytesIO()

    def read(self, size: int = -1) -> bytes:
        data = self._block.read(size)
        if len(data) < size:
            self._block = io.BytesIO(next(self._blocks, b""))
            data += self._block.read(size - len(data))
        return data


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
        yield TextFile("standard input" if path == STDIN else path, raw, context)
