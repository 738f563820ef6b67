"""Decides which members of a code archive are written, and under which names.

This builds on tarfile's `data` filter. That filter alone has no limits on size or count, and
refuses a whole archive for a member that we rename or skip.
"""

import contextlib
import functools
import logging
import os
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING or sys.version_info >= (3, 12):
    import tarfile as tarfile
else:  # Earlier Pythons got extraction filters only in late patch releases.
    from backports import tarfile

from trainlaunch.errors import JobError
from trainlaunch.job.text import for_os, readable_size

logger = logging.getLogger("trainlaunch")

MAX_BYTES = 100 * 2**30
MAX_MEMBERS = 500_000
MAX_DEPTH = 100
_MAX_WARNINGS = 10
# File times are kept within this many seconds of 1970, as the system refuses absurd ones.
_LATEST = 2**33
_REMEDY = "Leave data, checkpoints and virtual environments out of it; pass data as a channel."


class Destination:
    """The folder that an archive goes to. Symbolic links are made last, so no write follows one."""

    def __init__(self, root: Path, archive: str) -> None:
        self.root = os.path.realpath(root)
        self._archive = archive
        self._free_bytes = shutil.disk_usage(root).free
        self._folders = {""}
        self._links: dict[str, str] = {}
        self._members = 0
        self._bytes = 0
        self._warnings = 0

    def check_limits(self, members: int, size: int) -> None:
        if members > MAX_MEMBERS:
            excess = f"holds more than the limit of {MAX_MEMBERS:,} files and folders"
        elif size > MAX_BYTES:
            excess = f"unpacks to more than the limit of {readable_size(MAX_BYTES)}"
        elif size > self._free_bytes > 0:  # Some file systems report no size at all.
            excess = f"unpacks to more than the {readable_size(self._free_bytes)} free on the disk"
        else:
            return
        raise JobError(f"The code archive {self._archive} {excess}. {_REMEDY}")

    def admit(self, member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        """Return the member as it is to be written, or None if there is nothing to write."""
        path = self._relative(member.name)
        target = self._relative(member.linkname) if member.islnk() else for_os(member.linkname)
        self._count(member.size + len(target))
        if path in self._folders and not member.isdir():
            self._skip(path, "a folder has the same name")
        elif member.isdev():
            self._skip(path, "it is a device or a pipe")
        elif member.islnk() and target == path:
            pass  # This is how tar stores a file that it was given twice.
        elif member.issym() or (member.islnk() and target in self._links):
            self._make_room(path)
            self._links[path] = target if member.issym() else self._links[target]
        elif member.islnk() and not os.path.isfile(f"{self.root}/{target}"):
            self._skip(path, f"it is a link to {member.linkname!r}, which is not in the archive")
        else:
            member.name, member.linkname = path, target
            member.mtime = max(-_LATEST, min(_LATEST, member.mtime))
            return self._filter(member)
        return None

    def finish(self) -> None:
        """Make the symbolic links, and remove those that lead outside the folder."""
        for path, target in self._links.items():
            if path in self._folders:
                self._skip(path, "it is both a link and a folder")
            else:
                os.makedirs(os.path.dirname(f"{self.root}/{path}"), exist_ok=True)
                os.symlink(target, f"{self.root}/{path}")
        # Only now can a chain of links be followed to its end.
        for path in [path for path in self._links if self._leads_outside(path)]:
            os.unlink(f"{self.root}/{path}")
            self._skip(path, f"it is a link to {self._links[path]!r}, outside the code folder")
        if self._warnings > _MAX_WARNINGS:
            logger.warning("%d more such warnings are left out.", self._warnings - _MAX_WARNINGS)

    def _filter(self, member: tarfile.TarInfo) -> tarfile.TarInfo:
        if member.isdir():
            self._note_folder(member.name)
            return tarfile.data_filter(member, self.root)
        self._make_room(member.name)
        if member.islnk():  # Setting these on a hard link would change the file that it links to.
            return tarfile.data_filter(_without(member, "mode", "mtime"), self.root)
        member.mode = _filtered_mode(self.root, os.path.dirname(member.name), member.mode)
        return _without(member, "uid", "gid", "uname", "gname")

    def _leads_outside(self, path: str) -> bool:
        return not f"{os.path.realpath(f'{self.root}/{path}')}/".startswith(f"{self.root}/")

    def _count(self, size: int = 0) -> None:
        self._members += 1
        self._bytes += size
        self.check_limits(self._members, self._bytes)

    def _note_folder(self, path: str) -> None:
        if path not in self._folders:
            if os.path.lexists(f"{self.root}/{path}"):
                raise ValueError(f"{path!r} is both a file and a folder")
            self._note_parents(path)
            self._folders.add(path)

    def _note_parents(self, path: str) -> None:
        if (parent := os.path.dirname(path)) not in self._folders:
            self._count()
            self._note_folder(parent)

    def _make_room(self, path: str) -> None:
        """Remove an earlier member of this name, which might be a hard link to another file."""
        self._note_parents(path)
        self._links.pop(path, None)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{self.root}/{path}")

    def _skip(self, name: str, why: str) -> None:
        self._warn(f"Skipped {name!r} in {self._archive}: {why}.")

    def _relative(self, name: str) -> str:
        parts = for_os(name).replace("\\", "/").split("/")
        kept = [part for part in parts if part not in ("", ".", "..")]
        if len(kept) > MAX_DEPTH:
            raise JobError(
                f"The code archive {self._archive} has folders nested more than {MAX_DEPTH} "
                f"deep, under {kept[0]!r}. Look for a link that leads back to its own folder."
            )
        path = "/".join(kept)
        if ".." in parts:
            self._warn(f"{name!r} in {self._archive} is taken as {path!r}, in the code folder.")
        return path

    def _warn(self, message: str) -> None:
        self._warnings += 1
        if self._warnings <= _MAX_WARNINGS:
            logger.warning("%s", message)


@functools.lru_cache(maxsize=64)
def _filtered_mode(root: str, folder: str, mode: int) -> int:
    """Run the `data` filter once for each folder and mode, as it is as slow as writing a file."""
    file = tarfile.TarInfo(os.path.join(folder, "file"))
    file.mode = mode
    return tarfile.data_filter(file, root).mode


def _without(member: tarfile.TarInfo, *attributes: str) -> tarfile.TarInfo:
    """Set these attributes to None, so that tarfile does not apply them."""
    for attribute in attributes:
        setattr(member, attribute, None)
    return member
