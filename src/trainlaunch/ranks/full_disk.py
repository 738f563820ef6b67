"""Finds the disk that a failed rank could not write to, whatever error a library made of that."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from trainlaunch.diagnose import exceptions
from trainlaunch.diagnose.shortage import FullDisk
from trainlaunch.diagnose.tracebacks import Crash
from trainlaunch.hardware.disks import LOCAL, Disk, list_mounts, mount_of, read_disks
from trainlaunch.hardware.memory import SHARED_MEMORY

_NO_SPACE = re.compile(r"No space left on device|Disk quota exceeded|database or disk is full")
# torch's own writer drops the reason why a write has failed.
_WRITE_FAILED = re.compile(r"unexpected pos \d+ vs|file write failed")
_ABOUT_FILES = re.compile(r"(?i)\b(files?|writ\w+|disk|space|quota|errno|I/O|unexpected pos)\b")
# torch names its shared memory like "/torch_123_456_0", without the folder.
_IN_SHARED_MEMORY = re.compile(r"</torch_\d|out of shared memory|/dev/shm/nccl-")
_NAMED_BY_OS = re.compile(r"\[Errno \d+\] [^:\n]+: '([^'\n]+)'")
_LAST_WORDS = 2000


def find_full_disk(
    error: Crash | None, stderr: str, open_files: Sequence[str], folder: str, since: float
) -> FullDisk | None:
    """The disk is that of a file which was being written. It is full, or the error says it was.

    A file was being written if it has changed after `since`. `folder` is where the rank began.
    """
    links = exceptions.links(error) if error else ()
    said = " ".join(link.message for link in links) if error else stderr[-_LAST_WORDS:]
    mounts, has_no_space = list_mounts(), bool(_NO_SPACE.search(said))

    def disk_of(path: str) -> Disk | None:
        mount = mount_of(path, mounts)
        return next(iter(read_disks({mount: mounts.get(mount, "")})), None)

    if _IN_SHARED_MEMORY.search(said) and (disk := disk_of(SHARED_MEMORY)):
        return FullDisk(disk) if has_no_space or disk.is_full else None
    paths = [*_NAMED_BY_OS.findall(said), *(error.paths if error else ()), *open_files]
    # A script may outlive a full disk, as `logging` does, and then fail for a reason of its own.
    suspect = partial(FullDisk, is_the_cause=not error or bool(_ABOUT_FILES.search(said)))
    has_failed_to_write = has_no_space or bool(_WRITE_FAILED.search(said))
    suspects = [
        (suspect(disk, file), is_gone)
        for file, is_gone in _files(paths, said, (error and error.cwd) or folder, since)
        # A file cannot be made without an inode, and a library may remove what it could not finish.
        if (disk := disk_of(file)) and (has_failed_to_write or disk.lacks_inodes or not is_gone)
    ]
    # A file says more than its folder does.
    suspects.sort(key=lambda it: os.path.isdir(it[0].file))
    found = [it for it, _ in suspects if it.disk.is_full]
    if has_failed_to_write:
        # A disk that has room now was full only if the file has gone, or if a quota applies.
        emptied = (it for it, is_gone in suspects if is_gone or "quota" in said)
        found += [replace(it, is_certain=has_no_space) for it in emptied]
        local = {mount: kind for mount, kind in mounts.items() if kind in LOCAL}
        found += [FullDisk(disk) for disk in read_disks(local) if disk.is_full]
    return next(iter(found), None)


def _files(
    paths: Sequence[str], said: str, folder: str, since: float
) -> Iterator[tuple[str, bool]]:
    """Give the paths that were written lately or could have been, and whether each is gone."""
    for path in dict.fromkeys(paths):
        file = os.path.realpath(os.path.join(folder, path))
        with suppress(OSError):
            if not os.path.lexists(file):
                # Any text may be among the paths, so this one must be quoted or have a folder.
                if (os.sep in path or f"'{path}'" in said) and os.path.isdir(os.path.dirname(file)):
                    yield file, True
            elif (os.path.isfile(file) or os.path.isdir(file)) and os.stat(file).st_mtime >= since:
                yield file, False
