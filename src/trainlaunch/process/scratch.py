"""The job's private temporary folder. A script may empty `/tmp`, so it is made again if needed."""

import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path

from trainlaunch.errors import JobError
from trainlaunch.job.paths import is_ours, make_private


def make_scratch(last_resort: Path) -> Path:
    """Make the folder in the first writable place.

    If there is none, return a path that does not exist, since the `process` runner needs no folder.
    `tempfile` would raise instead, or fall back on the working directory.
    """
    name = f"trainlaunch-{secrets.token_hex(4)}"
    chosen = (os.environ.get(variable) for variable in ("TMPDIR", "TEMP", "TMP"))
    for parent in filter(None, (*chosen, "/tmp", "/var/tmp", "/dev/shm", last_resort)):
        with suppress(OSError):
            folder = Path(parent, name).absolute()
            folder.mkdir(mode=0o700)
            return folder
    return Path("/tmp", name)


def restore_scratch(folder: Path) -> bool:
    """Make the folder again if it is gone, and return whether it now exists and is ours.

    Once the folder has been deleted, another user could have taken its name.
    """
    with suppress(OSError):
        make_private(folder)
        return True
    return False


def require_scratch(folder: Path, user: str) -> Path:
    """Return the folder, or fail with a message that names `user` as the part that needs it."""
    if not restore_scratch(folder):
        raise JobError(
            f"{user} needs a folder for temporary files, and cannot write in {folder.parent}. "
            "Make /tmp writable, or set TMPDIR to a folder that is."
        )
    return folder


def remove_scratch(folder: Path) -> None:
    if is_ours(folder):
        shutil.rmtree(folder, ignore_errors=True)
