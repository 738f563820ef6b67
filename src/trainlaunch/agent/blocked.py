"""Finds the ranks that wait for a dead peer. Python runs no handler there, so grace is no use."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass

import psutil

from trainlaunch.agent.halting import Halting
from trainlaunch.agent.reporter import Reporter
from trainlaunch.coordinator.messages import Gone
from trainlaunch.diagnose.activity import Work
from trainlaunch.diagnose.evidence import Snapshot, awaited_function
from trainlaunch.inrank.probe import HISTORY, STACK
from trainlaunch.monitor.blocks import Cleanup, cleanup_in
from trainlaunch.monitor.rank import Rank
from trainlaunch.monitor.watch import Watch
from trainlaunch.process.writing import Kills, is_saving
from trainlaunch.runners.plan import Plan

_ANSWER_TIMEOUT = 1.0
# A rank that stands still for this many looks is blocked.
_BLOCKED_LOOKS, _BLOCKED_INTERVAL = 3, 0.5
# More than a tracker does in a look.
_BUSY_BACKGROUND = 4 * _BLOCKED_INTERVAL


@dataclass(frozen=True)
class BlockedRanks:
    """Kills them, in a launch that a failure has halted."""

    plan: Plan
    watch: Watch
    halting: Halting
    reporter: Reporter
    kills: Kills

    async def kill(self) -> None:
        # At each look since the rank last worked: whether it was spinning.
        still: dict[Rank, list[bool]] = defaultdict(list)
        await self.watch.look()
        while any(rank.running for rank in self.watch.ranks):
            await asyncio.sleep(_BLOCKED_INTERVAL)
            checks = []
            for rank, activity in (await self.watch.look()).items():
                works = activity.work >= Work.BUSY or activity.background > _BUSY_BACKGROUND
                still[rank] = [] if works else [*still[rank], activity.spins][-_BLOCKED_LOOKS:]
                if len(still[rank]) == _BLOCKED_LOOKS:
                    checks.append(self._kill_if_blocked(rank, spins=all(still[rank])))
            await asyncio.gather(*checks)

    async def _kill_if_blocked(self, rank: Rank, *, spins: bool) -> None:
        probe = rank.main_probe
        if not (rank.terminated or rank.held) or any(map(is_saving, rank.processes())):
            return
        snapshot = Snapshot()
        question = HISTORY if probe and probe.pulse.pending else STACK
        if probe and await probe.ask(question, _ANSWER_TIMEOUT):
            snapshot = probe.snapshot
        # MPI has no recorder. A rank that waits in it spins.
        joins_threads = any(frame.file.endswith("/threading.py") for frame in snapshot.stack[-1:])
        # Python's own shutdown, after the script, also keeps the main thread busy at one place.
        in_script = rank.terminated and rank.left_at is None
        in_mpi = self.plan.abilities.waits_in_mpi and (
            in_script or any(map(_has_mpi, rank.processes()))
        )
        if in_mpi and spins and not (snapshot.in_handler or joins_threads):
            rank.kill(self.kills, "it was spinning at one place, as a rank does that waits in MPI")
            return
        cleans_up = not rank.terminated or cleanup_in(snapshot) > Cleanup.NO
        # Outside torch.distributed, an unfinished call may be an asynchronous one, left behind.
        backend = probe.pulse.pending if probe and snapshot.stack and not cleans_up else ""
        stood_still = snapshot.stack == rank.stack_when_signalled
        if awaited_function(snapshot.stack) or backend == "nccl" or (backend and stood_still):
            self._tell_if_at_fault(rank)
            if self._waits_in_vain(rank, snapshot, cleans_up=cleans_up):
                rank.kill(self.kills, "it was blocked in a collective with a rank that had failed")

    def _tell_if_at_fault(self, rank: Rank) -> None:
        cause, reporter = self.halting.cause, self.reporter
        at_fault = rank.unwinding or (cause and cause.rank == rank.number)
        if at_fault and rank.number not in self.halting.gone.blocked:
            reporter.post(Gone(reporter.step, blocked=(rank.number,)))

    def _waits_in_vain(self, rank: Rank, snapshot: Snapshot, *, cleans_up: bool) -> bool:
        gone = self.halting.gone
        size = max(self.plan.world_size, rank.claim.size if rank.claim else 0)
        pending = [call for call in snapshot.calls if call.pending]
        group = snapshot.peers if pending else snapshot.called_with
        peers = set(group or range(size)) - {rank.number}
        dead = set(gone.ended)
        if gone.host_lost:
            dead |= peers - {local.number for local in self.watch.ranks}
        if not cleans_up:  # It waits where it was before the failure, so that is a deadlock.
            dead |= set(gone.blocked)
        # The other end of a send or a receive is not always known, so all peers must be dead.
        p2p = awaited_function(snapshot.stack) in ("send", "recv") or any(c.p2p for c in pending)
        return bool(peers & dead) and (peers <= dead or not p2p)


def _has_mpi(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return any("libmpi" in mapped.path for mapped in process.memory_maps())
    return False
