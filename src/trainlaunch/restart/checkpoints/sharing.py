"""Shares checkpoints with the other hosts before a restart. If that fails, the job ends."""

import asyncio
import logging
import os
import secrets
import socket
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from trainlaunch.background import in_background
from trainlaunch.coordinator.messages import Facts
from trainlaunch.coordinator.transport.channel import Channel
from trainlaunch.coordinator.transport.side_links import LinkClosed, SideLink
from trainlaunch.diagnose.cause import Cause, Failure
from trainlaunch.diagnose.wording import name_hosts
from trainlaunch.job.job import Job
from trainlaunch.job.text import readable_size
from trainlaunch.restart.checkpoints.catalog import CannotShare, CatalogEntry, FileKind
from trainlaunch.restart.checkpoints.exchange import Mirrored, lead, take_part
from trainlaunch.restart.checkpoints.folder import Folder
from trainlaunch.restart.checkpoints.ledger import Ledger

log = logging.getLogger("trainlaunch")

T = TypeVar("T")

# Under these keys the leader sends a ticket, which admits side links, and a name for the round.
_TICKET, _ROUND = "ticket", "round"
# A host is given at least this many seconds, as a disk may stall for longer than `host_timeout`.
_LEAST_TIMEOUT = 30.0
# After a stop or a failure, we wait this long for the temporary files to be removed.
_TIDY_TIMEOUT = 5.0
_MOST_NAMED = 20
_ADVICE = "If no host needs another's files to resume, set share_checkpoints=false."


class Sharing:
    """Only a job of several hosts that may restart has one of these."""

    def __init__(self, job: Job, channel: Channel) -> None:
        self._job = job
        self._channel = channel
        self._ledger = Ledger(job.host, Folder.of(job))
        self._leads = job.host == job.peers[0]
        self._timeout = max(job.settings.host_timeout, _LEAST_TIMEOUT)
        # The names that several hosts each wrote differently, as of the latest restart.
        self._differing: list[str] = []

    async def note_start(self) -> None:
        await in_background(self._ledger.note_start)

    def invite(self) -> dict[str, str]:
        """Return the facts that `share` needs on every host."""
        if not self._leads:
            return {}
        return {_TICKET: self._channel.issue_ticket(), _ROUND: secrets.token_hex(8)}

    async def share(self, attempt: int, facts: Facts) -> None:
        """Run one round. Call this when the processes of `attempt` have ended on all hosts."""
        start, host = time.monotonic(), self._job.host
        try:
            mirrored = await self._exchange(attempt, facts[self._job.peers[0]])
        except (CannotShare, OSError) as error:
            why = f"{error}." if isinstance(error, CannotShare) else f"On {host}: {error}."
            is_secondary = isinstance(error, LinkClosed)
            raise Failure(Cause(why, host, advice=_ADVICE, is_secondary=is_secondary)) from None
        self._differing = mirrored.differing if mirrored else []
        _log_round(mirrored, time.monotonic() - start)

    def explain_unequal(self, first_steps: Collection[int]) -> Cause | None:
        """Return a cause to end the job, if differing files may be why the first steps differ."""
        if not self._differing:
            return None
        headline = (
            f"The ranks resumed at different steps, from {min(first_steps)} to {max(first_steps)}, "
            f"and the hosts each have their own {_list(self._differing)}."
        )
        advice = "Let one rank write each checkpoint file, or put the step in its name."
        return Cause(headline, self._job.host, advice=advice)

    async def _exchange(self, attempt: int, facts: dict[str, str]) -> Mirrored | None:
        host, peers = self._job.host, self._job.peers
        sockets = await self._channel.side_links(facts[_TICKET], self._timeout)
        if self._leads:  # The leader's own folder takes part like any other, over a local link.
            sockets[host], far = socket.socketpair()
            sockets[host].settimeout(self._timeout)
            links = [SideLink(peer, sockets[peer]) for peer in peers]
            leader = SideLink(host, far)
            tasks = [_run(lambda: lead(links), links)]
        else:
            leader, links, tasks = SideLink(peers[0], sockets[peers[0]]), [], []
        marks = [f"{facts[_ROUND]}-{number}" for number in range(peers.index(host) + 1)]
        own = _run(lambda: take_part(self._ledger, attempt, leader, marks), [leader])
        running: list[asyncio.Future[Any]] = [own, *tasks]
        try:
            await asyncio.wait(running, return_when=asyncio.FIRST_EXCEPTION)
        finally:
            for link in (leader, *links):
                link.interrupt()
            await asyncio.wait(running, timeout=_TIDY_TIMEOUT)
            errors = [error for task in running if task.done() and (error := task.exception())]
        if errors:
            # On the leader, a thread that fails closes the other thread's link. Prefer the error
            # that came first to the one about the closed link.
            raise min(reversed(errors), key=lambda error: isinstance(error, LinkClosed))
        return own.result()


def _run(work: Callable[[], T], links: Sequence[SideLink]) -> "asyncio.Future[T]":
    def run() -> T:
        try:
            return work()
        finally:
            for link in links:
                link.close()

    return in_background(run)


def _log_round(mirrored: Mirrored | None, seconds: float) -> None:
    if mirrored is None:
        log.info("The checkpoint folder is shared with another host, so nothing is copied here.")
        return
    if copies := [entry for entry in mirrored.copied if entry.kind is not FileKind.FOLDER]:
        log.info(
            "Got %d checkpoint file(s) from %s: %s in %.1f s.",
            len(copies),
            name_hosts(sorted({entry.writer or "the job's start" for entry in copies})),
            readable_size(sum(entry.size for entry in copies)),
            seconds,
        )
    if mirrored.removed:
        log.info("Removed checkpoint files that another host deleted: %s.", _list(mirrored.removed))
    if outward := [entry.name for entry in copies if _leads_out(entry)]:
        log.warning(
            "These links lead out of the checkpoint folder, and their targets are not copied: %s.",
            _list(outward),
        )
    if mirrored.differing:
        log.warning(
            "Several hosts wrote these checkpoint files, and each keeps its own, though they "
            "differ: %s. If the script resumes from one, let a single rank write it.",
            _list(mirrored.differing),
        )


def _leads_out(entry: CatalogEntry) -> bool:
    start = "." if entry.from_root else os.path.dirname(entry.name)
    target = entry.target.lstrip("/") if entry.from_root else entry.target
    return os.path.normpath(os.path.join(start, target)).split("/")[0] in ("", "..")


def _list(names: Sequence[str]) -> str:
    shown = [name if name.isprintable() else ascii(name) for name in sorted(names)]
    return name_hosts(shown, most=_MOST_NAMED)
