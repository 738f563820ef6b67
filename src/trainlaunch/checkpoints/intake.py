"""Takes in one host's copies. None gets its name until all are there and verified."""

import hashlib
import os
import secrets
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from trainlaunch.checkpoints.folder import OURS, CannotShare, Folder, require_unchanged, stamp_of
from trainlaunch.checkpoints.ledger import Changes, Entry, Ledger, parents
from trainlaunch.job.text import readable_size

# A draft without a name is never uploaded and never left behind, but it holds a descriptor. The
# largest files get these, and the others a hidden name.
_MOST_NAMELESS = 256


@dataclass
class Draft:
    """A copy that does not have its name yet."""

    entry: Entry
    # Where it lies, and under which name if it has one.
    folder: str
    name: str = ""
    descriptor: int = -1
    size: int = 0


class Intake:
    def __init__(self, folder: Folder, ledger: Ledger, changes: Changes) -> None:
        self._folder = folder
        self._ledger = ledger
        self._changes = changes
        self._obsolete = list(changes.obsolete)
        self._awaited = dict(changes.wanted)
        by_size = sorted(changes.wanted.values(), key=lambda entry: entry.size)
        self._nameless = {entry.name for entry in by_size[-_MOST_NAMELESS:]}
        self._drafts: list[Draft] = []
        self._current: Draft | None = None
        self._hash = hashlib.sha256()
        self._committed = False

    def make_room(self, pulse: Callable[[], None]) -> None:
        """Obsolete copies go now only if the new ones need their space, and then fit."""
        if not self._awaited:
            return
        self._folder.root.mkdir(parents=True, exist_ok=True)
        disk, files = os.statvfs(self._folder.root), self._ledger.scan.files
        block = disk.f_frsize or 1
        free = disk.f_bavail * block
        needed = sum(-(-entry.size // block) * block for entry in self._awaited.values())
        if needed > free + sum(files[name].size for name in self._obsolete):
            raise CannotShare(
                f"The copies do not fit on {self._ledger.host}: they need {readable_size(needed)}, "
                f"and {readable_size(free)} is free. Give the job a larger volume, or keep fewer "
                "checkpoints"
            )
        if needed > free:
            self._remove_obsolete(pulse)

    def begin(self, name: str) -> None:
        if self._current or name not in self._awaited:
            raise CannotShare(f"{self._ledger.host} was sent {name!r}, which it had not asked for")
        # As near to its place as may be, as that could be on another file system.
        folder = next(filter(self._is_lasting_folder, parents(name)), "")
        self._current = draft = Draft(self._awaited.pop(name), folder)
        self._drafts.append(draft)
        self._hash = hashlib.sha256()
        with self._folder.enter(folder) as parent:
            if name in self._nameless:
                with suppress(OSError):
                    draft.descriptor = os.open(
                        ".", os.O_TMPFILE | os.O_WRONLY, 0o600, dir_fd=parent
                    )
            if draft.descriptor < 0:
                draft.name = OURS + secrets.token_hex(8)
                flags = os.O_CREAT | os.O_EXCL | os.O_WRONLY
                draft.descriptor = os.open(draft.name, flags, 0o600, dir_fd=parent)

    def write(self, chunk: bytes) -> None:
        draft = self._current
        if not draft or draft.size + len(chunk) > draft.entry.size:
            raise CannotShare(f"{self._ledger.host} was sent more than it had asked for")
        draft.size += len(chunk)
        self._hash.update(chunk)
        rest = memoryview(chunk)
        while rest:
            rest = rest[os.write(draft.descriptor, rest) :]

    def end(self, digest: str) -> None:
        draft, self._current = self._current, None
        if not draft or (draft.size, self._hash.hexdigest()) != (draft.entry.size, digest):
            what = repr(draft.entry.name) if draft else "A file"
            raise CannotShare(f"{what} was damaged on its way to {self._ledger.host}")
        os.fchmod(draft.descriptor, draft.entry.permissions)
        os.utime(draft.descriptor, ns=(draft.entry.mtime, draft.entry.mtime))
        if draft.name:
            _close(draft)

    def require_all(self) -> None:
        if self._awaited or self._current:
            raise CannotShare(f"Not all of the copies reached {self._ledger.host}")

    def commit(self, pulse: Callable[[], None]) -> None:
        self.require_all()
        self._remove_obsolete(pulse)
        self._committed = True
        # The oldest first, so that a file which marks a checkpoint as complete comes last.
        for draft in sorted(self._drafts, key=lambda draft: draft.entry.mtime):
            self._place(draft)
            pulse()

    def close(self) -> None:
        for draft in self._drafts:
            with suppress(OSError):
                _close(draft)
            if draft.name:
                with suppress(OSError), self._folder.enter(draft.folder) as parent:
                    os.unlink(draft.name, dir_fd=parent)
        self._date_folders()

    def _is_lasting_folder(self, name: str) -> bool:
        return name in self._ledger.scan.folders and (self._folder.root / name).is_dir()

    def _remove_obsolete(self, pulse: Callable[[], None]) -> None:
        while self._obsolete:
            name = self._obsolete.pop()
            self._folder.remove(name, self._ledger.scan.files[name])
            self._ledger.note_removal(name)
            pulse()

    def _place(self, draft: Draft) -> None:
        entry = draft.entry
        folder, base = os.path.split(entry.name)
        stale = self._ledger.scan.files.get(entry.name)
        with ExitStack() as stack:
            parent = stack.enter_context(self._folder.enter(folder, make=self._changes.folders))
            require_unchanged(parent, entry.name, stale)
            if not draft.name:
                # A link replaces nothing, so to do that it needs another name for a moment.
                draft.folder, draft.name = folder, OURS + secrets.token_hex(8) if stale else ""
                os.link(f"/proc/self/fd/{draft.descriptor}", draft.name or base, dst_dir_fd=parent)
                _close(draft)
            if draft.name:
                source = stack.enter_context(self._folder.enter(draft.folder))
                os.rename(draft.name, base, src_dir_fd=source, dst_dir_fd=parent)
                draft.name = ""
            self._ledger.note_copy(entry, stamp_of(os.lstat(base, dir_fd=parent)))

    def _date_folders(self) -> None:
        """Scripts pick the latest checkpoint by its time, so our own work must not show in it."""
        changes = self._changes
        known = (self._ledger.scan.folders, changes.folders if self._committed else {})
        for name in {p for file in (*changes.wanted, *changes.obsolete) for p in parents(file)}:
            if times := [folders[name].mtime for folders in known if name in folders]:
                with suppress(OSError), self._folder.enter(name) as descriptor:
                    os.utime(descriptor, ns=(max(times), max(times)))


def _close(draft: Draft) -> None:
    descriptor, draft.descriptor = draft.descriptor, -1
    if descriptor >= 0:
        os.close(descriptor)
