"""Tells whether a process is writing, from /proc alone, so that no stalled disk can hold us up."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from trainlaunch.hardware.activity import growth

# Bytes a second.
_RATE = 1e6
# The longest pause in seconds: inside a large file, and between two files.
_PAUSE_IN_A_FILE, _PAUSE_BETWEEN_FILES = 10.0, 2.0
# A file that has only just been opened has had no time to show its rate.
_HEAD_START = 1.0
_NOT_FILES = ("/dev/", "/proc/", "/sys/", "/memfd:")


@dataclass(frozen=True)
class OpenFile:
    path: str
    offset: int
    appends: bool


def open_for_writing(processes: Iterable[psutil.Process]) -> list[OpenFile]:
    return [file for process in processes for file in _open_for_writing(process.pid)]


def _open_for_writing(pid: int) -> Iterator[OpenFile]:
    # psutil's `open_files` would ask each file's disk about it.
    with suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError, ValueError):
                path = os.readlink(f"/proc/{pid}/fd/{fd}")
                if path.startswith("/") and not path.startswith(_NOT_FILES):
                    _, offset, _, flags, *_ = Path(f"/proc/{pid}/fdinfo/{fd}").read_bytes().split()
                    if int(flags, 8) & os.O_ACCMODE != os.O_RDONLY:
                        yield OpenFile(path, int(offset), bool(int(flags, 8) & os.O_APPEND))


class WriteRate:
    """Follows one process. Each megabyte that it writes to files counts as a second of writing."""

    def __init__(self, process: psutil.Process) -> None:
        self._process = process
        self._offsets, self._stored = self._read_offsets(), self._read_stored()
        self._updated = time.monotonic()
        self._until = self._updated + _HEAD_START * bool(self._offsets)

    def update(self) -> bool:
        """Say whether the process is writing."""
        now, offsets, stored = time.monotonic(), self._read_offsets(), self._read_stored()
        # The kernel's count has the files that were closed since, but nothing on tmpfs or FUSE.
        earned = max(growth(self._offsets, offsets), stored - self._stored) / _RATE
        until = max(self._until, self._updated) + earned
        if offsets.keys() - self._offsets.keys():
            until = max(until, now + _HEAD_START)
        is_in_a_file = any(at >= _RATE for at in offsets.values())
        self._until = min(until, now + (_PAUSE_IN_A_FILE if is_in_a_file else _PAUSE_BETWEEN_FILES))
        self._offsets, self._stored, self._updated = offsets, stored, now
        return self._until > now

    def _read_offsets(self) -> dict[str, int]:
        return {file.path: file.offset for file in _open_for_writing(self._process.pid)}

    def _read_stored(self) -> int:
        with suppress(psutil.Error, OSError, RuntimeError, ValueError):
            return self._process.io_counters().write_bytes
        return 0


def any_changed(folders: Iterable[Path], since: int) -> bool:
    for folder in folders:
        for parent, _, names in os.walk(folder):
            for name in names:
                with suppress(OSError):
                    if os.lstat(os.path.join(parent, name)).st_ctime_ns >= since:
                        return True
    return False
