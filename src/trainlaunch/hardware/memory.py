"""The memory that is left to this container, and the kernel's count of kills for the lack of it."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

# A cgroup's limit, its usage, and the file cache in that: in v2 and in v1.
_COUNTERS = (
    ("memory.max", "memory.current", r"^(?:in)?active_file (\d+)"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", r"^total_(?:in)?active_file (\d+)"),
)


@dataclass(frozen=True)
class Room:
    """In bytes."""

    available: int
    total: int


def read_room(root: Path = Path("/")) -> Room:
    """Under the tightest limit: the machine's, or that of a cgroup above us."""
    machine = psutil.virtual_memory()
    rooms = [Room(machine.available, machine.total)]
    for folder in _groups(root):
        for limit, usage, cache in _COUNTERS:
            with suppress(OSError, ValueError):
                if (total := int((folder / limit).read_text())) < machine.total:
                    cached = re.findall(cache, (folder / "memory.stat").read_text(), re.MULTILINE)
                    used = int((folder / usage).read_text()) - sum(map(int, cached))
                    rooms.append(Room(total - used, total))
    return Room(min(room.available for room in rooms), min(room.total for room in rooms))


def oom_kills(root: Path = Path("/")) -> int | None:
    """None where it can't be read."""
    for folder in _groups(root):
        for name in ("memory.oom_control", "memory.events"):
            with suppress(OSError):
                counters = (folder / name).read_text()
                if count := re.search(r"^oom_kill (\d+)", counters, re.MULTILINE):
                    return int(count[1])
    return None


def _groups(root: Path) -> Iterator[Path]:
    """Ours and those above it. In a container, the mount is often our own group already."""
    with suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
        groups = [line.split(":", 2) for line in lines]
        mount = root / "sys/fs/cgroup"
        places = [(mount / "memory", path) for _, kind, path in groups if "memory" in kind]
        for top, path in places + [(mount, path) for _, kind, path in groups if not kind]:
            own = Path(path.lstrip("/"))
            yield from (top / folder for folder in (own, *own.parents))
