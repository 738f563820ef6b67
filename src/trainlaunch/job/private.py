"""Folders in shared temporary space, where any user may have taken a name before us."""

import errno
import os
import stat
from contextlib import suppress
from pathlib import Path


def make_private(folder: Path) -> None:
    """Make a folder that only this user can enter. Raise OSError if it can't be had."""
    with suppress(FileExistsError):
        folder.mkdir(mode=0o700, parents=True)
    if not is_ours(folder):
        raise PermissionError(errno.EACCES, "It is not this user's folder", str(folder))
    # After a script has emptied /tmp, a tool that writes below the folder may have made it again.
    if folder.stat().st_mode & 0o77:
        with suppress(OSError):  # Some file systems have no modes.
            folder.chmod(0o700)


def is_ours(folder: Path) -> bool:
    """A link never is, as it leads wherever its owner likes."""
    with suppress(OSError):
        status = folder.lstat()
        return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()
    return False
