"""Linux's inotify, which the standard library lacks."""

import ctypes
import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

MODIFY, CLOSE_WRITE, CLOSE_NOWRITE = 0x2, 0x8, 0x10
MOVED_FROM, MOVED_TO, CREATE, DELETE = 0x40, 0x80, 0x100, 0x200
OVERFLOW, IGNORED, IS_FOLDER = 0x4000, 0x8000, 0x40000000
_ONLY_FOLDER, _DONT_FOLLOW = 0x1000000, 0x2000000
_EVENT = struct.Struct("iIII")


class Event(NamedTuple):
    watch: int
    mask: int
    # The same in both halves of a rename.
    cookie: int
    name: str


class Inotify:
    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None, use_errno=True)
        self.descriptor = _checked(self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))

    def watch(self, folder: Path, mask: int) -> int:
        mask |= _ONLY_FOLDER | _DONT_FOLLOW
        return _checked(self._libc.inotify_add_watch(self.descriptor, bytes(folder), mask))

    def read(self) -> Iterator[Event]:
        """All that is waiting. The bound exceeds a full queue, and ends an endless stream."""
        data, offset = b"", 0
        with suppress(BlockingIOError):
            for _ in range(128):
                data += os.read(self.descriptor, 2**16)
        while offset < len(data):
            watch, mask, cookie, length = _EVENT.unpack_from(data, offset)
            offset += _EVENT.size + length
            name = data[offset - length : offset].rstrip(b"\0")
            yield Event(watch, mask, cookie, os.fsdecode(name))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
