"""One round of sharing. The hosts take turns, and all that they send goes by way of the leader.

1. Each puts a mark in its folder. One that sees an earlier host's mark takes no further part.
2. Each lists what it wrote, and gets the catalog of all lists.
3. Each says which files it wants.
4. One host after another sends its files. The leader passes each piece on as it comes.
5. When all have everything, they give the copies their names.

A failure before the last of these ends the round for all.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import chain
from pathlib import Path

from trainlaunch.checkpoints.folder import OURS, CannotShare, Folder
from trainlaunch.checkpoints.intake import Intake
from trainlaunch.checkpoints.ledger import Changes, Entry, Kind, Ledger
from trainlaunch.checkpoints.link import (
    CHUNK_SIZE,
    Digest,
    File,
    Link,
    Next,
    Offer,
    Role,
    Want,
    frame,
)

Piece = File | bytes | Digest


class Exchange:
    """One host's part. The leader has a link to every other host, and each of those one to it."""

    def __init__(
        self, folder: Folder, ledger: Ledger, hosts: Sequence[str], links: Sequence[Link], name: str
    ) -> None:
        """`name` is the same on all hosts, and new for this round."""
        self._folder = folder
        self._ledger = ledger
        self._host = ledger.host
        self._hosts = hosts
        self._links = links
        self._name = name
        self._cleanup = ExitStack()

    def run(self) -> Changes | None:
        """Return what was done here, or None if the folder is one with another host's."""
        try:
            with self._cleanup:
                self._leave_mark()
                return self._lead() if self._host == self._hosts[0] else self._follow(*self._links)
        except (CannotShare, OSError) as error:
            why = f"On {self._host}: {error}" if isinstance(error, OSError) else str(error)
            for link in self._links:
                link.fail(why)
            raise CannotShare(why) from None
        finally:
            for link in self._links:
                link.close()

    def _lead(self) -> Changes | None:
        self._await_all()
        self._release_all()
        catalog, partners = self._ledger.entries(), []
        for link in self._links:
            if link.expect(Role).takes_part:
                partners.append(link)
                catalog += self._checked(link, from_peer=True)
        for link in self._links:
            link.send(Role(link in partners))
        self._links, everyone = partners, self._links
        try:
            return self._distribute(catalog) if partners else None
        finally:
            for link in set(everyone) - set(partners):
                link.close()

    def _distribute(self, catalog: list[Entry]) -> Changes:
        for data in chain(map(frame, catalog), [frame(Next())]):
            for link in self._links:
                link.send_frame(data)
        changes, intake = self._prepare(catalog)
        takers: dict[str, list[Link]] = defaultdict(list)
        for link in self._links:
            for name in {want.name for want in link.receive_list(Want)}:
                takers[name].append(link)
        due: dict[str, list[str]] = defaultdict(list)
        for entry in catalog:
            if entry.kind is Kind.WHOLE and (entry.name in takers or entry.name in changes.wanted):
                due[entry.host].append(entry.name)

        def pass_on(name: str, pieces: Iterable[Piece]) -> None:
            for piece in pieces:
                data = frame(piece) if takers[name] else b""
                for taker in takers[name]:
                    taker.send_frame(data)
                if name in changes.wanted:
                    _take(intake, piece)

        for name in due[self._host]:
            pass_on(name, self._read(name))
        for link in self._links:
            link.send(Offer())
            link.send_list(map(Want, due[link.peer]))
            for name in due[link.peer]:
                pass_on(name, _receive_file(link, name))
        intake.require_all()
        self._release_all()
        self._await_all()
        self._release_all()
        intake.commit(lambda: None)
        self._await_all()
        return changes

    def _follow(self, leader: Link) -> Changes | None:
        leader.send(Next())
        leader.expect(Next)
        earlier = range(self._hosts.index(self._host))
        takes_part = not any(self._mark(index).exists() for index in earlier)
        leader.send(Role(takes_part))
        if takes_part:
            leader.send_list(self._ledger.entries())
        # Also a host that takes no part waits for this, as others may still look for its mark.
        if not (leader.expect(Role).takes_part and takes_part):
            return None
        changes, intake = self._prepare(self._checked(leader, from_peer=False), leader)
        leader.send_list(map(Want, changes.wanted))
        offered = {entry.name for entry in self._ledger.entries() if entry.kind is Kind.WHOLE}
        while not isinstance(item := leader.receive(), Next):
            if isinstance(item, Piece):
                _take(intake, item)
                continue
            names = [want.name for want in leader.receive_list(Want)]
            if not (isinstance(item, Offer) and offered.issuperset(names)):
                raise leader.garbled()
            for name in names:
                for piece in self._read(name):
                    leader.send(piece)
        intake.require_all()
        leader.send(Next())
        leader.expect(Next)
        intake.commit(leader.pulse)
        leader.send(Next())
        return changes

    def _await_all(self) -> None:
        for link in self._links:
            link.expect(Next)

    def _release_all(self) -> None:
        for link in self._links:
            link.send(Next())

    def _mark(self, index: int) -> Path:
        return self._folder.root / f"{OURS}{self._name}-{index}"

    def _leave_mark(self) -> None:
        # Should this fail on a shared folder, every host seems to have written every file there.
        with suppress(OSError):
            mark = self._mark(self._hosts.index(self._host))
            mark.touch(exist_ok=False)
            self._cleanup.callback(mark.unlink, missing_ok=True)

    def _checked(self, link: Link, *, from_peer: bool) -> list[Entry]:
        """A list of entries. `from_peer`: they are all the sender's own."""
        entries, hosts = [], {link.peer} if from_peer else set(self._hosts)
        for entry in link.receive_list(Entry):
            in_range = 0 <= entry.size < 2**63 and abs(entry.mtime) < 2**63
            if not (in_range and 0 <= entry.permissions <= 0o777 and entry.host in hosts):
                raise link.garbled()
            if not self._folder.admits(entry.name):
                raise CannotShare(f"{link.peer} has listed {entry.name!r}, which is out of bounds")
            entries.append(entry)
        return entries

    def _prepare(self, catalog: list[Entry], leader: Link | None = None) -> tuple[Changes, Intake]:
        changes = self._ledger.changes(catalog)
        intake = self._cleanup.enter_context(closing(Intake(self._folder, self._ledger, changes)))
        intake.make_room(leader.pulse if leader else lambda: None)
        return changes, intake

    def _read(self, name: str) -> Iterator[Piece]:
        yield File(name)
        digest = hashlib.sha256()
        for chunk in self._folder.read(name, self._ledger.scan.files[name], CHUNK_SIZE):
            yield chunk
            digest.update(chunk)
        yield Digest(digest.hexdigest())


def _receive_file(link: Link, name: str) -> Iterator[Piece]:
    if link.expect(File).name != name:
        raise link.garbled()
    yield File(name)
    while isinstance(item := link.receive(), bytes):
        yield item
    if not isinstance(item, Digest):
        raise link.garbled()
    yield item


def _take(intake: Intake, piece: Piece) -> None:
    if isinstance(piece, bytes):
        intake.write(piece)
    elif isinstance(piece, File):
        intake.begin(piece.name)
    else:
        intake.end(piece.sha256)
