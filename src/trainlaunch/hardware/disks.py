"""Reads how much room the file systems have. A stalled disk blocks all but `list_mounts`."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

import psutil

# Reading these kinds of file system costs nothing. Any other may ask a server.
LOCAL = ("ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "overlay", "tmpfs")
# These keep a reserve that only root can use.
_WITH_RESERVE = ("ext2", "ext3", "ext4", "overlay")
# Writes begin to fail when the lesser of this share and these bytes is left, as a file system needs
# some room of its own.
_LAST_SHARE, _LAST_BYTES = 0.025, 32 << 20


@dataclass(frozen=True)
class Disk:
    mount: str
    total: int
    free: int
    # Both are 0 where the number of files has no limit.
    inodes: int = 0
    free_inodes: int = 0

    @property
    def lacks_inodes(self) -> bool:
        return self.inodes > 0 and self.free_inodes == 0

    @property
    def is_full(self) -> bool:
        lacks_bytes = self.free < min(_LAST_SHARE * self.total, _LAST_BYTES)
        return lacks_bytes or self.lacks_inodes


def list_mounts() -> dict[str, str]:
    """Give the kind of file system at each mount point that can be written to."""
    mounts = {it.mountpoint: it for it in psutil.disk_partitions(all=True)}
    return {point: it.fstype for point, it in mounts.items() if "rw" in it.opts.split(",")}


def mount_of(path: str, mounts: Iterable[str]) -> str:
    """`path` must be absolute, and have no links in it."""
    above = (mount for mount in mounts if f"{path}/".startswith(f"{mount.rstrip('/')}/"))
    return max(above, key=len, default="/")


def read_disks(mounts: Mapping[str, str]) -> list[Disk]:
    """Those that cannot be read or have no size, such as /proc, are left out."""
    disks = []
    for mount, kind in mounts.items():
        with suppress(OSError):
            disks.append(_read_disk(mount, kind))
    return [disk for disk in disks if disk.total]


def _read_disk(mount: str, kind: str) -> Disk:
    room = os.statvfs(mount)
    free = room.f_bfree if kind in _WITH_RESERVE and os.geteuid() == 0 else room.f_bavail
    block = room.f_frsize
    return Disk(mount, room.f_blocks * block, free * block, room.f_files, room.f_favail)
