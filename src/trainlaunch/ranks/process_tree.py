"""All that runs below one keeper: the entry point, the ranks that it starts, and their helpers.

The entry point is usually one rank. But it may be a shell or a launcher such as torchrun, and then
the ranks are among its descendants. We call those nested ranks. A process is a rank if it joins a
process group, or if a launcher has started it to join one. Any other Python is a helper.
"""

import asyncio
import math
import signal
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

import psutil

from trainlaunch.background import all_of, any_of
from trainlaunch.diagnose import exceptions
from trainlaunch.diagnose.evidence import Registration
from trainlaunch.diagnose.native import complaint_of
from trainlaunch.probe.link import FORK, RESUME, WORKER
from trainlaunch.process import signals
from trainlaunch.process.keepers import Process
from trainlaunch.process.signals import KillLog
from trainlaunch.ranks.probes import ANSWER_TIMEOUT, ProbeLink
from trainlaunch.ranks.rank import Descendant, Lifecycle, Rank

_DEATH_CHECK = 0.02
# Processes that one parent starts within this many seconds are taken for ranks of one group.
_TOGETHER = 1.0
# A script may start any number of helpers. Only the last few can explain its end.
_MOST_HELPERS = 64


class ProcessTree:
    """Tells from the probes' reports which processes are ranks, and follows each to its exit."""

    def __init__(
        self, entry: Rank, world_size: int, hosts: int, on_registration: Callable[[], None]
    ) -> None:
        """`world_size` counts the ranks that our own launcher starts, on all hosts."""
        self.entry = entry
        # Our launcher's number for the entry point. `entry.number` may change to the real rank.
        self.slot = entry.number
        # By pid, the Pythons below the entry point that have or had a probe.
        self.descendants: dict[int, Descendant] = {}
        # The live workers of data loaders and pools, and the last few that have crashed.
        self._workers: list[ProbeLink] = []
        self.changed = asyncio.Event()
        # When the tree was killed, its ranks had ended and only their launcher was still running.
        self.only_launcher_was_left = False
        self._world_size = world_size
        self._hosts = hosts
        self._on_registration = on_registration
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def nested(self) -> list[Descendant]:
        """The ranks below the entry point. If it has started its ranks again, only the latest."""
        return self.entry.nested

    @property
    def members(self) -> list[Rank]:
        return [self.entry, *self.descendants.values()]

    @property
    def trainers(self) -> list[Descendant]:
        """The nested ranks. If there are none, the lowest Pythons that we have signalled."""
        signalled = [member for member in self.descendants.values() if member.was_signalled]
        parents = {pid for member in signalled for pid in member.probe.ancestors}
        return self.nested or [member for member in signalled if member.process.pid not in parents]

    @property
    def entry_is_rank(self) -> bool:
        return self.entry.registration is not None and self.entry.registration.size > 1

    @property
    def ranks(self) -> list[Rank]:
        """The ranks to watch and report on.

        An entry point that only starts ranks stands in for them before they start, when it runs on
        after them, and when it fails though none of them did.
        """
        entry, nested = self.entry, [rank for rank in self.nested if rank.is_numbered]
        if self.entry_is_rank:
            return [entry, *nested]
        if entry.running and not entry.crashed.is_set():
            counts = self.launchers or any(rank.running for rank in nested)
        else:
            counts = not entry.status or any(rank.status for rank in nested)
        return [*nested] if nested and counts else [entry]

    @property
    def probes(self) -> list[ProbeLink]:
        return [member.own_probe for member in self.members if member.own_probe]

    @property
    def workers(self) -> list[ProbeLink]:
        return [worker for worker in self._workers if not worker.closed.is_set()]

    @property
    def worker_faults(self) -> dict[int, str]:
        """By pid, what faulthandler has dumped in the workers."""
        return {it.process.pid: it.faults.decode(errors="replace") for it in self._workers}

    @property
    def launchers(self) -> list[ProbeLink]:
        """The live torchrun and DeepSpeed processes that have started nested ranks."""
        above = {
            next((pid for pid in rank.probe.ancestors if self.probe_of(pid)), 0)
            for rank in self.nested
            if rank.registration and rank.registration.launcher in ("torchrun", "DeepSpeed")
        }
        live = (probe for probe in self.probes if not probe.closed.is_set())
        return [probe for probe in live if probe.process.pid in above and not probe.registration]

    @property
    def registrations(self) -> list[Registration]:
        """The ranks' registrations or, until there are any, that of the latest torchrun agent."""
        own = [rank.registration for rank in (self.entry, *self.nested) if rank.registration]
        return (
            own
            or [probe.agent_registration for probe in self.probes if probe.agent_registration][-1:]
        )

    def probe_of(self, pid: int) -> ProbeLink | None:
        if pid in self.descendants:
            return self.descendants[pid].probe
        return self.entry.probes.get(pid)

    def member_of(self, process: psutil.Process) -> Rank:
        """The member for a process. The entry point stands in for any program without a probe."""
        return self.descendants.get(process.pid, self.entry)

    def number_of(self, pid: int) -> int:
        """The rank number under which a process's steps are counted."""
        member = self.descendants.get(pid)
        return member.number if member else self.entry.number

    def admit(self, probe: ProbeLink) -> None:
        """Take in a probe that has just connected."""
        if probe.role in (WORKER, FORK):
            crashed = [it for it in self._workers if it.closed.is_set() and it.faults]
            self._workers = [*crashed[-_MOST_HELPERS:], *self.workers, probe]
            return
        process, own = probe.process, self.entry.process
        # The probe can connect before the keeper has told us the entry point's pid.
        is_entry = process.pid == own.pid or (
            not own.pid and probe.ancestors[:1] == [own.keeper.pid]
        )
        # After an exec the same pid connects again, and the new probe replaces the old.
        if is_entry or probe.is_top_python:
            self.entry.probes[process.pid] = probe
        if not is_entry:
            shared = Process(own.keeper, own.keeper_env, own.link, process.pid, process)
            shared.relays = own.relays
            shared.started.set()
            member = Descendant(self.entry.number, shared, probes={process.pid: probe})
            self.descendants.pop(process.pid, None)
            self.descendants[process.pid] = member
            self._spawn(self._follow(member))
        self._forget_old_helpers()

    def hear(self, probe: ProbeLink) -> None:
        """React to a probe's report of a registration, or of its script's end."""
        member = self.member_of(probe.process)
        if probe.script_ended and member.script_ended_at == math.inf:
            member.note_script_end()
            self._spawn(self._let_exit(member, probe))
        self._find_ranks()

    def note_reaped(self, pid: int, status: int) -> None:
        """Take a parent's report of its child's exit status."""
        if member := self.descendants.get(pid):
            member.note_exit(status)
        if status and any(pid in rank.probe.lineage for rank in self.nested):
            # A launcher now kills its other ranks, so their deaths must not count as failures.
            for rank in (self.entry, *self.nested):
                if rank.running:
                    rank.advance(Lifecycle.PEER_FAILED)

    async def settle(self) -> None:
        """Wait until the status is known of every descendant that has died."""
        dead = (m for m in self.descendants.values() if not signals.is_alive(m.probe.process))
        await all_of(*(member.ended for member in dead))

    def kill(self, kills: KillLog, why: str) -> None:
        """Send SIGKILL to the entry point and its ranks, unless the entry point has ended."""
        if not self.entry.ended.is_set():
            running = [rank for rank in self.nested if rank.running]
            # A launcher may still be waiting for other hosts, which is no fault of the script's.
            self.only_launcher_was_left = bool(self.launchers and self.nested and not running)
            # The entry point dies first, so that no shell goes on to its next line.
            if self.entry.running or not running:
                self.entry.kill(kills, why, routine=bool(running) and not self.entry_is_rank)
            for rank in running:
                rank.kill(kills, why)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def look_for_exceptions(
        self, ranks: Iterable[Rank], timeout: float = ANSWER_TIMEOUT
    ) -> None:
        """Refresh these ranks' stacks, and note the exceptions that they are still handling."""
        await asyncio.gather(*(rank.ask_for_exception(timeout) for rank in ranks))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _let_exit(self, member: Rank, probe: ProbeLink) -> None:
        """Collect what this process's exit could destroy, and then tell its probe to go on.

        When a rank exits with an error, its launcher kills the other ranks. If the error is only
        that it lost a peer, that peer may still be handling the real exception, so we ask first.
        """
        if self.nested and probe.crash and complaint_of(exceptions.trigger(probe.crash)):
            await self.look_for_exceptions(r for r in self.ranks if r.state is Lifecycle.RUNNING)
        if probe.crash:
            member.crashed.set()
        # Under check_order its peers raise too, and we want all their reports.
        if probe.crash and probe.crash.refusal:
            peers = (rank.crashed for rank in self.nested if rank.running)
            await all_of(*peers, timeout=ANSWER_TIMEOUT)
        probe.order(RESUME)

    async def _follow(self, member: Descendant) -> None:
        """Wait for a descendant to die, and find its exit status.

        Only a parent can wait for a process. So we take the status from the parent's probe or from
        the zombie, and failing that infer it from what the process itself has reported.
        """
        probe, exited = member.probe, member.process.exited
        await any_of(probe.closed, exited)
        while not exited.is_set() and signals.is_alive(probe.process):
            await any_of(exited, timeout=_DEATH_CHECK)
        member.note_script_end()
        if parent := self.probe_of(probe.ancestors[0]):
            if (status := signals.status_of_zombie(probe.process)) is not None:
                member.note_exit(status)
            await any_of(exited, parent.closed, timeout=ANSWER_TIMEOUT)
        await any_of(probe.closed, timeout=ANSWER_TIMEOUT)
        if member.signal_of_fault:
            member.note_exit(-member.signal_of_fault)
        elif member.state is Lifecycle.KILLED:
            member.note_exit(-signal.SIGKILL)
        elif member.was_signalled and not probe.script_ended:
            member.note_exit(-signal.SIGTERM)
        elif probe.crash and probe.crash.kind == "KeyboardInterrupt":
            member.note_exit(-signal.SIGINT)
        else:
            status = probe.exit_call.status if probe.exit_call else int(probe.failing)
            member.note_exit(status, known=bool(status))
        member.ended.set()
        self.changed.set()

    def _find_ranks(self) -> None:
        """Work out anew which descendants are ranks. Restarted ranks replace the ended ones."""
        ranks: list[Descendant] = []
        for member in self.descendants.values():
            if self._is_rank(member.probe) or self._failed_before_joining(member.probe):
                if any(_is_replaced(rank, member) for rank in ranks):
                    ranks = [rank for rank in ranks if not rank.ended_before(member)]
                ranks.append(member)
        self.entry.nested = ranks
        for rank in ranks:
            rank.nested = [other for other in ranks if rank.process.pid in other.probe.ancestors]
        self._number()
        self.changed.set()
        self._on_registration()

    def _is_rank(self, probe: ProbeLink) -> bool:
        registration = probe.registration
        above = filter(None, (p.registration for p in map(self.probe_of, probe.ancestors) if p))
        if not (parent := next((c for c in above if c.size > 1), None)):
            return probe.has_local_rank or bool(registration and registration.size > 1)
        # Below a rank, a process is a rank only if it has another place in the same group. A rank's
        # helpers may form a group of their own, as an inference engine's do.
        if registration:
            return registration.size == parent.size and registration.rank != parent.rank
        return probe.has_local_rank and parent.launcher == "Lightning"

    def _failed_before_joining(self, probe: ProbeLink) -> bool:
        """Whether the process has raised while a sibling waits for it in the rendezvous."""
        return bool(probe.crash and not (probe.registration or probe.is_top_python)) and any(
            other.registration.stage == "waiting"
            and other.ancestors[0] == probe.ancestors[0]
            and abs(other.process.create_time() - probe.process.create_time()) < _TOGETHER
            for other in self.probes
            if other.registration
        )

    def _number(self) -> None:
        """Give each rank its global number. Ignore any group smaller than our launcher's."""
        entry, least = self.entry, max(2, self._world_size)
        # The global rank is the local rank plus this offset, which any rank that has joined
        # reveals. Lightning's first rank has no local rank, and counts as 0.
        offset = 0 if self._hosts == self._world_size == 1 else None
        for rank in (entry, *self.nested):
            if rank.registration:
                rank.number = (
                    rank.registration.rank if rank.registration.size >= least else self.slot
                )
                if rank.registration.size >= least and rank.main_probe:
                    offset = rank.number - (rank.main_probe.local_rank or 0)
        for member in self.nested:
            index = member.probe.local_rank
            member.is_numbered = bool(member.registration) or not (offset is None or index is None)
            if not member.registration and offset is not None and index is not None:
                member.number = offset + index
        if not entry.registration:
            numbers = (rank.number for rank in self.nested if rank.is_numbered)
            entry.number = min(numbers, default=self.slot)

    def _forget_old_helpers(self) -> None:
        over = [m for m in self.descendants.values() if m.ended.is_set() and m not in self.nested]
        for member in over[:-_MOST_HELPERS]:
            del self.descendants[member.process.pid]


def _is_replaced(earlier: Descendant, later: Descendant) -> bool:
    """Whether the later rank has taken the place of the earlier one, after a restart."""
    old, new = earlier.probe, later.probe
    same_index = new.local_rank is not None and new.local_rank == old.local_rank
    same_rank = (
        old.registration and new.registration and old.registration.rank == new.registration.rank
    )
    return earlier.ended_before(later) and bool(same_index or same_rank)
