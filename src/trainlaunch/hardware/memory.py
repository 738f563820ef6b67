"""The kernel's count of out-of-memory kills in our cgroup."""

import re
from contextlib import suppress
from pathlib import Path


def oom_kills(root: Path = Path("/")) -> int | None:
    """Read cgroup v1 or v2. None where neither can be read."""
    with suppress(OSError):
        groups = [
            line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()
        ]
        mount = root / "sys/fs/cgroup"
        places = [
            (mount / "memory", "memory.oom_control", g[2]) for g in groups if "memory" in g[1]
        ]
        places += [(mount, "memory.events", g[2]) for g in groups if not g[1]]
        for folder, name, path in places:
            # In a container, the mount is often our own group already.
            for counters in (folder / path.lstrip("/") / name, folder / name):
                with suppress(OSError):
                    if count := re.search(r"^oom_kill (\d+)", counters.read_text(), re.MULTILINE):
                        return int(count[1])
    return None
