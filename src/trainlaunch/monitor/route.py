"""Finds the way of a stop to the ranks: past launchers, and past parents that have no handler."""

import asyncio
import signal
from contextlib import suppress
from pathlib import Path

import psutil

from trainlaunch.inrank.probe import STACK
from trainlaunch.monitor.family import Family
from trainlaunch.monitor.probes import ProbeLink
from trainlaunch.process import signals
from trainlaunch.process.linger import LOADER_WORKER
from trainlaunch.process.signals import Passage, Role

_ANSWER_TIMEOUT = 1.0
# Where the kernel has a process that waits for a child, or for its output.
_WAITS = ("do_wait", "pipe_read", "pipe_wait")
_WAITING_FILES = ("/subprocess.py", "/multiprocessing/process.py")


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
    return signals.stop_targets(family.entry.process.handle, lambda p: _passage(family, p))


def waits_for_children(process: psutil.Process, probe: ProbeLink | None) -> bool:
    with suppress(OSError):
        if Path(f"/proc/{process.pid}/wchan").read_text().endswith(_WAITS):
            return True
    # A forked target has multiprocessing's frames above its own.
    stack = probe.snapshot.stack if probe else ()
    return any(
        frame.file.endswith(_WAITING_FILES) for frame in stack[-3:] if frame.function != "run"
    )


def _passage(family: Family, process: psutil.Process) -> Passage | None:
    probe, launchers = family.probe_of(process.pid), family.launchers
    children = process.children()
    if signals.handles(process, signal.SIGTERM):
        is_launcher = probe in launchers or any(_is_worker(child, process) for child in children)
        return Passage(Role.LAUNCHER, children) if is_launcher else None
    sought = [*(rank.probe for rank in family.nested if rank.running), *launchers]
    leads = [child for child in children if any(child.pid in probe.line for probe in sought)]
    if probe and probe.claim:
        return Passage(Role.RANK, leads)
    if not leads and waits_for_children(process, probe):
        leads = [child for child in children if _is_script(child)]
    return Passage(Role.PARENT, leads)


def _is_worker(child: psutil.Process, parent: psutil.Process) -> bool:
    """Of torchrun, which gives each a file of its own. This needs no probe."""
    with suppress(psutil.Error):
        own, above = (p.environ().get("TORCHELASTIC_ERROR_FILE") for p in (child, parent))
        return bool(own) and own != above and child.cmdline() != parent.cmdline()
    return False


def _is_script(child: psutil.Process) -> bool:
    """Data-loader workers have a handler too, and servers that are not Python often do."""
    with suppress(psutil.Error):
        return (
            signals.is_python(child) or signals.is_shell(child)
        ) and child.name() != LOADER_WORKER
    return False
