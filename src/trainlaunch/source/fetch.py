"""Puts the submitted code in the folder where it will run. A failure leaves none of it there."""

import contextlib
import logging
import os
import re
import shutil
import stat
import tempfile
from pathlib import Path
from typing import IO
from urllib.parse import unquote

import psutil

from trainlaunch.errors import JobError
from trainlaunch.folders import walk
from trainlaunch.job.text import for_os

logger = logging.getLogger("trainlaunch")

_STAGING_PREFIX = ".trainlaunch-unpacking-"
_CHECK = "Check that path, its permissions and the free space on its disk."
_REMEDY = (
    "Set sagemaker_submit_directory (the estimator's source_dir) to an s3:// URL, "
    "or to an archive, folder or file in the container."
)


def fetch_code(
    source: str, code: Path, spare: Path | None, *, region: str | None, endpoint_url: str | None
) -> Path:
    """Return the folder to run from. That is `code`, or `spare` if `code` must be left alone."""
    source = source.strip()
    local = None if source.lower().startswith("s3://") else _local_path(source or str(code))
    try:
        if local and os.path.realpath(local) == os.path.realpath(code):
            return code if _make_folder(code) or not spare else _use_spare(spare)
        if local and not local.exists():
            raise JobError(f"There is no code at {local}: it does not exist. {_REMEDY}")
        if local and code.exists() and local.samefile(code):  # It is mounted in both places.
            return code
        folder = _choose_folder(code, spare) if spare else code
        # The code is staged inside `folder`, as that may be a mount, which a rename cannot cross.
        with tempfile.TemporaryDirectory(
            prefix=_STAGING_PREFIX, dir=folder, ignore_cleanup_errors=True
        ) as temporary:
            staging = Path(temporary)
            if local is None:
                from trainlaunch.source.s3 import download_code

                logger.info("Downloading the code from %s", source)
                with tempfile.TemporaryFile(dir=staging) as file:
                    download_code(source, file, region, endpoint_url)
                    _place_file(file, source, staging)
            elif local.is_dir():
                copy_folder(local.resolve(), staging, {folder.resolve()})
            elif local.is_file():
                with local.open("rb") as file:
                    _place_file(file, str(local), staging)
            else:
                raise JobError(f"There is no code at {local}: it is a device or pipe. {_REMEDY}")
            _move_into(staging, folder)
        return folder
    except OSError as error:
        path = re.sub(rf"/{re.escape(_STAGING_PREFIX)}[^/]+", "", str(error.filename or code))
        raise JobError(
            f"Cannot fetch the code from {source}: {error.strerror or error} ({path[:300]}). "
            f"{_CHECK}"
        ) from None


def _local_path(source: str) -> Path:
    if source.lower().startswith("file://"):
        path = for_os(re.sub(r"(?i)^file://(localhost(?=/))?", "", source))
        # The SDK writes file:// before a path as it is; other tools escape it.
        return Path(path if os.path.exists(path) else for_os(unquote(path)))
    if scheme := re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", source):
        # The rest of such a URL often holds a password or a signature.
        raise JobError(f"Cannot fetch the code from a {scheme[0]} URL. {_REMEDY}")
    return Path(for_os(source))


def _choose_folder(code: Path, spare: Path) -> Path:
    if not _make_folder(code) or not os.access(code, os.R_OK | os.W_OK | os.X_OK):
        why = "cannot be written"
    elif not os.listdir(code):
        return code
    elif _is_mounted(code):
        why = "is mounted and holds files, which are left alone"
    elif not all(os.access(folder, os.W_OK) for folder, _, _ in os.walk(code)):
        why = "holds folders that cannot be written"
    else:
        logger.info("%s is not empty. The submitted code replaces files of the same name.", code)
        return code
    logger.info("%s %s. The submitted code runs from %s.", code, why, spare)
    return _use_spare(spare)


def _make_folder(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder.is_dir()


def _use_spare(spare: Path) -> Path:
    spare.mkdir(parents=True, exist_ok=True)
    if os.listdir(spare):
        raise JobError(
            f"There is no place for the code: {spare} holds other files. "
            "Make /tmp writable, or set TMPDIR to a folder that is."
        )
    return spare


def _is_mounted(code: Path) -> bool:
    """Say whether the folder, anything in it, or the `/opt/ml` around it comes from outside."""
    try:
        # os.path.ismount misses a bind mount from the same file system.
        points = [Path(mount.mountpoint) for mount in psutil.disk_partitions(all=True)]
    except OSError:
        return True
    real = code.resolve()
    return code.is_symlink() or any(
        point.is_relative_to(real) or point == real.parent != Path("/") for point in points
    )


def _move_into(staging: Path, folder: Path) -> None:
    """Merge folders of the same name, and replace anything else of the same name."""
    for name in os.listdir(staging):
        new, old = staging / name, folder / name
        if _is_real_folder(old) and _is_real_folder(new):
            _move_into(new, old)
            continue
        if _is_real_folder(old):
            shutil.rmtree(old)
        elif _is_real_folder(new):
            old.unlink(missing_ok=True)
        new.replace(old)


def _is_real_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _place_file(file: IO[bytes], name: str, staging: Path) -> None:
    from trainlaunch.source.archives import is_archive, unpack

    if is_archive(file, name):
        unpack(file, name, staging)
        return
    target = staging / for_os(os.path.basename(name))
    with target.open("wb") as copy:
        shutil.copyfileobj(file, copy)
    target.chmod(os.fstat(file.fileno()).st_mode & 0o755 | 0o644)


def copy_folder(source: Path, target: Path, without: set[Path]) -> None:
    """Leave out pipes and sockets, and the folders of `without`. The first error ends the copy."""
    target.mkdir(parents=True, exist_ok=True)
    left_out = {os.path.relpath(folder, source) for folder in without}
    folders = []
    for name, status in walk(source, lambda name: name not in left_out, strict=True):
        pair = os.path.join(source, name), os.path.join(target, name)
        if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
            shutil.copy2(*pair, follow_symlinks=False)
        elif stat.S_ISDIR(status.st_mode) and name not in left_out:
            os.mkdir(pair[1])
            folders.append(pair)
    # Filling a folder changes its time, and a read-only one could not be filled.
    for pair in reversed(folders):
        shutil.copystat(*pair)
    target.chmod(0o755)
    for name, status in walk(target):
        if stat.S_ISDIR(status.st_mode):
            (target / name).chmod(0o755)  # copytree keeps a folder read-only, but pip builds in it.
        elif stat.S_ISLNK(status.st_mode):
            # A link that leads out of the folder must still reach its file from the new place.
            link, original = target / name, source / name
            end = Path(os.path.realpath(original))
            link.unlink()
            link.symlink_to(
                os.path.relpath(end, original.parent) if end.is_relative_to(source) else end
            )
