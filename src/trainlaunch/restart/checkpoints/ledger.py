"""Remembers who wrote each file in a host's checkpoint folder, through all attempts."""

import os
from collections.abc import Mapping
from dataclasses import replace

from trainlaunch.restart.checkpoints.catalog import CatalogEntry, FileKind
from trainlaunch.restart.checkpoints.folder import Folder, Heartbeat, Stamp


class Ledger:
    """Finds what an attempt wrote by comparing the folder before and after the attempt."""

    def __init__(self, host: str, folder: Folder) -> None:
        self.host = host
        self.folder = folder
        self.entries: dict[str, CatalogEntry] = {}
        self.stamps: dict[str, Stamp] = {}
        self._deletions: dict[str, CatalogEntry] = {}
        self._unreadable: OSError | None = None

    def note_start(self) -> None:
        """List the folder. An error is kept for later, as a job that never restarts can go on."""
        try:
            self.take_stock(0, lambda: None)
        except OSError as error:
            self._unreadable = error

    def take_stock(self, attempt: int, beat: Heartbeat) -> list[CatalogEntry]:
        """Return this host's listing after `attempt`, which is 0 at the job's start."""
        if self._unreadable:
            raise self._unreadable
        stamps, entries = self.folder.scan(beat, at_start=not attempt), {}
        # For each folder, this holds the latest ctime of what the attempt changed in it.
        newest: dict[str, int] = {}
        untouched = {(stamp, stamp.ctime): name for name, stamp in self.stamps.items()}
        for name, stamp in reversed(stamps.items()):
            entry = self._entry(name, stamp, attempt, newest.get(name))
            # Renaming a folder leaves the ctimes of its contents as they were.
            if name not in self.stamps and (was := untouched.get((stamp, stamp.ctime))):
                moved = self.entries[was]
                entry = replace(entry, ctime=moved.ctime, changed=moved.changed)
            entries[name] = entry
            if entry.changed == attempt:
                parent = os.path.dirname(name)
                newest[parent] = max(newest.get(parent, 0), entry.ctime)
        for name, old in self.stamps.items():
            if name not in stamps or stamps[name].kind is not old.kind:
                self._deletions[name] = CatalogEntry(name, FileKind.DELETED, self.host, attempt)
        self.entries, self.stamps = entries, stamps
        return [*entries.values(), *self._deletions.values()]

    def owns(self, name: str) -> bool:
        return name in self.entries and self.entries[name].belongs_to(self.host)

    def adopt(self, view: Mapping[str, CatalogEntry], beat: Heartbeat) -> None:
        """Note that the folder now shows `view`, so our copies are not taken for the script's."""
        self.entries = {
            name: self.entries[name] if self.owns(name) else view[name] for name in view
        }
        self.stamps = {name: s for name, s in self.folder.scan(beat).items() if name in view}

    def _entry(
        self, name: str, stamp: Stamp, attempt: int, newest_inside: int | None
    ) -> CatalogEntry:
        """Return the entry for a name that has this stamp after `attempt`."""
        assert stamp.kind
        before = self.stamps.get(name)
        old = self.entries[name] if before and before.kind is stamp.kind else None
        if old and before and before == stamp and before.ctime == stamp.ctime:
            return replace(old, size=stamp.size)
        new = CatalogEntry(name, stamp.kind, self.host if attempt else "", attempt)
        if stamp.kind is FileKind.FOLDER:
            new = old or new
            # If the two times are equal, the last change added or removed a name. That name may
            # have been one of SageMaker's markers, so the folder counts as no newer than the last
            # thing that the script changed in it.
            if stamp.mtime == stamp.ctime and stamp.size:
                if old and not newest_inside:
                    return replace(old, size=stamp.size)
                moment = min(stamp.mtime, newest_inside or stamp.mtime)
                stamp = replace(stamp, mtime=moment, ctime=moment)
        elif old and before == stamp and not self.owns(name):
            new = old  # A copy that only got a hard link or another mode is still a copy.
        else:
            was_copy = before and self.entries[name].writer not in ("", self.host)
            target, from_root = (
                self.folder.read_link(name) if new.kind is FileKind.LINK else ("", False)
            )
            new = replace(new, target=target, from_root=from_root, over_copy=bool(was_copy))
        new = replace(new, size=stamp.size, mode=stamp.mode)
        return replace(new, mtime=stamp.mtime, ctime=stamp.ctime, changed=attempt)
