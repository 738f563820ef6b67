"""Ends this host's ranks, after a failure or a stop, without cutting their clean-up short."""

import asyncio
import logging
import signal
import time
from collections.abc import Sequence

import psutil

from trainlaunch.background import any_of
from trainlaunch.cluster.messages import Gone
from trainlaunch.diagnose import chains
from trainlaunch.diagnose.activity import Stall
from trainlaunch.diagnose.evidence import Snapshot, awaited_function
from trainlaunch.diagnose.native import complaint_of
from trainlaunch.diagnose.verdict import TERMINATED
from trainlaunch.rank.probe import HISTORY, HISTORY_WITH_LINES, STACK
from trainlaunch.runners.plan import Plan
from trainlaunch.supervise import signals
from trainlaunch.supervise.blocks import is_cleaning_up
from trainlaunch.supervise.context import Context
from trainlaunch.supervise.rank import Rank
from trainlaunch.supervise.watch import Watch
from trainlaunch.supervise.writing import Kills, is_saving, open_for_writing

log = logging.getLogger("trainlaunch")

_ANSWER_TIMEOUT = 1.0
_LOOK_INTERVAL = 0.2
# Any exit takes a moment, and that is not worth a line in the log.
_QUIET = 2.0
# MPI_Finalize waits for all ranks, the dead ones too. Before it, Python closes the script's files.
_FINALIZE_PATIENCE = 2.0
# A rank that stands still for this many looks is blocked.
_BLOCKED_LOOKS, _BLOCKED_INTERVAL = 3, 0.5


class WindDown:
    def __init__(self, context: Context, plan: Plan, ranks: Sequence[Rank], watch: Watch) -> None:
        self.kills = Kills(context.job.host, context.redact)
        self._context = context
        self._plan = plan
        self._ranks = ranks
        self._watch = watch
        self._stacks_when_signalled: dict[Rank, object] = {}

    async def terminate(self, rank: Rank, *, failure: bool) -> None:
        """Send SIGTERM, but not while the rank cleans up or saves: that is what it would end.

        A stop goes to a handler at once, as the script has asked for it.
        """
        await any_of(rank.process.started, rank.ended)
        start, announced = time.monotonic(), False
        while rank.running:
            targets = signals.stop_targets(rank.process.handle)
            handled = any(signals.handles(target, signal.SIGTERM) for target in targets.direct)
            if (handled and not failure) or not await self._is_busy(rank, targets, handled):
                await self._signal(rank)
                return
            rank.held = True
            if not announced and (rank.unwinding or time.monotonic() - start > _QUIET):
                announced = True
                self._announce(rank)
            await any_of(rank.process.exited, timeout=_LOOK_INTERVAL)

    def kill(self, rank: Rank, why: str) -> None:
        if not (rank.ended.is_set() or rank.killed):
            rank.killed = True
            processes = rank.processes()
            self.kills.note(f"rank {rank.number}", why, open_for_writing(processes))
            signals.send(processes, signal.SIGKILL)

    async def kill_blocked_ranks(self) -> None:
        """Python runs a handler only between instructions, so never in a dead collective."""
        still = dict.fromkeys(self._ranks, 0)
        await self._watch.look()
        while any(rank.running for rank in self._ranks):
            await asyncio.sleep(_BLOCKED_INTERVAL)
            stalls = await self._watch.look()
            for rank, stall in stalls.items():
                still[rank] = 0 if stall == Stall.MOVING else still.get(rank, 0) + 1
            due = [rank for rank in stalls if still[rank] >= _BLOCKED_LOOKS]
            await asyncio.gather(*(self._kill_if_blocked(rank, stalls[rank]) for rank in due))

    async def _is_busy(self, rank: Rank, targets: signals.Targets, handled: bool) -> bool:
        if not handled and any(map(is_saving, targets.direct)):
            return True
        busy = [await self._cleans_up(rank, process) for process in targets.direct]
        return any(busy)

    async def _cleans_up(self, rank: Rank, process: psutil.Process) -> bool:
        probe = rank.probes.get(process.pid)
        if not probe:
            return False
        if not probe.leaving:
            if await probe.ask(STACK, _ANSWER_TIMEOUT):
                if probe.snapshot.handling and not (rank.held or probe.snapshot.calls):
                    await probe.ask(HISTORY_WITH_LINES, _ANSWER_TIMEOUT)
            elif not (rank.held or probe.leaving):  # It holds the GIL, perhaps to save.
                probe.snapshot = Snapshot(await probe.stack_by_signal(process))
        if not rank.held:
            rank.raised_before_halt |= bool(probe.crash or probe.snapshot.handling)
        if probe.leaving:
            return time.monotonic() - probe.finalizing_since < _FINALIZE_PATIENCE
        if probe is rank.main_probe:
            rank.unwinding = probe.snapshot.unwinding
            self._stacks_when_signalled[rank] = probe.snapshot.stack
        return is_cleaning_up(probe.snapshot)

    async def _signal(self, rank: Rank) -> None:
        targets = signals.stop_targets(rank.process.handle)
        files = open_for_writing(targets.direct)
        rank.terminate(targets)
        await rank.process.exited.wait()
        if files and rank.exit_code == TERMINATED:
            self.kills.note(f"rank {rank.number}", "it does not handle SIGTERM", files)

    def _announce(self, rank: Rank) -> None:
        grace = self._context.job.settings.stop_grace
        text = f"Rank {rank.number} is cleaning up or saving, and has {grace:g} s (stop_grace)."
        if rank.unwinding and not complaint_of(chains.trigger(rank.unwinding)):
            # Python prints it only when the clean-up is over, which it may never be.
            text += f" It has raised {chains.name(rank.unwinding)}"
        log.info("%s", text)

    async def _kill_if_blocked(self, rank: Rank, stall: Stall) -> None:
        probe = rank.main_probe
        if not (rank.terminated or rank.held) or any(map(is_saving, rank.processes())):
            return
        snapshot = Snapshot()
        question = HISTORY if probe and probe.pulse.pending else STACK
        if probe and await probe.ask(question, _ANSWER_TIMEOUT):
            snapshot = probe.snapshot
        # MPI has no recorder. A rank that waits in it spins.
        joins_threads = any(frame.file.endswith("/threading.py") for frame in snapshot.stack[-1:])
        if self._plan.mpi and stall == Stall.UNSURE and not (snapshot.in_handler or joins_threads):
            self.kill(rank, "it was spinning at one place, as a rank does that waits in MPI")
            return
        cleans_up = rank.held or is_cleaning_up(snapshot)
        # Outside torch.distributed, an unfinished call may be an asynchronous one, left behind.
        backend = probe.pulse.pending if probe and snapshot.stack and not cleans_up else ""
        stood_still = snapshot.stack == self._stacks_when_signalled.get(rank)
        if awaited_function(snapshot.stack) or backend == "nccl" or (backend and stood_still):
            self._tell_if_at_fault(rank)
            if self._waits_in_vain(rank, snapshot, cleans_up=cleans_up):
                self.kill(rank, "it was blocked in a collective with a rank that had failed")

    def _tell_if_at_fault(self, rank: Rank) -> None:
        step = self._context.team.step
        at_fault = rank.unwinding or (step.halt and step.halt.cause.rank == rank.number)
        if at_fault and rank.number not in step.gone.blocked:
            self._context.team.send(Gone(blocked=(rank.number,)))

    def _waits_in_vain(self, rank: Rank, snapshot: Snapshot, *, cleans_up: bool) -> bool:
        gone = self._context.team.step.gone
        peers = set(snapshot.peers or range(self._plan.world_size)) - {rank.number}
        dead = set(gone.ended)
        if gone.host_lost:
            dead |= peers - {local.number for local in self._ranks}
        if not cleans_up:  # It waits where it was before the failure, so that is a deadlock.
            dead |= set(gone.blocked)
        pending = [call for call in snapshot.calls if call.pending]
        # Nothing says who the other end of a send or a receive is.
        p2p = awaited_function(snapshot.stack) in ("send", "recv") or any(c.p2p for c in pending)
        return bool(peers & dead) and (peers <= dead or not p2p)
