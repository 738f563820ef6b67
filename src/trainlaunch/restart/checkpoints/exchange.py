"""One round of sharing. Every host runs `take_part`, and the leader also runs `lead` for them all.

1. Each host puts an empty file, its mark, in its folder. A host that sees an earlier host's mark
   shares that host's disk, and takes no further part.
2. Each host lists its folder, and hashes the files whose names another host wrote too.
3. Each host gets the merged list and says which files it lacks. The leader relays those files.
4. When all hosts have everything, they give the copies their real names.

A host that fails just closes its link. The others hear the reason over the control channel.
"""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass

from trainlaunch.coordinator.transport.side_links import CHUNK_SIZE, SideLink
from trainlaunch.restart.checkpoints.catalog import (
    CannotShare,
    Catalog,
    CatalogEntry,
    FileKind,
    parents,
)
from trainlaunch.restart.checkpoints.folder import temporary
from trainlaunch.restart.checkpoints.ledger import Ledger
from trainlaunch.restart.checkpoints.mirror import Mirror


@dataclass(frozen=True)
class Proceed:
    """A host sends this when it has finished a phase, and the leader when all hosts have."""

    takes_part: bool = True


@dataclass(frozen=True)
class Named:
    """Names a file. When the leader relays that file, its bytes and its Digest follow."""

    name: str


@dataclass(frozen=True)
class Digest:
    sha256: str


@dataclass(frozen=True)
class Mirrored:
    """What a round has done on one host."""

    copied: list[CatalogEntry]
    removed: list[str]
    # The names under which hosts keep different files of their own.
    differing: list[str]


def lead(links: Sequence[SideLink]) -> None:
    """Conduct a round. `links` go to all hosts, including the one that leads."""
    _barrier(links)
    partners = {link.peer: link for link in links if link.receive(Proceed).takes_part}
    for link in links:
        link.send(Proceed(link.peer in partners and len(partners) > 1))
    if len(partners) < 2:
        return
    links = list(partners.values())
    catalog = Catalog({link.peer: _listing(link) for link in links})
    differing = _compare(catalog, partners)
    takers: dict[str, list[SideLink]] = defaultdict(list)
    for link in links:
        link.send_list(map(Named, differing))
        link.send_list(catalog.shared.values())
    for link in links:
        for name in {wanted.name for wanted in link.receive_list(Named)}:
            if name not in catalog.sources:
                raise link.garbled()
            takers[name].append(link)
    for name, receivers in takers.items():
        _relay(catalog.shared[name], partners[catalog.sources[name]], receivers)
    for link in links:
        link.send_list(())
    _barrier(links)
    for link in links:
        link.receive(Proceed)


def take_part(
    ledger: Ledger, attempt: int, leader: SideLink, marks: Sequence[str]
) -> Mirrored | None:
    """Do this host's part of a round, and return what changed in its folder.

    Return None if an earlier host has the same disk and acts for both, or if all hosts have one
    disk. `marks` names the marks of the hosts up to this one, and is new for each round.
    """
    if not _is_needed(ledger, leader, marks):
        return None
    leader.send_list(ledger.take_stock(attempt, leader.beat))
    contested = [item.name for item in leader.receive_list(Named)]
    leader.send_list(_digest(ledger, name, leader) for name in contested)
    differing = [item.name for item in leader.receive_list(Named)]
    shared = {entry.name: entry for entry in _listing(leader) if entry.kind is not FileKind.DELETED}
    for name in shared:
        if not ledger.folder.admits(name):
            raise CannotShare(f"{ledger.host} was offered {name!r}, which is out of bounds")
    with closing(Mirror(ledger, shared, leader.beat)) as mirror:
        mirror.make_room()
        awaited = {name for name, entry in mirror.wanted.items() if entry.kind is FileKind.FILE}
        leader.send_list(map(Named, awaited))
        for item in leader.receive_list(Named):
            if item.name in awaited:
                awaited.remove(item.name)
                digest = mirror.write(item.name, leader.receive_bytes(shared[item.name].size))
                if leader.receive(Digest) != Digest(digest):
                    raise CannotShare(f"{item.name!r} was damaged on its way to {ledger.host}")
            else:
                _upload(ledger, item.name, leader)
        if awaited:
            raise leader.garbled()
        leader.send(Proceed())
        leader.receive(Proceed)
        mirror.commit()
    leader.send(Proceed())
    return Mirrored(list(mirror.wanted.values()), mirror.obsolete, differing)


def _barrier(links: Sequence[SideLink]) -> None:
    for link in links:
        link.receive(Proceed)
    for link in links:
        link.send(Proceed())


def _is_needed(ledger: Ledger, leader: SideLink, marks: Sequence[str]) -> bool:
    """Find out from the marks whether this host has a disk that needs copies."""
    *earlier, own = (ledger.folder.root / temporary(mark) for mark in marks)
    with ExitStack() as stack:
        # If this fails on a shared disk, the hosts just seem to have written the same files.
        with suppress(OSError):
            own.touch(exist_ok=False)
            stack.callback(own.unlink, missing_ok=True)
        leader.send(Proceed())
        leader.receive(Proceed)
        leader.send(Proceed(not any(map(os.path.exists, earlier))))
        # The mark stays until this answer, as other hosts may still be looking for it.
        return leader.receive(Proceed).takes_part


def _listing(link: SideLink) -> list[CatalogEntry]:
    """Receive a listing, and refuse one that no real folder could have."""
    entries = list(link.receive_list(CatalogEntry))
    folders = {entry.name for entry in entries if entry.kind is FileKind.FOLDER}
    for entry in entries:
        in_range = 0 <= entry.size < 2**63 and abs(entry.mtime) < 2**63 and 0 <= entry.mode <= 0o777
        has_place = entry.kind is FileKind.DELETED or folders.issuperset(parents(entry.name))
        if not (in_range and has_place) or "\0" in entry.target:
            raise link.garbled()
    return entries


def _compare(catalog: Catalog, links: Mapping[str, SideLink]) -> list[str]:
    """Return the names under which hosts wrote files that differ."""
    asked: dict[str, list[str]] = {host: [] for host in links}
    for name, originals in catalog.originals.items():
        if len(originals) > 1 and name in catalog.shared:
            for original in originals:
                asked[original.writer].append(name)
    for host, link in links.items():
        link.send_list(map(Named, asked[host]))
    digests: dict[str, set[Digest]] = defaultdict(set)
    for host, link in links.items():
        for name, digest in zip(asked[host], list(link.receive_list(Digest)), strict=True):
            digests[name].add(digest)
    differing = [name for name in digests if len(digests[name]) > 1]
    for name in differing:
        catalog.check_differing(name)
    return differing


def _relay(entry: CatalogEntry, source: SideLink, receivers: Sequence[SideLink]) -> None:
    for link in (source, *receivers):
        link.send(Named(entry.name))
    for chunk in source.receive_bytes(entry.size):
        for link in receivers:
            link.send_bytes(chunk)
    digest = source.receive(Digest)
    for link in receivers:
        link.send(digest)


def _upload(ledger: Ledger, name: str, leader: SideLink) -> None:
    digest = hashlib.sha256()
    for chunk in _read(ledger, name, leader):
        leader.send_bytes(chunk)
        digest.update(chunk)
    leader.send(Digest(digest.hexdigest()))


def _digest(ledger: Ledger, name: str, leader: SideLink) -> Digest:
    if (entry := ledger.entries.get(name)) and entry.kind is FileKind.LINK:
        return Digest(hashlib.sha256(ascii((entry.target, entry.from_root)).encode()).hexdigest())
    digest = hashlib.sha256()
    for chunk in _read(ledger, name, leader):
        digest.update(chunk)
        leader.beat()
    return Digest(digest.hexdigest())


def _read(ledger: Ledger, name: str, leader: SideLink) -> Iterator[bytes]:
    stamp = ledger.stamps.get(name)
    if not stamp or stamp.kind is not FileKind.FILE:
        raise leader.garbled()
    with open(ledger.folder.open(name, os.O_RDONLY), "rb") as file:
        left = stamp.size
        while chunk := file.read(min(left, CHUNK_SIZE)):
            left -= len(chunk)
            yield chunk
    ledger.folder.require(name, stamp)
