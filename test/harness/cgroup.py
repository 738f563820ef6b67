import os
import secrets
from contextlib import contextmanager, suppress
from pathlib import Path

from harness.waiting import wait_until


@contextmanager
def memory_limit(size):
    """Give a shell command that joins a new cgroup: under our own with v1, at the top with v2."""
    groups = [line.split(":") for line in Path("/proc/self/cgroup").read_text().splitlines()]
    own = next((path for _, kinds, path in groups if kinds == "memory"), None)
    parent = Path("/sys/fs/cgroup" if own is None else f"/sys/fs/cgroup/memory{own}")
    group = parent / f"trainlaunch-test-{secrets.token_hex(4)}"
    group.mkdir()

    def removed():
        with suppress(OSError):
            os.rmdir(group)
        return not group.exists()

    try:
        (group / ("memory.max" if own is None else "memory.limit_in_bytes")).write_text(size)
        (group / ("memory.swap.max" if own is None else "memory.swappiness")).write_text("0")
        yield f"echo 0 > {group}/cgroup.procs"
    finally:
        wait_until(removed)
