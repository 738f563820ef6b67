"""The job's private folder. It is made again when needed, as a script may empty `/tmp`."""

import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path

from trainlaunch.errors import JobError
from trainlaunch.job.paths import is_ours, make_private


def make_scratch(last_resort: Path) -> Path:
    """Where nothing is writable, the folder does not exist. The process runner can do without."""
    name = f"trainlaunch-{secrets.token_hex(4)}"
    chosen = (os.environ.get(variable) for variable in ("TMPDIR", "TEMP", "TMP"))
    for parent in filter(None, (*chosen, "/tmp", "/var/tmp", "/dev/shm", last_resort)):
        with suppress(OSError):
            folder = Path(parent, name).absolute()
            folder.mkdir(mode=0o700)
            return folder
    return Path("/tmp", name)


def restore_scratch(folder: Path) -> bool:
    """Say whether it is there now. Once it has been deleted, anyone can take its name."""
    with suppress(OSError):
        make_private(folder)
        return True
    return False


def require_scratch(folder: Path, user: str) -> Path:
    if not restore_scratch(folder):
        raise JobError(
            f"{user} needs a folder for temporary files, and cannot write in {folder.parent}. "
            "Make /tmp writable, or set TMPDIR to a folder that is."
        )
    return folder


def remove_scratch(folder: Path) -> None:
    if is_ours(folder):
        shutil.rmtree(folder, ignore_errors=True)
