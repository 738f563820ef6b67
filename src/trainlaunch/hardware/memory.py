"""Reads the memory of this container and of single processes. Nothing here touches a disk."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

SHARED_MEMORY = "/dev/shm"
# Where cgroups v2 and v1 give the limit, the usage, and the file cache within that usage.
_MEMORY_FILES = (
    ("memory.max", "memory.current", r"^(?:in)?active_file (\d+)"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", r"^total_(?:in)?active_file (\d+)"),
)


@dataclass(frozen=True)
class FreeMemory:
    """The memory that this container can use, in bytes."""

    available: int
    total: int
    # If `total` is a cgroup's limit, that cgroup uses this much, without its file cache.
    used_by_cgroup: int | None = None


def read_free_memory(root: Path = Path("/")) -> FreeMemory:
    """The memory under the tightest limit, which is the machine's or that of one of our cgroups."""
    machine = psutil.virtual_memory()
    rooms = [FreeMemory(machine.available, machine.total)]
    for folder in _groups(root):
        for limit, usage, cache in _MEMORY_FILES:
            with suppress(OSError, ValueError):
                if (total := int((folder / limit).read_text())) < machine.total:
                    cached = re.findall(cache, (folder / "memory.stat").read_text(), re.MULTILINE)
                    used = int((folder / usage).read_text()) - sum(map(int, cached))
                    rooms.append(FreeMemory(total - used, total, used))
    tightest = min(rooms, key=lambda room: room.total)
    return replace(tightest, available=min(room.available for room in rooms))


def unshared_memory(pid: int) -> int:
    """The bytes that only this process has, and that the kernel cannot drop. This is slow to read.

    psutil's `uss` would include the files that the process has mapped.
    """
    rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
    return 1024 * sum(map(int, re.findall(r"^Private_Dirty: +(\d+)", rollup, re.MULTILINE)))


def mapped_shared_memory(pid: int) -> int:
    """The bytes of /dev/shm that a process has mapped. psutil's `memory_maps` takes far longer."""
    maps = Path(f"/proc/{pid}/maps").read_bytes()
    ranges = re.findall(rb"^(\w+)-(\w+) .* %s/" % SHARED_MEMORY.encode(), maps, re.MULTILINE)
    return sum(int(end, 16) - int(start, 16) for start, end in ranges)


def oom_kills(root: Path = Path("/")) -> int | None:
    """How many processes of our cgroup the kernel has killed for memory, or None if unknown."""
    for folder in _groups(root):
        for name in ("memory.oom_control", "memory.events"):
            with suppress(OSError):
                counters = (folder / name).read_text()
                if count := re.search(r"^oom_kill (\d+)", counters, re.MULTILINE):
                    return int(count[1])
    return None


def _groups(root: Path) -> Iterator[Path]:
    """The folders of our cgroup and its parents. In a container, the top one is often our own."""
    with suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
        groups = [line.split(":", 2) for line in lines]
        mount = root / "sys/fs/cgroup"
        places = [(mount / "memory", path) for _, kind, path in groups if "memory" in kind]
        for top, path in places + [(mount, path) for _, kind, path in groups if not kind]:
            own = Path(path.lstrip("/"))
            yield from (top / folder for folder in (own, *own.parents))
