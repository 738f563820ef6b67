"""Finds who gets a signal: the ranks, past the shells and launchers that have started them.

A program of the user's own that has a handler gets it alone.
"""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto

import psutil

from trainlaunch.diagnose.tracebacks import is_library, user_frames
from trainlaunch.process import signals
from trainlaunch.ranks.process_tree import ProcessTree


class Role(Enum):
    SHELL = auto()
    # It has come to a process group, or has made training steps.
    RANK = auto()
    # It is no rank, and the handler that it has is an installed package's.
    LAUNCHER = auto()
    # Any other Python that may train or save: it has a probe that listens, or a handler.
    SCRIPT = auto()
    OTHER = auto()


@dataclass(frozen=True)
class Program:
    process: psutil.Process
    role: Role
    # It has a handler of its own for SIGTERM.
    handles: bool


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
    def saves(self) -> bool:
        return any(it.handles and it.role is not Role.LAUNCHER for it in self.targets)

    def has(self, *roles: Role) -> bool:
        return any(it.role in roles for it in (*self.targets, *self.passed, *self.parents))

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
            follow = _through_shell if program.role is Role.SHELL else _through_program
            return follow(tree, program)
    return Route()


def identify(tree: ProcessTree, process: psutil.Process) -> Program:
    probe, handles = tree.probe_of(process.pid), signals.has_own_handler(process)
    if signals.is_shell(process):
        role = Role.SHELL
    elif signals.is_loader_worker(process) or not (probe or signals.is_python(process)):
        role = Role.OTHER
    elif probe and (probe.has_joined or probe.snapshot.has_stepped):
        role = Role.RANK
    elif handles:
        installed = is_library(probe.snapshot.handler_file) if probe else _is_command(process)
        role = Role.LAUNCHER if installed and not (probe and probe.is_assigned) else Role.SCRIPT
    else:
        role = Role.SCRIPT if probe else Role.OTHER
    return Program(process, role, handles)


def _through_program(tree: ProcessTree, program: Program) -> Route:
    process, role = program.process, program.role
    probe = tree.probe_of(process.pid)
    if program.handles and role in (Role.RANK, Role.SCRIPT):
        return Route([program])
    # The other children of a rank, or of a script that has ended, are in the background.
    if role is Role.RANK or (probe and probe.leaving):
        ranks = [r.probe for r in tree.nested if r.running and process.pid in r.probe.ancestors]
        children = [c for c in process.children() if any(c.pid in it.lineage for it in ranks)]
    else:
        children = process.children()
    routes = (find_route(tree, child) for child in children)
    below = sum((it for it in routes if it.has(Role.RANK, Role.SCRIPT, Role.LAUNCHER)), Route())
    if not below.targets or (probe and probe.has_joined):
        return Route([program]) + below
    if not program.handles:
        return _below(program, below)
    # An installed trainer has helpers too, so a launcher is one with the user's work below it.
    probes = filter(None, (tree.probe_of(it.process.pid) for it in below.targets))
    runs_users_code = any(it.is_assigned or user_frames(it.snapshot.stack) for it in probes)
    if below.saves or below.has(Role.RANK) or runs_users_code:
        return Route(passed=[Program(process, Role.LAUNCHER, handles=True)]) + below
    return Route([program])


def _through_shell(tree: ProcessTree, shell: Program) -> Route:
    children = shell.process.children()
    jobs = [find_route(tree, c) for c in children if _is_background(tree, c)]
    routes = [find_route(tree, c) for c in children if not _is_background(tree, c)]
    if not shell.handles:
        # Beside a program in the foreground, a job is a helper, unless it trains or saves.
        routes += [job for job in jobs if not routes or job.saves or job.has(Role.RANK)]
    # A `tee` must outlast the script that writes to it, and ends by itself then.
    main = [it for it in routes if it.saves or it.has(Role.RANK, Role.SCRIPT, Role.LAUNCHER)]
    below = sum(main or routes, Route())
    if shell.handles:  # It runs its trap only when the program in the foreground has ended.
        return Route([shell], delegated=sum(jobs, Route()).targets) + below
    return _below(shell, below) if below.targets else Route([shell])


def _below(parent: Program, route: Route) -> Route:
    """A parent without a handler is spared if the signal leads to a save."""
    return (Route(passed=[parent]) if route.saves else Route(parents=[parent])) + route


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
