"""Changes one host's checkpoint folder into what all hosts are to see."""

import hashlib
import os
import secrets
from collections.abc import Iterable, Mapping
from contextlib import suppress

from trainlaunch.job.text import readable_size
from trainlaunch.restart.checkpoints.catalog import CannotShare, CatalogEntry, FileKind, parents
from trainlaunch.restart.checkpoints.folder import Heartbeat, temporary
from trainlaunch.restart.checkpoints.ledger import Ledger

# Times are set this many nanoseconds apart, because hosts would break a tie between two files
# differently. A microsecond still shows in the float that `os.path.getmtime` returns.
_APART = 1000
# Giving a file a later ctime than the one before may mean waiting for the kernel's clock to tick.
# So that is done only for the newest files, and for those written a second after the one before.
_NEWEST, _SECOND = 250, 10**9


class Mirror:
    """Makes one host's changes at one restart. Copies have temporary names until `commit`."""

    def __init__(self, ledger: Ledger, shared: Mapping[str, CatalogEntry], beat: Heartbeat) -> None:
        self._ledger = ledger
        self._folder = ledger.folder
        self._beat = beat
        self._drafts: dict[str, str] = {}
        here = ledger.entries
        own = {part for name in filter(ledger.owns, here) for part in (name, *parents(name))}
        self._view = {name: here[name] for name in own} | dict(shared)
        self.obsolete = [
            name
            for name, entry in here.items()
            if name not in own and (name not in shared or shared[name].kind is not entry.kind)
        ]
        self._kept = here.keys() - self.obsolete
        self.wanted = {
            name: entry
            for name, entry in shared.items()
            if name not in self._kept
            or not (
                name in own or entry.kind is FileKind.FOLDER or entry.version == here[name].version
            )
        }

    def make_room(self) -> None:
        """Remove what other hosts have deleted, and check that the copies will fit on the disk."""
        for name in sorted(self.obsolete, reverse=True):
            self._folder.remove(name, self._ledger.stamps[name])
            self._beat()
        if not self.wanted:
            return
        self._folder.root.mkdir(parents=True, exist_ok=True)
        disk = os.statvfs(self._folder.root)
        needed = sum(entry.size for entry in self.wanted.values() if entry.kind is FileKind.FILE)
        if needed > (free := disk.f_bavail * disk.f_frsize):
            lack = f"{readable_size(needed)}, and {readable_size(free)} is free"
        elif disk.f_files and len(self.wanted) > disk.f_favail:
            lack = f"{len(self.wanted)} inodes, and {disk.f_favail} are free"
        else:
            return
        raise CannotShare(
            f"The copies do not fit on {self._ledger.host}: they need {lack}. Give the job a "
            "larger volume, or keep fewer checkpoints"
        )

    def write(self, name: str, chunks: Iterable[bytes]) -> str:
        """Write a copy under a temporary name, and return its SHA-256."""
        digest = hashlib.sha256()
        flags = os.O_CREAT | os.O_EXCL | os.O_WRONLY
        with open(self._folder.open(self._draft(name), flags), "wb") as file:
            for chunk in chunks:
                digest.update(chunk)
                file.write(chunk)
        return digest.hexdigest()

    def commit(self) -> None:
        # The oldest comes first, so that a file which marks a checkpoint as complete comes last.
        for entry in sorted(self.wanted.values(), key=_placing_order):
            self._place(entry)
            self._beat()
        self._restamp()
        self._ledger.adopt(self._view, self._beat)

    def close(self) -> None:
        for draft in self._drafts.values():
            with suppress(OSError), self._folder.locate(draft) as (parent, base):
                os.unlink(base, dir_fd=parent)

    def _draft(self, name: str) -> str:
        # A subfolder may be another file system, so the draft lies in the nearest one that exists.
        folder = next((parent for parent in parents(name) if parent in self._kept), "")
        self._drafts[name] = os.path.join(folder, temporary(secrets.token_hex(8)))
        return self._drafts[name]

    def _place(self, entry: CatalogEntry) -> None:
        folder, name = self._folder, entry.name
        folder.require(name, self._ledger.stamps[name] if name in self._kept else None)
        with folder.locate(name) as (parent, base):
            if entry.kind is FileKind.FOLDER:
                os.mkdir(base, dir_fd=parent)
                return
            is_link = entry.kind is FileKind.LINK
            with folder.locate(self._draft(name) if is_link else self._drafts[name]) as (at, draft):
                if is_link:
                    os.symlink(str(folder.root) * entry.from_root + entry.target, draft, dir_fd=at)
                os.rename(draft, base, src_dir_fd=at, dst_dir_fd=parent)
        del self._drafts[name]

    def _restamp(self) -> None:
        """Put the times of all files, this host's own included, in the order that all hosts use."""
        entries = sorted(self._view.values(), key=lambda entry: entry.recency)
        mtimes, mtime = {}, -(2**63)
        for entry in sorted(entries, key=lambda entry: entry.mtime):
            mtimes[entry.name] = mtime = max(entry.mtime, mtime + _APART)
        ctime = previous = 0
        for number, entry in enumerate(entries):
            is_distinct = len(entries) - number <= _NEWEST or entry.ctime - previous >= _SECOND
            least = ctime + _APART * is_distinct
            ctime = self._folder.restamp(entry.name, entry.mode, mtimes[entry.name], least)
            previous = entry.ctime
            self._beat()


def _placing_order(entry: CatalogEntry) -> tuple[object, ...]:
    return (0, entry.name) if entry.kind is FileKind.FOLDER else (1, entry.recency)
