"""Finds who gets a signal: the ranks, past the shells and launchers that have started them.

A program of the user's own that has a handler gets it alone.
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


class ProgramKind(Enum):
    SHELL = auto()
    # It has come to a process group, or has made training steps.
    RANK = auto()
    # It is no rank, and the handler that it has is an installed package's.
    LAUNCHER = auto()
    # Any other Python that may train or save: it has a probe that answers_questions, or a handler.
    SCRIPT = auto()
    OTHER = auto()


@dataclass(frozen=True)
class Program:
    process: psutil.Process
    kind: ProgramKind
    # It has a handler of its own for SIGTERM.
    has_handler: bool


@dataclass
class Route:
    targets: list[Program] = field(default_factory=list)
    # Parents that get the signal with the targets, or they would go on to their next line.
    parents: list[Program] = field(default_factory=list)
    # Launchers, and the parents of a target that has a handler.
    passed: list[Program] = field(default_factory=list)
    # The background jobs of a shell with a trap, which is expected to signal them itself.
    delegated: list[Program] = field(default_factory=list)

    @property
    def may_save(self) -> bool:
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


def find_route(tree: ProcessTree, process: psutil.Process | None) -> Route:
    """From a process down. The probes' latest answers say what each Python is."""
    with suppress(psutil.Error):
        if process and signals.is_alive(process):
            program = identify(tree, process)
            follow = _through_shell if program.kind is ProgramKind.SHELL else _through_program
            return follow(tree, program)
    return Route()


def identify(tree: ProcessTree, process: psutil.Process) -> Program:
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
    process, kind = program.process, program.kind
    probe = tree.probe_of(process.pid)
    if program.has_handler and kind in (ProgramKind.RANK, ProgramKind.SCRIPT):
        return Route([program])
    # The other children of a rank, or of a script that has ended, are in the background.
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
    # An installed trainer has helpers too, so a launcher is one with the user's work below it.
    probes = filter(None, (tree.probe_of(it.process.pid) for it in below.targets))
    runs_users_code = any(it.has_local_rank or user_frames(it.snapshot.stack) for it in probes)
    if below.may_save or below.has(ProgramKind.RANK) or runs_users_code:
        return Route(passed=[Program(process, ProgramKind.LAUNCHER, has_handler=True)]) + below
    return Route([program])


def _through_shell(tree: ProcessTree, shell: Program) -> Route:
    children = shell.process.children()
    jobs = [find_route(tree, c) for c in children if _is_background(tree, c)]
    routes = [find_route(tree, c) for c in children if not _is_background(tree, c)]
    if not shell.has_handler:
        # Beside a program in the foreground, a job is a helper, unless it trains or saves.
        routes += [job for job in jobs if not routes or job.may_save or job.has(ProgramKind.RANK)]
    # A `tee` must outlast the script that writes to it, and ends by itself then.
    main = [
        it
        for it in routes
        if it.may_save or it.has(ProgramKind.RANK, ProgramKind.SCRIPT, ProgramKind.LAUNCHER)
    ]
    below = sum(main or routes, Route())
    if shell.has_handler:  # It runs its trap only when the program in the foreground has ended.
        return Route([shell], delegated=sum(jobs, Route()).targets) + below
    return _below(shell, below) if below.targets else Route([shell])


def _below(parent: Program, route: Route) -> Route:
    """A parent without a handler is spared if the signal leads to a save."""
    return (Route(passed=[parent]) if route.may_save else Route(parents=[parent])) + route


def _is_background(tree: ProcessTree, process: psutil.Process) -> bool:
    """torchrun hides the sign of that with a handler, so its probe looks before."""
    probe = tree.probe_of(process.pid)
    return probe.began_in_background if probe else signals.is_background(process)


def _is_command(process: psutil.Process) -> bool:
    """Whether a Python runs a command that pip has installed beside it, such as torchrun."""
    with suppress(psutil.Error, ValueError):
        python, script, *_ = map(os.path.dirname, process.cmdline())
        return bool(python) and python == script
    return False


# JOINED: Decides which signal a process gets, and whether that has to wait.
# JOINED: A rank gets it at once if it has a handler, or if the signal is SIGINT. Otherwise the signal waits
# JOINED: while the rank is already ending, or is writing.
# MPI_Finalize waits for all ranks, the dead ones too. Before it, Python closes the script's files.
_FINALIZE_PATIENCE = 2.0


class SignalDelay:
    """For the processes of one process tree. Without a `cause`, they are ended for a stop."""

    def __init__(self, tree: ProcessTree, cause: Cause | None, stopping: Stopping) -> None:
        self._tree = tree
        self._cause = cause
        self._stopping = stopping
        # Of the programs that have no probe, and so have not been followed until now.
        self._writes: dict[psutil.Process, WriteRate] = {}

    def signal_for(self, process: psutil.Process) -> signal.Signals:
        """That of the stop, where it is handled. A handler that saves beats KeyboardInterrupt."""
        number, probe = self._stopping.signal, self._tree.probe_of(process.pid)
        # After SIGINT, a shell goes on with its next line if a pipeline's last program ends well.
        if signals.is_shell(process) or not signals.has_own_handler(process, number):
            return signal.SIGTERM
        interrupts = number == signal.SIGINT and not (probe and probe.snapshot.catches_sigint)
        return signal.SIGTERM if interrupts and signals.has_own_handler(process) else number

    def applies_to(self, process: psutil.Process) -> bool:
        probe, number = self._tree.probe_of(process.pid), self.signal_for(process)
        # In a hang, nothing has been at work for a long time.
        if number == signal.SIGINT or (self._cause and self._cause.hung):
            return False
        handles = signals.has_own_handler(process, number)
        if probe and probe.script_ended:
            # After a failure, a handler could only interrupt the shutdown of a script that is over.
            is_stuck = time.monotonic() - probe.finalizing_since > _FINALIZE_PATIENCE
            return not (is_stuck or (handles and not self._cause))
        if handles:
            return False
        if probe:
            return probe.writes.update() or self._tree.member_of(process).is_handling
        return self._writes.setdefault(process, WriteRate(process)).update()
