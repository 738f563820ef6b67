"""Mounts over the machine's folders, any of which may hold the checkout or its Python."""

import shlex
import sys
from pathlib import Path

# Every host has its own, and what lies there on the machine cannot be kept in sight.
_ALWAYS_HIDDEN = (Path("/dev"), Path("/opt/ml"))


def _needed():
    paths = [Path(path) for path in (__file__, sys.prefix, sys.base_prefix, sys.executable)]
    return {*paths, *(path.resolve() for path in paths)}


def hidden_from_hosts():
    """The folder that would hide the checkout or its Python from every host, if there is one."""
    return next((folder for folder in _ALWAYS_HIDDEN if _needed_in(folder)), None)


def _needed_in(folder):
    below = (path.relative_to(folder) for path in _needed() if Path(folder) in path.parents)
    return sorted({path.parts[0] for path in below})


def cover(folder, *source):
    """A shell command that mounts `source` on `folder`, and keeps in sight what the tests need."""
    # The working directory stays in the covered folder, so relative paths still lead there.
    steps = [["cd", folder], ["mount", *source, folder]]
    for name in _needed_in(folder):
        steps.append(["mkdir", "-p", f"{folder}/{name}"])
        steps.append(["mount", "--no-canonicalize", "--rbind", f"./{name}", f"{folder}/{name}"])
    return f"({' && '.join(shlex.join(map(str, step)) for step in steps)})"


def tmpfs(folder):
    return cover(folder, "-t", "tmpfs", "-o", "mode=755", "tmpfs")
