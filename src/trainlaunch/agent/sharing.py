"""This host's part in sharing checkpoints. Trouble here never fails a job."""

import asyncio
import logging
import secrets
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trainlaunch.background import in_background
from trainlaunch.checkpoints.exchange import Exchange
from trainlaunch.checkpoints.folder import CannotShare, Folder
from trainlaunch.checkpoints.ledger import Changes, Ledger
from trainlaunch.checkpoints.link import Link
from trainlaunch.checkpoints.writes import Writes
from trainlaunch.coordinator.messages import Facts
from trainlaunch.coordinator.transport.channel import Channel
from trainlaunch.diagnose.wording import name_hosts
from trainlaunch.inrank import unfinished
from trainlaunch.job.job import Job
from trainlaunch.job.text import readable_size
from trainlaunch.process import kills
from trainlaunch.runners.plan import Plan, Variable

log = logging.getLogger("trainlaunch")

# The facts of a MEET step: the leader's ticket for side links and its name for the round.
_TICKET, _ROUND, _PRESENT = "ticket", "round", "present"
# A disk may stall for longer than a short `host_timeout`.
_LEAST_PATIENCE = 30.0
# After a stop, for the drafts to be removed.
_TIDY_TIMEOUT = 5.0
_MOST_NAMED = 20


class Sharing:
    """Made only for a job of several hosts that may restart."""

    def __init__(self, job: Job, channel: Channel, scratch: Path) -> None:
        self._job = job
        self._channel = channel
        self._folder = Folder.of(job)
        self._sentinels = scratch.resolve() / "sentinels"
        self._leads = job.host == job.peers[0]
        self._patience = max(job.settings.host_timeout, _LEAST_PATIENCE)
        self._ledger: Ledger | None = None
        self._writes: Writes | None = None
        # Why this host no longer knows who wrote its files.
        self._trouble = ""

    def with_sentinels(self, plan: Plan) -> Plan:
        variable = Variable(str(self._sentinels), "to tell which checkpoints are unfinished")
        return replace(plan, env={**plan.env, unfinished.VARIABLE: variable})

    async def meet(self, attempt: int) -> dict[str, str]:
        """Call it when the last attempt's processes are gone. Return facts for `share`."""
        try:
            await in_background(lambda: self._take_stock(attempt - 1))
        except OSError as error:
            self._trouble = f"{self._job.host} cannot read its checkpoint folder: {error}"
        if attempt == 1:
            return {}
        if not self._leads:
            return {_PRESENT: "yes"}
        return {_TICKET: self._channel.issue_ticket(), _ROUND: secrets.token_hex(8)}

    async def share(self, facts: Facts) -> None:
        """Share if this is a restart, and then follow the new attempt's writes."""
        leader = facts.get(self._job.peers[0], {})
        # Hosts that restart each by itself get no facts from one another.
        if _TICKET in leader and (len(facts) > 1 or not self._leads):
            start = time.monotonic()
            try:
                changes = await self._exchange(leader[_TICKET], leader[_ROUND])
            except Exception as error:
                log.warning(
                    "Could not share the checkpoints, so the hosts may resume from different "
                    "points. %s.",
                    error if isinstance(error, CannotShare) else repr(error),
                )
            else:
                _tell(changes, time.monotonic() - start)
        self._writes = await in_background(lambda: Writes(self._folder, self._sentinels))
        kills.before_kills.append(self._writes.note_killed)

    def _take_stock(self, attempt: int) -> None:
        ledger, writes, self._writes = self._ledger, self._writes, None
        if writes:
            kills.before_kills.remove(writes.note_killed)
            writes.close()
        if not attempt:
            self._ledger = Ledger(self._job.host, self._folder.scan(tidy=True))
        elif ledger and writes:
            scan = self._folder.scan(ledger.scan.folders)
            ledger.take_stock(scan, attempt, *writes.judge(scan))
            if writes.blind:
                log.warning("Half-written checkpoint files may go unnoticed (%s).", writes.blind)

    async def _exchange(self, ticket: str, name: str) -> Changes | None:
        peers = self._job.peers
        try:
            sockets = await self._channel.side_links(ticket, self._patience)
        except ConnectionError as error:
            raise CannotShare(str(error)) from None
        links = [Link(host, sockets[host]) for host in peers if host in sockets]
        if self._trouble or not self._ledger:
            for link in links:
                link.fail(self._trouble)
                link.close()
            raise CannotShare(self._trouble)
        work = in_background(Exchange(self._folder, self._ledger, peers, links, name).run)
        try:
            return await asyncio.shield(work)
        except asyncio.CancelledError:
            for link in links:
                link.interrupt()
            work.add_done_callback(lambda done: done.exception())
            await asyncio.wait([work], timeout=_TIDY_TIMEOUT)
            raise


def _tell(changes: Changes | None, seconds: float) -> None:
    if changes is None:
        log.info("The checkpoint folder is shared with another host, so nothing is copied here.")
        return
    if copies := changes.wanted.values():
        log.info(
            "Got %d checkpoint file(s) from %s: %s in %.1f s.",
            len(copies),
            name_hosts(sorted({entry.host for entry in copies})),
            readable_size(sum(entry.size for entry in copies)),
            seconds,
        )
    if changes.obsolete:
        log.info("Removed checkpoint files that another host deleted: %s.", _list(changes.obsolete))
    for why, names in changes.left_out.items():
        log.warning("These checkpoint files are not shared, as %s: %s.", why.value, _list(names))


def _list(names: Sequence[str]) -> str:
    shown = [name if name.isprintable() else ascii(name) for name in sorted(names)]
    return name_hosts(shown, most=_MOST_NAMED)
