"""Lists everything below a folder, so that two listings can tell what was written in between.

Links are listed and never followed. Other processes may be changing the folder meanwhile, so a name
that vanishes is left out.
"""

import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

# The size and the mtime, in nanoseconds, of each file and link, by its path inside the folder.
Snapshot = dict[str, tuple[int, ...]]


def walk(
    root: Path, enter: Callable[[str], bool] = lambda _: True, *, strict: bool = False
) -> Iterator[tuple[str, os.stat_result]]:
    """Yield each path inside `root` with its `lstat`. A folder comes before its contents.

    The contents are left out if `enter` is false for the folder's path. What cannot be read is left
    out too, unless `strict` asks for the error.
    """
    ignored = FileNotFoundError if strict else OSError
    folders = [""]
    for folder in folders:
        names = []
        with suppress(ignored):
            names = [os.path.join(folder, name) for name in os.listdir(root / folder)]
        for name in names:
            try:
                status = os.lstat(os.path.join(root, name))
            except ignored:
                continue
            if stat.S_ISDIR(status.st_mode) and enter(name):
                folders.append(name)
            yield name, status


def snapshot(root: Path) -> Snapshot:
    return {
        name: (status.st_size, status.st_mtime_ns)
        for name, status in walk(root)
        if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)
    }


def any_changed(roots: Iterable[Path], since: int) -> bool:
    """Say whether any file in these folders has a ctime of `since`, in nanoseconds, or later."""
    return any(
        status.st_ctime_ns >= since and not stat.S_ISDIR(status.st_mode)
        for root in roots
        for _, status in walk(root)
    )
