"""Writes an archive's members into a new folder, and nowhere else.

Not ``extractall``: tarfile's ``data`` filter has no limits, refuses the members that we rename or
skip, and doubles the time. zipfile's ``extract`` loses modes, times and links.
"""

import contextlib
import logging
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from trainlaunch.errors import JobError
from trainlaunch.job.text import for_os, readable_size

logger = logging.getLogger("trainlaunch")

MAX_BYTES = 100 * 2**30
MAX_MEMBERS = 500_000
MAX_DEPTH = 100
_MAX_WARNINGS = 10
_REMEDY = "Leave data, checkpoints and virtual environments out of it; pass data as a channel."


class Tree:
    """Symbolic links are made last, so no write can pass through one."""

    def __init__(self, root: Path, archive: str) -> None:
        self._root = os.path.realpath(root)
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

    def count(self, members: int, size: int) -> None:
        self._members += members
        self._bytes += size
        self.check_limits(self._members, self._bytes)

    def add_folder(self, name: str) -> None:
        path = self._relative(name)
        if path in self._folders:
            self.count(1, 0)
        self._make_folder(path)

    def add_file(
        self, name: str, size: int, mode: int, mtime: float, chunks: Iterable[bytes]
    ) -> None:
        self.count(0, size)
        if path := self._claim(name):
            with open(f"{self._root}/{path}", "xb") as file:
                file.writelines(chunks)
                file.flush()
                os.fchmod(file.fileno(), mode & 0o755 | 0o600)
                with contextlib.suppress(OverflowError, ValueError):
                    os.utime(file.fileno(), (mtime, mtime))

    def add_symlink(self, name: str, target: str) -> None:
        self.count(0, len(target))
        if path := self._claim(name):
            self._links[path] = for_os(target)

    def add_hard_link(self, name: str, target: str) -> None:
        original = self._relative(target)
        if original == self._relative(name):  # tar's way to store a file that was named twice.
            self.count(1, 0)
        elif original in self._links:
            self.add_symlink(name, self._links[original])
        elif not os.path.isfile(f"{self._root}/{original}"):
            self.skip(name, f"it is a link to {target!r}, which is not in the archive")
        elif path := self._claim(name):
            os.link(f"{self._root}/{original}", f"{self._root}/{path}")

    def skip(self, name: str, why: str) -> None:
        self.count(1, 0)
        self._warn(f"Skipped {name!r} in {self._archive}: {why}.")

    def finish(self) -> None:
        for path, target in self._links.items():
            if path in self._folders:
                self.skip(path, "it is both a link and a folder")
            else:
                os.symlink(target, f"{self._root}/{path}")
        # Only now can a chain of links be followed to its end.
        for path in [path for path in self._links if self._leads_outside(path)]:
            os.unlink(f"{self._root}/{path}")
            self.skip(path, f"it is a link to {self._links[path]!r}, outside the code folder")
        if self._warnings > _MAX_WARNINGS:
            logger.warning("%d more such warnings are left out.", self._warnings - _MAX_WARNINGS)

    def _leads_outside(self, path: str) -> bool:
        return not f"{os.path.realpath(f'{self._root}/{path}')}/".startswith(f"{self._root}/")

    def _claim(self, name: str) -> str | None:
        """Make room for a member. Of two with one name the later wins, as with tar."""
        path = self._relative(name)
        if path in self._folders:
            self.skip(name, "a folder has the same name")
            return None
        self.count(1, 0)
        self._make_folder(os.path.dirname(path))
        self._links.pop(path, None)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{self._root}/{path}")
        return path

    def _make_folder(self, path: str) -> None:
        if path not in self._folders:
            self._make_folder(os.path.dirname(path))
            self.count(1, 0)
            try:
                os.mkdir(f"{self._root}/{path}")
            except FileExistsError:
                raise ValueError(f"{path!r} is both a file and a folder") from None
            self._folders.add(path)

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
