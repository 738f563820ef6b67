"""Decides which processes get the signal that ends a launch, and when.

Who gets it (`find_route`): the ranks. Shells and installed launchers are passed, because a shell
would not forward the signal and a launcher would soon kill its ranks. A program of the user's own
that has a handler gets the signal alone, and passes it on if it wants to.

When (`SignalDelay`): at once if the process has a handler, or if the signal is SIGINT. Otherwise
the signal would kill it, so the signal waits while the process is already ending or is writing.

`supervisor/shutdown.py` sends the signals.
"""

import os
import signal
import time
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto

import psutil

from trainlaunch.diagnose.cause import Cause
from trainlaunch.diagnose.tracebacks import is_library, user_frames
from trainlaunch.process import signals
from trainlaunch.process.busy import WriteRate
from trainlaunch.process.signals import Stopping
from trainlaunch.ranks.process_tree import ProcessTree

# A rank in MPI_Finalize counts as stuck after this many seconds, as that call waits for dead ranks
# too. Until then, Python may still be closing the script's files.
_FINALIZE_PATIENCE = 2.0


class ProgramKind(Enum):
    SHELL = auto()
    # A Python that has joined a process group or waits to, or that has made training steps.
    RANK = auto()
    # A Python that is not a rank, and whose handler belongs to an installed package.
    LAUNCHER = auto()
    # Any other Python that has a probe or a handler, and so may train or save.
    SCRIPT = auto()
    OTHER = auto()


@dataclass(frozen=True)
class Program:
    process: psutil.Process
    kind: ProgramKind
    # The process has its own handler for SIGTERM.
    has_handler: bool


@dataclass
class Route:
    """The programs from some process downwards, sorted by what the signal does to them."""

    # These get the signal.
    targets: list[Program] = field(default_factory=list)
    # These parents get it with the targets, as they would otherwise go on to their next line.
    parents: list[Program] = field(default_factory=list)
    # These are spared: launchers, and the parents of a target that has a handler.
    passed: list[Program] = field(default_factory=list)
    # These are the background jobs of a shell with a trap, which should signal them itself.
    delegated: list[Program] = field(default_factory=list)

    @property
    def may_save(self) -> bool:
        """Whether a target has a handler of the user's, which may save a checkpoint."""
        return any(it.has_handler and it.kind is not ProgramKind.LAUNCHER for it in self.targets)

    def has(self, *roles: ProgramKind) -> bool:
        return any(it.kind in roles for it in (*self.targets, *self.passed, *self.parents))

    def __add__(self, other: "Route") -> "Route":
        return Route(
            self.targets + other.targets,
            self.parents + other.parents,
            self.passed + other.passed,
            self.delegated + other.delegated,
        )


class SignalDelay:
    """Chooses the signal for each process of one tree, and says whether it has to wait.

    `cause` is the failure for which the processes are being ended, or None for a stop.
    """

    def __init__(self, tree: ProcessTree, cause: Cause | None, stopping: Stopping) -> None:
        self._tree = tree
        self._cause = cause
        self._stopping = stopping
        # For programs without a probe. A probe's link has its own rate, sampled from the start.
        self._writes: dict[psutil.Process, WriteRate] = {}

    def signal_for(self, process: psutil.Process) -> signal.Signals:
        """The signal that stopped the job if the process handles it, and otherwise SIGTERM.

        SIGTERM is also chosen if it has a handler while SIGINT would only raise KeyboardInterrupt.
        """
        number, probe = self._stopping.signal, self._tree.probe_of(process.pid)
        # A shell never gets SIGINT, after which it would go on if a pipeline's last program exits
        # 0.
        if signals.is_shell(process) or not signals.has_own_handler(process, number):
            return signal.SIGTERM
        interrupts = number == signal.SIGINT and not (probe and probe.snapshot.catches_sigint)
        return signal.SIGTERM if interrupts and signals.has_own_handler(process) else number

    def applies_to(self, process: psutil.Process) -> bool:
        """Whether the process's signal should wait for now."""
        probe, number = self._tree.probe_of(process.pid), self.signal_for(process)
        # After a hang there is no save to protect, since nothing has been busy for a long time.
        if number == signal.SIGINT or (self._cause and self._cause.hung):
            return False
        handles = signals.has_own_handler(process, number)
        if probe and probe.script_ended:
            # Python is shutting down, and is left to finish. Only a stop is still sent to a
            # handler: after a failure, the handler could only interrupt that shutdown.
            is_stuck = time.monotonic() - probe.finalizing_since > _FINALIZE_PATIENCE
            return not (is_stuck or (handles and not self._cause))
        if handles:
            return False
        if probe:
            return probe.writes.update() or self._tree.member_of(process).is_handling
        return self._writes.setdefault(process, WriteRate(process)).update()


def find_route(tree: ProcessTree, process: psutil.Process | None) -> Route:
    """The route from a process downwards. It relies on the probes' latest answers."""
    with suppress(psutil.Error):
        if process and signals.is_alive(process):
            program = identify(tree, process)
            follow = _through_shell if program.kind is ProgramKind.SHELL else _through_program
            return follow(tree, program)
    return Route()


def identify(tree: ProcessTree, process: psutil.Process) -> Program:
    """Tell what kind of program a process is."""
    probe, handles = tree.probe_of(process.pid), signals.has_own_handler(process)
    if signals.is_shell(process):
        kind = ProgramKind.SHELL
    elif signals.is_loader_worker(process) or not (probe or signals.is_python(process)):
        kind = ProgramKind.OTHER
    elif probe and (probe.has_joined or probe.snapshot.has_stepped):
        kind = ProgramKind.RANK
    elif handles:
        installed = is_library(probe.snapshot.handler_file) if probe else _is_command(process)
        kind = (
            ProgramKind.LAUNCHER
            if installed and not (probe and probe.has_local_rank)
            else ProgramKind.SCRIPT
        )
    else:
        kind = ProgramKind.SCRIPT if probe else ProgramKind.OTHER
    return Program(process, kind, handles)


def _through_program(tree: ProcessTree, program: Program) -> Route:
    """The route from a program that is not a shell."""
    process, kind = program.process, program.kind
    probe = tree.probe_of(process.pid)
    if program.has_handler and kind in (ProgramKind.RANK, ProgramKind.SCRIPT):
        return Route([program])
    # Below a rank or a script that has ended, we follow only the children that lead to ranks. The
    # others are background children, which get no signal.
    if kind is ProgramKind.RANK or (probe and probe.script_ended):
        ranks = [r.probe for r in tree.nested if r.running and process.pid in r.probe.ancestors]
        children = [c for c in process.children() if any(c.pid in it.lineage for it in ranks)]
    else:
        children = process.children()
    routes = (find_route(tree, child) for child in children)
    below = sum(
        (it for it in routes if it.has(ProgramKind.RANK, ProgramKind.SCRIPT, ProgramKind.LAUNCHER)),
        Route(),
    )
    if not below.targets or (probe and probe.has_joined):
        return Route([program]) + below
    if not program.has_handler:
        return _below(program, below)
    # An installed program with a handler is passed only if the user's work runs below it. Otherwise
    # it is itself the trainer, and its children are helpers.
    probes = filter(None, (tree.probe_of(it.process.pid) for it in below.targets))
    runs_users_code = any(it.has_local_rank or user_frames(it.snapshot.stack) for it in probes)
    if below.may_save or below.has(ProgramKind.RANK) or runs_users_code:
        return Route(passed=[Program(process, ProgramKind.LAUNCHER, has_handler=True)]) + below
    return Route([program])


def _through_shell(tree: ProcessTree, shell: Program) -> Route:
    """The route from a shell."""
    children = shell.process.children()
    jobs = [find_route(tree, c) for c in children if _is_background(tree, c)]
    routes = [find_route(tree, c) for c in children if not _is_background(tree, c)]
    if not shell.has_handler:
        # Beside a foreground program, a background job is a helper unless it trains or may save.
        routes += [job for job in jobs if not routes or job.may_save or job.has(ProgramKind.RANK)]
    # The rest of a pipeline is spared. A `tee` must outlast its script, and then ends by itself.
    main = [
        it
        for it in routes
        if it.may_save or it.has(ProgramKind.RANK, ProgramKind.SCRIPT, ProgramKind.LAUNCHER)
    ]
    below = sum(main or routes, Route())
    # A shell runs its trap only after the foreground program has ended, so both get the signal.
    if shell.has_handler:
        return Route([shell], delegated=sum(jobs, Route()).targets) + below
    return _below(shell, below) if below.targets else Route([shell])


def _below(parent: Program, route: Route) -> Route:
    """Add a parent without a handler to a route. The parent is spared if a target may save."""
    return (Route(passed=[parent]) if route.may_save else Route(parents=[parent])) + route


def _is_background(tree: ProcessTree, process: psutil.Process) -> bool:
    """Prefer what was seen at the process's start, as torchrun later installs a SIGQUIT handler."""
    probe = tree.probe_of(process.pid)
    return probe.began_in_background if probe else signals.is_background(process)


def _is_command(process: psutil.Process) -> bool:
    """Whether a Python runs a command that pip has installed beside it, such as torchrun."""
    with suppress(psutil.Error, ValueError):
        python, script, *_ = map(os.path.dirname, process.cmdline())
        return bool(python) and python == script
    return False
