"""Works out from every host's listing what one shared disk would show. It does no I/O."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum

_NUMBER = re.compile(r"[0-9]+")


class CannotShare(Exception):
    """The hosts cannot be given the same checkpoints. The text says why, and what to do."""


class FileKind(Enum):
    FILE = "file"
    LINK = "link"
    FOLDER = "folder"
    DELETED = "deleted"


@dataclass(frozen=True, slots=True)
class CatalogEntry:
    """One name in a host's checkpoint folder. A copy keeps the entry of its original."""

    name: str
    kind: FileKind
    # The host and the attempt that wrote it. Both are empty if it was there at the job's start.
    writer: str = ""
    written: int = 0
    # The size of a folder is the number of names in it.
    size: int = 0
    mode: int = 0
    mtime: int = 0
    ctime: int = 0
    # The attempt that last changed the ctime, which a new hard link or mode does without a write.
    changed: int = 0
    # A link's target. With `from_root`, each host puts the path of its checkpoint folder before it.
    target: str = ""
    from_root: bool = False
    # True if the writer overwrote its copy of another host's file.
    over_copy: bool = False

    @property
    def version(self) -> tuple[object, ...]:
        return self.kind, self.writer, self.written, self.size, self.target

    @property
    def recency(self) -> tuple[int, int, int, str]:
        """Return a key that sorts by ctime, and in a tie puts `step-10` after `step-9`.

        The attempt comes first, because that order holds even if the hosts' clocks differ.
        """
        return self.changed, self.ctime, len(self.name), self.name

    def belongs_to(self, host: str) -> bool:
        return self.writer == host and self.kind is not FileKind.FOLDER


def parents(name: str) -> Iterator[str]:
    """Yield the folders above `name`, the nearest first, without the checkpoint folder itself."""
    while name := name.rpartition("/")[0]:
        yield name


class Catalog:
    """Merges all hosts' listings, and raises CannotShare if they do not fit into one folder."""

    def __init__(self, listings: Mapping[str, Collection[CatalogEntry]]) -> None:
        # `shared` is what every host must end up with. `sources` names a host that has each file.
        self.shared: dict[str, CatalogEntry] = {}
        self.sources: dict[str, str] = {}
        # For each name, this holds the entries of the hosts that wrote a file or a link there.
        self.originals: dict[str, list[CatalogEntry]] = defaultdict(list)
        self._deleted: dict[str, int] = defaultdict(int)
        self._folders: dict[str, list[CatalogEntry]] = defaultdict(list)
        files: dict[str, dict[str, CatalogEntry]] = defaultdict(dict)
        for host, listing in listings.items():
            for entry in listing:
                if entry.kind is FileKind.DELETED:
                    self._deleted[entry.name] = max(self._deleted[entry.name], entry.written)
                elif entry.kind is FileKind.FOLDER:
                    self._folders[entry.name].append(entry)
                else:
                    files[entry.name][host] = entry
                    if entry.belongs_to(host):
                        self.originals[entry.name].append(entry)
        for name, holders in files.items():
            self._merge_file(name, holders)
        self._merge_folders()
        self._check_leftovers()

    def check_differing(self, name: str) -> None:
        """Hosts may each write a file of their own under one name, but not replace another's."""
        originals = self.originals[name]
        if any(entry.over_copy or not self._is_live(entry) for entry in originals):
            hosts = " and ".join(entry.writer for entry in originals)
            raise CannotShare(
                f"{name!r} differs on {hosts}, as one host has changed its copy of another's "
                "file. Let one rank write each name"
            )

    def _is_live(self, entry: CatalogEntry) -> bool:
        return entry.written >= self._deleted.get(entry.name, 0)

    def _merge_file(self, name: str, holders: Mapping[str, CatalogEntry]) -> None:
        if live := {host: entry for host, entry in holders.items() if self._is_live(entry)}:
            source = max(live, key=lambda host: (live[host].written, live[host].recency))
            alike = [entry for entry in live.values() if entry.version == live[source].version]
            self.shared[name], self.sources[name] = _latest(alike), source

    def _merge_folders(self) -> None:
        """Keep each folder that holds a shared file, or that a host's script has left empty."""
        files = self.shared.keys() | self.originals.keys()
        empty = {
            name
            for name, entries in self._folders.items()
            if any(not entry.size and self._is_live(entry) for entry in entries)
        }
        for name in files & (empty | _all_parents(files | empty)):
            raise CannotShare(
                f"{name!r} is a file on one host and a folder on another. Use different names"
            )
        for name in empty | _all_parents(self.shared.keys() | empty):
            self.shared[name] = _latest(self._folders[name])

    def _check_leftovers(self) -> None:
        """Refuse if a deleted file could pass for the newest checkpoint.

        We never remove a host's own file, so it stays there even if another host deleted its copy.
        """
        groups: dict[tuple[str, str | FileKind], list[CatalogEntry]] = defaultdict(list)
        for entry in sorted(self.shared.values(), key=lambda entry: entry.recency, reverse=True):
            groups[_series(entry)].append(entry)
            groups[os.path.dirname(entry.name), entry.kind].append(entry)

        def is_superseded(old: CatalogEntry) -> bool:
            # If the file is in no series, a script could choose it only by its time.
            rivals = groups[_series(old)] or groups[os.path.dirname(old.name), old.kind]
            return any(_is_later(entry, old) for entry in rivals)

        for name in self.originals.keys() - self.shared.keys():
            original = _latest(self.originals[name])
            folders = [_latest(self._folders[parent]) for parent in parents(name)]
            if not any(map(is_superseded, (*folders, original))):
                raise CannotShare(
                    f"{original.writer} wrote {name!r} and another host deleted its copy, so "
                    f"{original.writer} alone could take it for the newest checkpoint. Let each "
                    "rank delete what it wrote"
                )


def _all_parents(names: Iterable[str]) -> set[str]:
    return {parent for name in names for parent in parents(name)}


def _latest(entries: Collection[CatalogEntry]) -> CatalogEntry:
    latest = max(entries, key=lambda entry: entry.recency)
    return replace(latest, mtime=max(e.mtime for e in entries if e.changed == latest.changed))


def _series(entry: CatalogEntry) -> tuple[str, str]:
    """Names in one folder that differ only in their numbers are one series."""
    return os.path.dirname(entry.name), _NUMBER.sub("0", os.path.basename(entry.name))


def _numbers(entry: CatalogEntry) -> list[int]:
    return [int(number) for number in _NUMBER.findall(entry.name)]


def _is_later(entry: CatalogEntry, old: CatalogEntry) -> bool:
    has_lower_number = _series(entry) == _series(old) and _numbers(entry) <= _numbers(old)
    return entry.mtime > old.mtime and entry.recency > old.recency and not has_lower_number
