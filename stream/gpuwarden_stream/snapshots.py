"""The engine's memory as bytes: the format of every checkpoint, in Kafka or on disk."""

import zlib

import cramjam
import msgspec

from gpuwarden_common.damage import Damaged
from gpuwarden_common.errors import UserError
from gpuwarden_stream.engine.engine import Memory
from gpuwarden_stream.migrations import MIGRATIONS

FORMAT_VERSION = len(MIGRATIONS) + 1
_MAGIC = b"gpuwarden"
_HEAD = len(_MAGIC) + 1
_CHECKSUM_BYTES = 4


def dump(memory: Memory) -> bytes:
    body = cramjam.zstd.compress(msgspec.msgpack.encode(memory), level=1)
    data = _MAGIC + bytes([FORMAT_VERSION]) + bytes(body)
    return data + _checksum(data)


def restore(data: bytes, place: str, remedy: str) -> Memory:
    """Return the memory in `data`. `place` and `remedy` go into the error for damaged data."""
    if _is_newer(data):
        raise UserError(
            f"The checkpoint in {place} has format {data[_HEAD - 1]}, and this gpuwarden reads up "
            f"to {FORMAT_VERSION}. Run the newer release that wrote it."
        )
    content = memoryview(data)[:-_CHECKSUM_BYTES]
    try:
        if not content or _checksum(content) != data[-_CHECKSUM_BYTES:]:
            raise ValueError("its checksum is wrong")
        body = memoryview(cramjam.zstd.decompress(content[_HEAD:]))
        if steps := MIGRATIONS[data[_HEAD - 1] - 1 :]:
            untyped = msgspec.msgpack.decode(body)
            for step in steps:
                step(untyped)
            body = memoryview(msgspec.msgpack.encode(untyped))
        return msgspec.msgpack.decode(body, type=Memory)
    except (cramjam.DecompressionError, msgspec.DecodeError, ValueError) as error:
        raise Damaged(f"The checkpoint in {place} is damaged ({error}). {remedy}") from error


def _is_newer(data: bytes) -> bool:
    """If the checksum is right for a known format, it is only the format's byte that changed."""
    if not (data.startswith(_MAGIC) and len(data) > _HEAD and data[_HEAD - 1] > FORMAT_VERSION):
        return False
    body, checksum = data[_HEAD:-_CHECKSUM_BYTES], data[-_CHECKSUM_BYTES:]
    known = range(1, FORMAT_VERSION + 1)
    return all(_checksum(_MAGIC + bytes([version]) + body) != checksum for version in known)


def _checksum(content: bytes | memoryview) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES)
