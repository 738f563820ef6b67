"""Warns the user when a Python has loaded torch without our probe, which leaves us blind."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress

import psutil

from trainlaunch.job.secrets import MASKED
from trainlaunch.process import signals
from trainlaunch.process.signals import KillLog
from trainlaunch.ranks.process_tree import ProcessTree

log = logging.getLogger("trainlaunch")

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0


class MissingProbes:
    """Looks for such Pythons, and warns at most once in a launch."""

    def __init__(self, trees: Sequence[ProcessTree], kills: KillLog) -> None:
        self._trees = trees
        self._name = kills.name
        self._warned = False

    async def watch(self) -> None:
        """Check the process trees, often at first and then ever more rarely."""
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
            # A process must be seen twice, as its probe may have been just about to connect.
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
    """Whether this is a Python with torch. Workers and `python -c` normally have no probe."""
    with suppress(psutil.Error, OSError):
        if not signals.is_python(process) or "-c" in process.cmdline()[:5]:
            return False
        is_worker = signals.is_python_worker(process)
        return not is_worker and signals.has_loaded(process, "/libtorch_python.so")
    return False
