"""Makes and removes control groups, on cgroup v1 and v2."""

import os
import secrets
import shlex
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

from harness import needs
from harness.waiting import PATIENCE, wait_until


def _own_groups():
    """Each hierarchy's mount point, with the folder of the group that we are in."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    memberships = [line.split(":", 2)[1:] for line in lines]
    found = {}
    for line in Path("/proc/self/mountinfo").read_text().splitlines():
        _, _, _, top, mount, *_, kind, _, options = line.split(" ")
        controllers = {"cgroup": set(options.split(",")), "cgroup2": {""}}.get(kind, set())
        for names, path in memberships:
            ours = controllers >= set(names.split(",")) and Path(path).is_relative_to(top)
            if ours and mount.startswith("/sys/fs/cgroup"):
                found[mount] = mount / Path(path).relative_to(top)
    return found


def _words(file):
    return file.read_text().split() if file.exists() else []


def _make(folder, limits):
    """Processes go in a leaf, as v2 lets a group hold either them or groups with limits."""
    for group in (folder, folder / "leaf"):
        group.mkdir()
        for name in ("cpuset.cpus", "cpuset.mems"):  # With v1, they start empty.
            if (group / "tasks").exists() and (group / name).exists():
                (group / name).write_text((group.parent / name).read_text())
    for controller in _words(folder / "cgroup.controllers"):
        (folder / "cgroup.subtree_control").write_text(f"+{controller}")
    for name, value in limits.items():
        if value is not None and (folder / name).exists():
            (folder / name).write_text(str(value))
    subprocess.run(["sh", "-c", _join(folder)], check=True, capture_output=True)


def _join(folder):
    return f"echo 0 > {shlex.quote(f'{folder}/leaf/cgroup.procs')}"


def remove(folder, timeout=PATIENCE):
    def removed():
        for group, _, _ in os.walk(folder, topdown=False):
            with suppress(OSError):  # Its last processes are still dying.
                os.rmdir(group)
        return not os.path.exists(folder)

    wait_until(removed, lambda: f"{folder} is still in use.", timeout)


class Group:
    """A new group in each hierarchy that lets us make one. That may be none."""

    def __init__(self, memory=None, processes=None):
        limits = {
            **dict.fromkeys(("memory.max", "memory.limit_in_bytes"), memory),
            **({"memory.swap.max": 0, "memory.memsw.limit_in_bytes": memory} if memory else {}),
            "memory.swappiness": 0,
            "pids.max": processes,
        }
        name = f"trainlaunch-test-{secrets.token_hex(4)}"
        self.folders = {}
        for mount, own in _own_groups().items():
            # With v2, the nearest group that gives limits to those under it.
            above = (p for p in own.parents if "memory" in _words(p / "cgroup.subtree_control"))
            folder = next(above, own) / name
            try:
                _make(folder, limits)
                self.folders[mount] = folder
            except (OSError, subprocess.CalledProcessError):
                remove(folder)
        # A shell command that moves its shell into the group.
        self.join = "\n".join(map(_join, self.folders.values())) or ":"
        self.caps_memory = self._has("memory.max") or self._has("memory.limit_in_bytes")
        self.caps_processes = self._has("pids.max")

    def close(self):
        for folder in self.folders.values():
            remove(folder)

    def _has(self, name):
        return any((folder / name).exists() for folder in self.folders.values())


@contextmanager
def memory_limit(size):
    """Give a shell command that joins a new cgroup. Only what joins it is killed for its limit."""
    group = Group(memory=size)
    try:
        needs.check(group.caps_memory, "the right to make cgroups")
        yield group.join
    finally:
        group.close()
