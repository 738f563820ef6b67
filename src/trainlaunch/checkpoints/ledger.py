"""Who wrote each file in a host's checkpoint folder, and what follows from that. It does no I/O."""

import stat
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum


@dataclass(frozen=True, slots=True)
class Stamp:
    """What `lstat` says. Two of them are equal if a write could not have come between."""

    inode: int
    size: int
    mtime: int
    kind: int
    # These also change with a new link, owner or mode.
    ctime: int = field(default=0, compare=False)
    permissions: int = field(default=0, compare=False)


@dataclass
class Scan:
    """A checkpoint folder at one moment, by the names below it. Its own is ""."""

    files: dict[str, Stamp] = field(default_factory=dict)
    folders: dict[str, Stamp] = field(default_factory=dict)
    unreadable: set[str] = field(default_factory=set)


class Kind(Enum):
    WHOLE = "whole"
    UNFINISHED = "unfinished"
    SPECIAL = "special"
    UNREADABLE = "unreadable"
    # One that holds a file which the host wrote.
    FOLDER = "folder"
    # It was there at the job's start.
    DELETED = "deleted"


@dataclass(frozen=True, slots=True)
class Entry:
    """What one host has done to one name."""

    host: str
    name: str
    kind: Kind
    size: int = 0
    mtime: int = 0
    permissions: int = 0
    # In which it was written. It tells apart versions that have the same size and time.
    attempt: int = 0


class Why(Enum):
    """Why a file is left out, in the words of the log."""

    UNFINISHED = "they were open for writing when their process died"
    SPECIAL = "they are not regular files"
    UNREADABLE = "they cannot be read"
    CONTESTED = "several hosts wrote them"
    BLOCKED = "a file and a folder would have the same name here"


@dataclass
class Changes:
    """What one host is to do to its folder."""

    wanted: dict[str, Entry] = field(default_factory=dict)
    # Copies whose originals are gone.
    obsolete: list[str] = field(default_factory=list)
    # Each with the latest time that it has on any host.
    folders: dict[str, Entry] = field(default_factory=dict)
    left_out: dict[Why, list[str]] = field(default_factory=lambda: defaultdict(list))


def parents(name: str) -> Iterator[str]:
    """From the nearest up, without the checkpoint folder itself."""
    while name := name.rpartition("/")[0]:
        yield name


class Ledger:
    """One host's files, through all attempts. Each is its own, a copy, or from the job's start."""

    def __init__(self, host: str, start: Scan) -> None:
        self.host = host
        self.scan = start
        self._sizes_at_start = {name: stamp.size for name, stamp in start.files.items()}
        # A file that is as it was at the start has none.
        self._origins: dict[str, Entry] = {}

    def take_stock(
        self, scan: Scan, attempt: int, unfinished: Collection[str], touched: Collection[str] | None
    ) -> None:
        """Note what `attempt` did. `touched` are the files that it wrote to, if that is known."""
        origins = {}
        for name, stamp in scan.files.items():
            old = self.scan.files.get(name)
            if old == stamp and (
                old.ctime == stamp.ctime or (touched is not None and name not in touched)
            ):
                if name in self._origins:
                    origins[name] = self._origins[name]
                continue
            if not stat.S_ISREG(stamp.kind):
                kind = Kind.SPECIAL
            elif name in scan.unreadable:
                kind = Kind.UNREADABLE
            else:
                kind = Kind.UNFINISHED if name in unfinished else Kind.WHOLE
            origins[name] = replace(self._entry(name, kind, stamp), attempt=attempt)
        self.scan, self._origins = scan, origins

    def entries(self) -> list[Entry]:
        """What this host tells the others. Its copies are no part of it."""
        scan = self.scan
        own = [entry for entry in self._origins.values() if entry.host == self.host]
        folders = {parent for entry in own for parent in parents(entry.name)}
        return [
            *own,
            *(self._entry(name, Kind.FOLDER, scan.folders[name]) for name in folders),
            *(
                Entry(self.host, name, Kind.DELETED, size)
                for name, size in self._sizes_at_start.items()
                if name not in scan.files
            ),
        ]

    def changes(self, catalog: Iterable[Entry]) -> Changes:
        """`catalog` must have the entries of every host, or originals would seem to be gone."""
        changes, deleted = Changes(), set()
        written: dict[str, list[Entry]] = defaultdict(list)
        for entry in sorted(catalog, key=lambda entry: entry.mtime):
            if entry.kind is Kind.FOLDER:
                changes.folders[entry.name] = entry
            elif entry.kind is Kind.DELETED:
                deleted.add((entry.name, entry.size))
            else:
                written[entry.name].append(entry)
        for name, (entry, *others) in written.items():
            if others:
                changes.left_out[Why.CONTESTED].append(name)
            elif entry.kind is not Kind.WHOLE:
                changes.left_out[Why[entry.kind.name]].append(name)
            elif entry.host != self.host and self._origins.get(name) != entry:
                changes.wanted[name] = entry
        changes.obsolete = [
            name
            for name, stamp in self.scan.files.items()
            if name not in written
            and stat.S_ISREG(stamp.kind)
            and not self._is_own(name)
            and (name in self._origins or (name, stamp.size) in deleted)
        ]
        for name in self._blocked(changes.wanted, changes.obsolete):
            del changes.wanted[name]
            changes.left_out[Why.BLOCKED].append(name)
        return changes

    def note_copy(self, entry: Entry, stamp: Stamp) -> None:
        self.scan.files[entry.name], self._origins[entry.name] = stamp, entry

    def note_removal(self, name: str) -> None:
        del self.scan.files[name]
        self._origins.pop(name, None)

    def _is_own(self, name: str) -> bool:
        return name in self._origins and self._origins[name].host == self.host

    def _entry(self, name: str, kind: Kind, stamp: Stamp) -> Entry:
        return Entry(self.host, name, kind, stamp.size, stamp.mtime, stamp.permissions)

    def _blocked(self, wanted: Mapping[str, Entry], obsolete: Collection[str]) -> list[str]:
        here = self.scan.files
        files = (here.keys() - obsolete) | wanted.keys()
        emptied = {parent for name in obsolete for parent in parents(name)}
        kept = self.scan.folders.keys() - emptied
        folders = kept | {parent for name in files | kept for parent in parents(name)}
        return [
            name
            for name in wanted
            if name in folders
            or not files.isdisjoint(parents(name))
            or (name in here and (self._is_own(name) or not stat.S_ISREG(here[name].kind)))
        ]
