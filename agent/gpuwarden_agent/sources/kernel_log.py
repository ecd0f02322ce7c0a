"""The XIDs that the driver writes to the kernel log, which has them even for a GPU that is gone."""

import asyncio
import logging
import os
import re
import select
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Final, NamedTuple

from gpuwarden_agent.formats.fields import RECOVERY_ACTIONS
from gpuwarden_common.xids import LINK_ERRORS, RECOVERY_ACTION_CHANGED

log = logging.getLogger(__name__)

# It is anchored to the start of a record, because other records quote the names of processes.
_XID: Final = re.compile(
    rb"[^;]*;NVRM: Xid \((?:PCI:)?([0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2})[.\d]*\): "
    rb"(\d{1,6})\b(.*)"
)
_NEW_ACTION: Final = re.compile(rb"recovery action changed from .* to 0x([0-7]) ")
_FATAL: Final = re.compile(rb" Fatal +XC")
_RECORD_BYTES_MAX: Final = 8192
_RECORDS_PER_READ_MAX: Final = 200_000
_KEPT_MAX: Final = 256


class LoggedXid(NamedTuple):
    """`recovery_action` is what the line asks for, if anything."""

    code: int
    is_old: bool
    recovery_action: str = ""


class KernelLog:
    """Opens at the first read. What the log holds by then is of unknown age."""

    def __init__(self, path: str) -> None:
        self.problem = "" if path else "sources.kernel_log is empty."
        self._path = path
        self._file: int | None = None
        self._rest = b""
        self._by_slot: dict[str, deque[LoggedXid]] = {}

    def read(self, buses: Mapping[str, str]) -> dict[str, list[LoggedXid]]:
        """Return the XIDs that are yet to be told, given each UUID's PCI address."""
        if self.problem or (self._file is None and not buses):
            return {}
        is_old = self._file is None
        try:
            if self._file is None:
                self._file = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
            for match in filter(None, map(_XID.match, self._lines(self._file))):
                self._keep(_slot(match[1].decode()), _parse(int(match[2]), match[3], is_old))
        except OSError as error:
            self.problem = f"Cannot read {self._path}: {error.strerror}."
            log.info("%s XIDs come only from the other sources.", self.problem)
        slots = {_slot(bus): uuid for uuid, bus in buses.items()}
        return {slots[slot]: list(self._by_slot.pop(slot)) for slot in slots.keys() & self._by_slot}

    @contextmanager
    def calling(self, on_lines: Callable[[], None]) -> Iterator[None]:
        """Have the event loop call `on_lines` whenever the open log has something to read."""
        if self._file is None or self.problem:
            yield
            return
        loop = asyncio.get_running_loop()
        # The loop does not watch the log itself, because overwritten records show as an error on
        # it, which uvloop takes for fatal.
        with select.epoll() as lines:
            with suppress(PermissionError):  # A plain file cannot be waited for.
                lines.register(self._file, select.EPOLLIN)
            loop.add_reader(lines.fileno(), on_lines)
            try:
                yield
            finally:
                loop.remove_reader(lines.fileno())

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None

    def _keep(self, slot: str, xid: LoggedXid) -> None:
        """A storm of one code must not push out another."""
        kept = self._by_slot.setdefault(slot, deque(maxlen=_KEPT_MAX))
        if xid not in kept or (not xid.is_old and len(kept) < _KEPT_MAX // 2):
            kept.append(xid)

    def _lines(self, file: int) -> Iterator[bytes]:
        for _ in range(_RECORDS_PER_READ_MAX):
            try:
                block = os.read(file, _RECORD_BYTES_MAX)
            except BrokenPipeError:
                continue  # The kernel has overwritten records, and goes on with the oldest.
            except BlockingIOError:
                return
            if not block:
                return
            *lines, self._rest = (self._rest[-_RECORD_BYTES_MAX:] + block).split(b"\n")
            yield from lines


def _parse(code: int, text: bytes, is_old: bool) -> LoggedXid:
    if code == RECOVERY_ACTION_CHANGED and (action := _NEW_ACTION.search(text)):
        return LoggedXid(code, is_old, RECOVERY_ACTIONS[int(action[1])])
    return LoggedXid(code, is_old, "reset" if code in LINK_ERRORS and _FATAL.search(text) else "")


def _slot(bus: str) -> str:
    """The log gives no function number, and only four digits of the domain."""
    return bus.partition(".")[0].lower()[-10:]
