"""Finds the way of a stop to the ranks: past launchers, and past parents that have no handler."""

import asyncio
import signal
from contextlib import suppress
from pathlib import Path

import psutil

from trainlaunch.inrank.probe import STACK
from trainlaunch.monitor.blind import has_torch
from trainlaunch.monitor.family import Family
from trainlaunch.monitor.probes import ProbeLink
from trainlaunch.process import signals
from trainlaunch.process.linger import LOADER_WORKER
from trainlaunch.process.signals import Passage, Role

_ANSWER_TIMEOUT = 1.0
# Where the kernel has a process that waits for a child, or for its output.
CHILD_WAITS = ("do_wait", "pipe_read", "pipe_wait")
# Their handlers are no part of the script: they only pass the signal on, or kill.
_WRAPPERS = ("timeout", "uv", "orterun", "prte")


async def survey(family: Family) -> None:
    """Learn what the parents are doing, for `stop_targets`."""
    parents = [
        probe
        for probe in family.probes
        if not (probe.claim or probe.leaving)
        and (family.nested or signals.descendants(probe.process))
    ]
    await asyncio.gather(*(probe.ask(STACK, _ANSWER_TIMEOUT) for probe in parents))


def stop_targets(family: Family) -> signals.Targets:
    return signals.stop_targets(family.entry.process.handle, _Guide(family))


class _Guide(signals.Guide):
    def __init__(self, family: Family) -> None:
        self._family = family

    def passage(self, process: psutil.Process) -> Passage | None:
        return _passage(self._family, process)

    def is_background(self, process: psutil.Process) -> bool:
        """torchrun has since put a handler on the signal that shows it."""
        probe = self._family.probe_of(process.pid)
        return probe.began_in_background if probe else super().is_background(process)


def awaited_children(process: psutil.Process, probe: ProbeLink | None) -> list[psutil.Process]:
    """The child that a process is waiting for, and those that run the same program."""
    with suppress(OSError, psutil.Error):
        wait = Path(f"/proc/{process.pid}/wchan").read_text()
        stack = probe.snapshot.stack[-3:] if probe else ()
        in_library = any(f.file.endswith("/subprocess.py") for f in stack)
        if (wait.endswith(CHILD_WAITS) or in_library) and (children := process.children()):
            pid = _first_argument(process) if wait == "do_wait" else 0
            awaited = max(children, key=lambda c: (c.pid == pid, c.create_time(), c.pid))
            return [child for child in children if program(child) == program(awaited)]
    return []


def program(process: psutil.Process) -> list[str]:
    """Its command without the options: for a Python, up to its script or module."""
    with suppress(psutil.Error):
        return [word for word in process.cmdline() if not word.startswith("-")][:2]
    return []


def _first_argument(process: psutil.Process) -> int:
    """Of the system call that it is in. Not every kernel tells."""
    with suppress(OSError, ValueError, IndexError):
        return int(Path(f"/proc/{process.pid}/syscall").read_text().split()[1], 16)
    return 0


def _passage(family: Family, process: psutil.Process) -> Passage | None:
    probe, launchers = family.probe_of(process.pid), family.launchers
    children = process.children()
    sought = [*(rank.probe for rank in family.nested if rank.running), *launchers]
    leads = [child for child in children if any(child.pid in probe.lineage for probe in sought)]
    if signals.handles(process, signal.SIGTERM):
        if probe in launchers or any(_is_worker(child, process) for child in children):
            # The resource tracker of multiprocessing stays for as long as its parent.
            workers = [child for child in children if not signals.ignores(child, signal.SIGTERM)]
            return Passage(Role.LAUNCHER, workers)
        wraps_ranks = leads and signals.executable(process) in _WRAPPERS
        return Passage(Role.LAUNCHER, leads) if wraps_ranks else None
    if probe and probe.claim:
        return Passage(Role.RANK, leads)
    # A child that has imported torch and listens may be training, however its parent waits.
    trainers = [
        child
        for child in children
        if (own := family.probe_of(child.pid)) and own.listens and not own.is_first
        if signals.handles(child, signal.SIGTERM) and child not in leads and _is_script(child)
    ]
    if not leads:
        leads = list(filter(_is_script, awaited_children(process, probe)))
    if not (leads or has_torch(process)):
        leads = trainers
    return Passage(Role.PARENT, leads, [child for child in trainers if child not in leads])


def _is_worker(child: psutil.Process, parent: psutil.Process) -> bool:
    """Of torchrun, which gives each a file of its own. This needs no probe."""
    with suppress(psutil.Error):
        own, above = (p.environ().get("TORCHELASTIC_ERROR_FILE") for p in (child, parent))
        return bool(own) and own != above and child.cmdline() != parent.cmdline()
    return False


def _is_script(child: psutil.Process) -> bool:
    """Data-loader workers have a handler too, and servers that are not Python often do."""
    with suppress(psutil.Error):
        is_worker = child.name() == LOADER_WORKER
        return (signals.is_python(child) or signals.is_shell(child)) and not is_worker
    return False
