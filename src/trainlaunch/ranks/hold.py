"""Decides which signal a process gets, and whether that has to wait.

A rank gets it at once if it has a handler, or if the signal is SIGINT. Otherwise the signal waits
while the rank is already ending, or is writing.
"""

import signal
import time

import psutil

from trainlaunch.diagnose.cause import Cause
from trainlaunch.process import signals
from trainlaunch.process.busy import WriteRate
from trainlaunch.process.signals import Stopping
from trainlaunch.ranks.process_tree import ProcessTree

# MPI_Finalize waits for all ranks, the dead ones too. Before it, Python closes the script's files.
_FINALIZE_PATIENCE = 2.0


class Hold:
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
        if probe and probe.leaving:
            # After a failure, a handler could only interrupt the shutdown of a script that is over.
            is_stuck = time.monotonic() - probe.finalizing_since > _FINALIZE_PATIENCE
            return not (is_stuck or (handles and not self._cause))
        if handles:
            return False
        if probe:
            return probe.writes.update() or self._tree.member_of(process).is_handling
        return self._writes.setdefault(process, WriteRate(process)).update()
