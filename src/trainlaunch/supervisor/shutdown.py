"""Ends a launch's ranks after a failure or a stop, without cutting a save short.

`TreeShutdown` sends the signals in one process tree. `ranks/route.py` says who gets the signal,
and whether that has to wait. Every wait ends some seconds before `stop_grace` does, so a rank
always gets the signal, and time to act on it, before the launch kills what is left.

`BlockedRanks` kills a rank earlier if it waits in a collective for a dead peer. Python runs no
signal handler during that call, so the rest of the grace would be wasted.
"""

import asyncio
import logging
import math
import signal
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

import psutil

from trainlaunch.background import any_of
from trainlaunch.coordinator.messages import Gone
from trainlaunch.diagnose import exceptions
from trainlaunch.diagnose.cause import Cause
from trainlaunch.diagnose.evidence import Snapshot
from trainlaunch.diagnose.native import complaint_of
from trainlaunch.diagnose.tracebacks import awaited_function, place
from trainlaunch.job.secrets import MASKED, Redactor
from trainlaunch.probe.link import HISTORY, HOLD, RESUME, STACK
from trainlaunch.process import signals
from trainlaunch.process.busy import RateSampler, open_for_writing
from trainlaunch.process.signals import KillLog, Stopping
from trainlaunch.ranks.probes import ANSWER_TIMEOUT, ProbeLink
from trainlaunch.ranks.process_tree import ProcessTree
from trainlaunch.ranks.rank import Lifecycle, Rank
from trainlaunch.ranks.route import Program, ProgramKind, Route, SignalDelay, find_route, identify
from trainlaunch.ranks.watch import Watch
from trainlaunch.runners.plan import Plan
from trainlaunch.supervisor.reporter import Halting, Reporter

log = logging.getLogger("trainlaunch")

_POLL_INTERVAL = 0.1
# A rank has 5 s to act on a signal that was delayed, or a fifth of the grace if that is less.
_TIME_TO_ACT, _SHARE_TO_ACT = 5.0, 0.2
# Any exit takes a moment, so a shorter wait than this is not logged.
_QUIET = 2.0
# A launcher has this long to exit by itself after its ranks. A signal would make it log an error.
_LAUNCHER_PATIENCE = 0.5
# A Python that was spared for a child that is not a rank may be the trainer itself. It gets the
# signal this long after that child has ended.
_PARENT_PATIENCE = 10.0
# This long after SIGINT, a script's workers get it too. The script may be waiting for them, and
# Ctrl-C in a terminal would have interrupted them as well.
_WORKER_PATIENCE = 3.0
# A rank is blocked when it has not moved in this many samples, taken this many seconds apart.
_BLOCKED_SAMPLES, _SAMPLE_INTERVAL = 3, 0.5


@dataclass(frozen=True)
class ShutdownContext:
    """Why and how the ranks of a launch are being ended."""

    # The failure, or None for a stop.
    cause: Cause | None
    stopping: Stopping
    code_folder: str
    kills: KillLog
    redact: Redactor


class TreeShutdown:
    """Signals the processes of one tree, each at most once, until the entry point has ended.

    It works in rounds, because a script that was spared may start another program. Each round finds
    a route, signals its targets, and waits for them to end.
    """

    def __init__(self, tree: ProcessTree, terms: ShutdownContext) -> None:
        self.over = asyncio.Event()
        self._tree = tree
        self._terms = terms
        self._delay = SignalDelay(tree, terms.cause, terms.stopping)
        self._start, self._grace = time.monotonic(), terms.stopping.grace
        time_to_act = min(_TIME_TO_ACT, _SHARE_TO_ACT * self._grace)
        # After this time, no signal is delayed any longer.
        self._signal_deadline = self._start + self._grace - time_to_act
        self._signalled: dict[psutil.Process, Program] = {}
        # The commands of the targets so far, by which a loop that reruns one is recognised.
        self._commands: list[list[str]] = []
        # Launchers and a trap's background jobs get the signal if they outlast the entry point.
        self._left_over: list[Program] = []
        # When the parents that were spared get the signal after all.
        self._spared_until = math.inf
        self._announced: set[Rank] = set()

    async def run(self) -> None:
        entry = self._tree.entry
        try:
            await any_of(entry.process.started, entry.ended)
            while True:
                await self._ask_for_exceptions()
                if (route := self._next_route()).targets:
                    await self._follow(route)
                elif entry.running:
                    for rank in self._tree.nested:
                        if rank.crash and not rank.was_signalled:
                            self._announce(rank)
                    await self._pause()
                else:
                    return
        finally:
            self.over.set()

    def release(self, rank: Rank) -> None:
        """Send a rank its signal now, because it cannot finish what the signal was waiting for."""
        if probe := rank.main_probe:
            self._signal(identify(self._tree, probe.process))

    @property
    def _is_ctrl_c(self) -> bool:
        return self._terms.stopping.signal == signal.SIGINT

    def _next_route(self) -> Route:
        """The route of the next round. It has no targets if nothing is to be signalled now."""
        tree, entry, cause = self._tree, self._tree.entry, self._terms.cause
        ranks = [identify(tree, rank.probe.process) for rank in tree.nested if rank.running]
        if entry.running:
            route = find_route(tree, entry.process.handle)
            if self._is_left_to_finish():
                route = self._only_new_trainers(route)
            # In a hang every rank is signalled directly, as its parent may be too stuck to do so.
            if cause and cause.hung:
                route.targets += [rank for rank in ranks if rank not in route.targets]
        else:
            # The entry point has ended, but ranks may have outlived it. If a script's own handler
            # got the stop, that script has decided what becomes of them.
            answered = any(
                p.has_handler and p.kind is not ProgramKind.SHELL for p in self._signalled.values()
            )
            orphans = ranks if cause or not answered else []
            route = Route(list(dict.fromkeys([*orphans, *self._left_over])))
        route.targets = list(filter(self._is_due, route.targets))
        return route

    def _is_left_to_finish(self) -> bool:
        """Whether the script is already ending, because its ranks were signalled or have failed."""
        ranks = self._tree.nested
        failed = any(rank.status for rank in ranks) and not any(rank.running for rank in ranks)
        failed &= not (self._tree.entry_is_rank or self._is_ctrl_c)
        return bool(self._signalled or failed) and time.monotonic() < self._spared_until

    def _only_new_trainers(self, route: Route) -> Route:
        """Of what a script starts while it finishes, keep only the programs that would train."""
        ended = [rank for rank in self._tree.nested if not rank.running]
        went_well = not (self._terms.cause or any(rank.status for rank in ended))
        targets = [
            it
            for it in filter(self._is_due, route.targets)
            if (it.has_handler and it.kind in (ProgramKind.RANK, ProgramKind.SCRIPT))
            or (it.kind in (ProgramKind.RANK, ProgramKind.LAUNCHER) and not went_well)
        ]
        parents = [*route.parents, *route.passed]
        launchers = [it for it in parents if it.kind is ProgramKind.LAUNCHER]
        # If the same command runs again, as in a sweep or a retry, the loop above it must end too.
        if any(
            _command(it) in self._commands for it in targets if it.kind is not ProgramKind.LAUNCHER
        ):
            return Route(targets, [it for it in parents if it not in launchers], launchers)
        return Route(targets, route.parents if self._signalled else [], route.passed)

    async def _follow(self, route: Route) -> None:
        """Signal the targets of a route, and wait for them to end."""
        tree = self._tree
        self._commands += map(_command, route.targets)
        self._left_over += [
            *route.delegated,
            *(p for p in route.passed if p.kind is ProgramKind.LAUNCHER),
        ]
        # A launcher kills its other ranks when it sees one die. HOLD makes its probe block it at
        # that point, until we send RESUME.
        self._order([*route.passed, *route.parents], HOLD)
        if all(it.kind is ProgramKind.LAUNCHER for it in route.targets) and tree.nested:
            await any_of(tree.entry.process.exited, timeout=_LAUNCHER_PATIENCE)
        # After Ctrl-C a shell may go on only if its script catches the interrupt, which we learn
        # from the script's exit status. So the shells are stopped until then.
        only_shells = all(it.kind is ProgramKind.SHELL for it in route.parents)
        may_be_caught = self._is_ctrl_c and route.has(ProgramKind.RANK, ProgramKind.SCRIPT)
        paused = route.parents if may_be_caught and only_shells else []
        signals.send([it.process for it in paused], signal.SIGSTOP)
        while True:
            self._signal_those_ready(replace(route, parents=[]) if paused else route)
            if not any(
                it.kind is not ProgramKind.SHELL and self._is_running(it) for it in route.targets
            ):
                break
            await self._pause()
            await self._ask_for_exceptions()
        self._order([*route.passed, *route.parents], RESUME)
        await self._resume(paused, route.targets)
        # If there was no rank below a Python that we spared, that Python may be the trainer.
        is_unsure = any(it.kind is ProgramKind.SCRIPT for it in route.passed) and not tree.nested
        if is_unsure and not route.has(ProgramKind.RANK):
            patience = _LAUNCHER_PATIENCE if self._is_ctrl_c else _PARENT_PATIENCE
            self._spared_until = time.monotonic() + min(patience, self._grace / 2)

    async def _resume(self, shells: list[Program], targets: list[Program]) -> None:
        """Continue the shells that were stopped. If a target has failed, signal them first."""
        if shells:
            await self._tree.settle()
            if any(self._tree.member_of(it.process).status for it in targets):
                for shell in shells:
                    self._signal(shell)
            signals.send([it.process for it in shells], signal.SIGCONT)

    def _signal_those_ready(self, route: Route) -> None:
        """Signal the targets whose signal need not wait. After the deadline, signal all."""
        tree = self._tree
        due = list(filter(self._is_due, route.targets))
        held = [it for it in due if self._delay.applies_to(it.process)]
        is_overdue = time.monotonic() >= self._signal_deadline
        ready = due if is_overdue else [it for it in due if it not in held]
        if ready or any(it.process in self._signalled for it in route.targets):
            # An entry point that is passed counts as signalled too, since its ranks are.
            if tree.entry.process.handle not in [it.process for it in route.targets]:
                tree.entry.advance(
                    Lifecycle.HANDLING_SIGNAL if route.may_save else Lifecycle.TERMINATED
                )
            # Parents are signalled first, so that none goes on to its next line. But they wait for
            # any target whose signal is delayed, so that none dies during a save.
            ready = ready if held and not is_overdue else [*route.parents, *ready]
        for program in ready:
            self._signal(program, cuts_short=program in held)
        # A parent that got the signal alone may not have passed it on to its ranks.
        if is_overdue:
            for rank in tree.nested:
                self._signal(identify(tree, rank.probe.process))
        else:
            for program in held:
                self._announce(tree.member_of(program.process))

    def _signal(self, program: Program, *, cuts_short: bool = False) -> None:
        """Send one program its signal. With `cuts_short`, it is still ending or writing."""
        if not self._is_due(program):
            return
        process, member = program.process, self._tree.member_of(program.process)
        self._signalled[process] = program
        number = self._delay.signal_for(process)
        if number == signal.SIGINT:
            state = Lifecycle.INTERRUPTED
            asyncio.get_running_loop().call_later(_WORKER_PATIENCE, self._interrupt_workers, member)
        elif signals.has_own_handler(process, number):
            state = Lifecycle.HANDLING_SIGNAL
        else:
            state = Lifecycle.TERMINATED
            if not signals.ignores(process, number):
                self._note_death(program, cuts_short=cuts_short)
        if member.process.pid == process.pid:
            member.advance(state)
        if probe := self._tree.probe_of(process.pid):
            probe.stack_when_signalled = probe.snapshot.stack
        # SIGCONT follows, because a stopped process would not act on the signal.
        signals.send([process], number, signal.SIGCONT)

    def _note_death(self, program: Program, *, cuts_short: bool) -> None:
        """Log that the signal is about to kill this program, if that may cost a save or a file."""
        files, kills = open_for_writing([program.process]), self._terms.kills
        name = self._tree.member_of(program.process).name
        if cuts_short:
            kills.note(name, "it was still cleaning up or writing as stop_grace ran out", files)
        elif program.kind is not ProgramKind.SHELL and not all(file.appends for file in files):
            kills.note(name, "it has no handler", files, routine=True)

    def _interrupt_workers(self, rank: Rank) -> None:
        if rank.running and rank.process.handle:
            below = filter(signals.is_python_worker, signals.descendants(rank.process.handle))
            workers = [it for it in below if not signals.is_loader_worker(it)]
            signals.send([it for it in workers if it not in self._signalled], signal.SIGINT)

    def _is_due(self, program: Program) -> bool:
        """Whether the program is running and has not had the signal yet."""
        return program.process not in self._signalled and self._is_running(program)

    def _is_running(self, program: Program) -> bool:
        finalizing = self._tree.entry.process.finalizing
        return signals.is_alive(program.process) and program.process not in finalizing

    async def _ask_for_exceptions(self) -> None:
        """Refresh what we know of each Python, since the route and the delays depend on it."""
        time_left = self._signal_deadline - time.monotonic()
        timeout = min(ANSWER_TIMEOUT, max(_POLL_INTERVAL, time_left))
        running = [member for member in self._tree.members if member.running]
        await self._tree.look_for_exceptions(running, timeout)

    async def _pause(self) -> None:
        self._tree.changed.clear()
        await any_of(self._tree.changed, timeout=_POLL_INTERVAL)

    def _order(self, programs: Iterable[Program], order: bytes) -> None:
        for probe in filter(None, (self._tree.probe_of(it.process.pid) for it in programs)):
            probe.order(order)

    def _announce(self, rank: Rank) -> None:
        """Log, once for each rank, that we are waiting for it."""
        terms, cause = self._terms, self._terms.cause
        # Python prints an exception only after the clean-up, which may never end. So we show it
        # now, unless the log already has a real cause or the rank has only lost a peer.
        raised = rank.error if not cause or cause.is_secondary else None
        is_news = raised and not complaint_of(exceptions.trigger(raised))
        is_quiet = time.monotonic() < self._start + _QUIET and not (is_news and not rank.crash)
        if rank in self._announced or is_quiet:
            return
        self._announced.add(rank)
        text = (
            f"Rank {rank.number} is cleaning up or saving, and has {self._grace:g} s (stop_grace)."
        )
        if raised and is_news:
            headline, frames = exceptions.summarize(raised)
            what = f"{terms.redact(headline)} ({place(frames, terms.code_folder)})"
            log.warning("%s It has raised %s.", text, what, extra=MASKED)
        else:
            log.info("%s", text)


@dataclass(frozen=True)
class BlockedRanks:
    """After a failure, ends the ranks that wait for a dead peer before their grace is over."""

    plan: Plan
    watch: Watch
    halting: Halting
    reporter: Reporter
    kills: KillLog

    async def follow(self, rank: Rank, send_signal: Callable[[Rank], None]) -> None:
        """Sample a rank until it ends. If it is blocked for good, signal it, and then kill it."""
        sampler, still, last = RateSampler([rank.process.pid]), 0, None
        while rank.running:
            await asyncio.sleep(_SAMPLE_INTERVAL)
            if not (probe := rank.main_probe):
                continue
            spins = self.plan.abilities.waits_in_mpi and _spins_in_mpi(probe.process)
            rates = await sampler.sample()
            await probe.read_counters(ANSWER_TIMEOUT)
            answered = await probe.ask(HISTORY if probe.counters.pending else STACK, ANSWER_TIMEOUT)
            snapshot = probe.snapshot if answered else Snapshot()
            place = snapshot.stack, snapshot.position, probe.counters.completed, spins
            # NCCL and MPI spin as they wait, so only moving data shows that such a rank is busy.
            may_spin = spins or probe.counters.pending == "nccl" or "nccl" in snapshot.backends
            is_busy = rates and (rates.moves_data if may_spin else rates.is_busy)
            still, last = still + 1 if place == last and not is_busy else 0, place
            if still < _BLOCKED_SAMPLES or not (
                why := self._why(rank, probe, snapshot, spins=spins)
            ):
                continue
            if rank.was_signalled:
                rank.kill(self.kills, why, routine=True)
            else:
                send_signal(rank)

    def _why(self, rank: Rank, probe: ProbeLink, snapshot: Snapshot, *, spins: bool) -> str:
        """Why a rank that is not moving will never go on, or "" if it still may."""
        # MPI has no flight recorder, so spinning is the only sign of a wait.
        if spins and not snapshot.in_handler:
            return "it was spinning at one place, as a rank does that waits in MPI"
        cleans_up = snapshot.in_handler or snapshot.is_handling or probe.script_ended
        # An unfinished collective alone proves little, as it may be an asynchronous one that the
        # rank has left behind. It counts under NCCL, or if the rank has not moved since our signal.
        backend = probe.counters.pending if snapshot.stack and not cleans_up else ""
        has_moved = snapshot.stack != probe.stack_when_signalled
        if not (
            awaited_function(snapshot.stack) or backend == "nccl" or (backend and not has_moved)
        ):
            return ""
        self._tell_if_at_fault(rank)
        if not self._waits_for_a_dead_peer(rank, snapshot, cleans_up=cleans_up):
            return ""
        return "it was blocked in a collective with a rank that had failed"

    def _tell_if_at_fault(self, rank: Rank) -> None:
        """Tell all hosts if the failed rank is itself blocked, so that nobody waits for it."""
        cause, reporter = self.halting.cause, self.reporter
        at_fault = rank.raised or (cause and cause.rank == rank.number)
        if at_fault and rank.number not in self.halting.gone.blocked:
            reporter.post(Gone(reporter.phase, blocked=(rank.number,)))

    def _waits_for_a_dead_peer(self, rank: Rank, snapshot: Snapshot, *, cleans_up: bool) -> bool:
        gone = self.halting.gone
        size = max(self.plan.world_size, rank.registration.size if rank.registration else 0)
        pending = [call for call in snapshot.calls if call.pending]
        group = snapshot.peers if pending else snapshot.called_with
        peers = set(group or range(size)) - {rank.number}
        dead = set(gone.ended)
        if gone.host_lost:
            dead |= peers - {local.number for local in self.watch.ranks}
        # This rank still waits where it was before the failure, and the failed rank is blocked in
        # another collective. That is a deadlock.
        if not cleans_up:
            dead |= set(gone.blocked)
        # The other end of a send or a receive is not always known, so all peers must be dead.
        p2p = awaited_function(snapshot.stack) in ("send", "recv") or any(c.p2p for c in pending)
        return bool(peers & dead) and (peers <= dead or not p2p)


def _spins_in_mpi(process: psutil.Process) -> bool:
    """Whether the process uses MPI and its main thread, which decides its status, is running."""
    with suppress(psutil.Error):
        return process.status() == psutil.STATUS_RUNNING and signals.has_loaded(process, "libmpi")
    return False


def _command(program: Program) -> list[str]:
    """A program's first two words that are not options, such as "python" and its script."""
    with suppress(psutil.Error):
        return [word for word in program.process.cmdline() if not word.startswith("-")][:2]
    return []
