"""Finds the ranks that wait for a dead peer. Python runs no handler there, so grace is no use."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import psutil

from trainlaunch.coordinator.messages import Gone
from trainlaunch.diagnose.evidence import Snapshot, awaited_function
from trainlaunch.probe.link import HISTORY, STACK
from trainlaunch.process.busy import RateSampler
from trainlaunch.process.signals import Kills
from trainlaunch.ranks.probes import ProbeLink
from trainlaunch.ranks.rank import Rank
from trainlaunch.ranks.watch import Watch
from trainlaunch.runners.plan import Plan
from trainlaunch.supervisor.halting import Halting
from trainlaunch.supervisor.reporter import Reporter

_ANSWER_TIMEOUT = 1.0
# A rank that stands still for this many looks is blocked.
_LOOKS, _INTERVAL = 3, 0.5


@dataclass(frozen=True)
class BlockedRanks:
    """Ends them early, in a launch that a failure has halted."""

    plan: Plan
    watch: Watch
    halting: Halting
    reporter: Reporter
    kills: Kills

    async def follow(self, rank: Rank, send_signal: Callable[[Rank], None]) -> None:
        sampler, still, last = RateSampler([rank.process.pid]), 0, None
        while rank.running:
            await asyncio.sleep(_INTERVAL)
            if not (probe := rank.main_probe):
                continue
            spins = self.plan.abilities.waits_in_mpi and _spins_in_mpi(probe.process)
            rates = await sampler.sample()
            await probe.read_counters(_ANSWER_TIMEOUT)
            answered = await probe.ask(HISTORY if probe.pulse.pending else STACK, _ANSWER_TIMEOUT)
            snapshot = probe.snapshot if answered else Snapshot()
            place = snapshot.stack, snapshot.position, probe.pulse.completed, spins
            # NCCL and MPI spin as they wait, so only data shows that such a rank is busy.
            may_spin = spins or probe.pulse.pending == "nccl" or "nccl" in snapshot.backends
            is_busy = rates and (rates.moves_data if may_spin else rates.is_busy)
            still, last = still + 1 if place == last and not is_busy else 0, place
            if still < _LOOKS or not (why := self._why(rank, probe, snapshot, spins=spins)):
                continue
            if rank.was_signalled:
                rank.kill(self.kills, why, routine=True)
            else:
                send_signal(rank)

    def _why(self, rank: Rank, probe: ProbeLink, snapshot: Snapshot, *, spins: bool) -> str:
        """Why a rank that stands still will never go on. Empty if it may."""
        if spins and not snapshot.in_handler:  # MPI has no recorder.
            return "it was spinning at one place, as a rank does that waits in MPI"
        cleans_up = snapshot.in_handler or snapshot.is_handling or probe.leaving
        # Outside torch.distributed, an unfinished call may be an asynchronous one, left behind.
        backend = probe.pulse.pending if snapshot.stack and not cleans_up else ""
        has_moved = snapshot.stack != probe.stack_when_signalled
        if not (
            awaited_function(snapshot.stack) or backend == "nccl" or (backend and not has_moved)
        ):
            return ""
        self._tell_if_at_fault(rank)
        if not self._waits_in_vain(rank, snapshot, cleans_up=cleans_up):
            return ""
        return "it was blocked in a collective with a rank that had failed"

    def _tell_if_at_fault(self, rank: Rank) -> None:
        cause, reporter = self.halting.cause, self.reporter
        at_fault = rank.raised or (cause and cause.rank == rank.number)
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


def _spins_in_mpi(process: psutil.Process) -> bool:
    """A process's status is that of its main thread."""
    with suppress(psutil.Error):
        is_running = process.status() == psutil.STATUS_RUNNING
        return is_running and any("libmpi" in mapped.path for mapped in process.memory_maps())
    return False
