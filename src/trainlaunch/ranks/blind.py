"""Finds the Pythons that have loaded torch without the probe, and says so."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from trainlaunch.job.secrets import MASKED
from trainlaunch.process import signals
from trainlaunch.process.signals import Kills
from trainlaunch.ranks.process_tree import ProcessTree

log = logging.getLogger("trainlaunch")

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0


class Blindness:
    """Warns once in a launch."""

    def __init__(self, trees: Sequence[ProcessTree], kills: Kills) -> None:
        self._trees = trees
        self._name = kills.name
        self._warned = False

    async def watch(self) -> None:
        suspects: set[psutil.Process] = set()
        pause = _SHORTEST_PAUSE
        while not self._warned:
            await asyncio.sleep(_SHORTEST_PAUSE if suspects else pause)
            pause = min(pause * 1.25, _LONGEST_PAUSE)
            earlier, suspects = suspects, set()
            for tree in self._trees:
                suspects |= {
                    process
                    for process in signals.descendants(tree.entry.process.keeper)
                    if not tree.probe_of(process.pid) and _may_train(process)
                }
            # At the first look, we may only not have read its greeting yet.
            for process in suspects & earlier:
                self.warn(self._name(process))

    def warn(self, who: str) -> None:
        if not self._warned:
            self._warned = True
            log.warning(
                "The probe could not get into %s, so its failures are read from its output, and "
                "its hangs have no stacks. Keep the variables PYTHONPATH and _trainlaunch_probe "
                "for it, and do not start Python with -S.",
                who,
                extra=MASKED,
            )


def _may_train(process: psutil.Process) -> bool:
    """Workers and one-liners get a probe only when they need one."""
    with suppress(psutil.Error, OSError):
        command = process.cmdline()
        if not signals.is_python(process) or "-c" in command[:5]:
            return False
        maps = Path(f"/proc/{process.pid}/maps")
        return not signals.is_python_worker(process) and b"/libtorch_python.so" in maps.read_bytes()
    return False
