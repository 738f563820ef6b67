"""One rank on this host: its processes, how far its end has come, and the evidence of a failure.

A `Rank` joins what the keeper reports (the exit status) with what the probe reports (an exception
or a call to exit) and with the signals that we have sent. From those it tells whether the rank
failed by itself or was ended by us. `supervisor/failures.py` turns that into a `Cause`.
"""

import asyncio
import math
import signal
import time
from dataclasses import dataclass, field
from enum import IntEnum, auto

import psutil

from trainlaunch.background import all_of
from trainlaunch.diagnose.evidence import Registration
from trainlaunch.diagnose.failure import exit_code
from trainlaunch.diagnose.tracebacks import Crash
from trainlaunch.diagnose.verdict import TERMINATED
from trainlaunch.probe.link import STACK
from trainlaunch.process import signals
from trainlaunch.process.busy import open_for_writing
from trainlaunch.process.keepers import Process
from trainlaunch.process.signals import KillLog
from trainlaunch.ranks.probes import ExitCall, ProbeLink

# A rank's children can keep its pipes open, so we wait only this long for the rest of its output.
_DRAIN_TIMEOUT = 0.3
# The fatal signals, under the names that faulthandler prints.
_FAULTS = {
    "Bus error": signal.SIGBUS,
    "Floating point exception": signal.SIGFPE,
    "Floating-point exception": signal.SIGFPE,
    "Illegal instruction": signal.SIGILL,
    "Segmentation fault": signal.SIGSEGV,
}


class Lifecycle(IntEnum):
    """How far a rank's end has come. It moves only to a later member, and outlasts the exit."""

    RUNNING = auto()
    # Its script has ended by itself. Threads and exit functions may still be at work.
    ENDING = auto()
    # Another rank has failed, and the script's own launcher is about to end this one.
    PEER_FAILED = auto()
    # Our signal went to a handler of the script's.
    HANDLING_SIGNAL = auto()
    # We sent SIGINT, which normally raises KeyboardInterrupt.
    INTERRUPTED = auto()
    # Our signal met no handler.
    TERMINATED = auto()
    # We sent SIGKILL.
    KILLED = auto()


@dataclass(eq=False)
class Rank:
    """The entry point that a keeper has started. It is one rank, unless it starts ranks itself."""

    number: int
    process: Process
    state: Lifecycle = Lifecycle.RUNNING
    # By pid: the process's own probe or, if it is a shell, those of the Pythons that it runs.
    probes: dict[int, ProbeLink] = field(default_factory=dict)
    # The ranks that it has started.
    nested: list["Descendant"] = field(default_factory=list)
    # The exception that it had raised, or was handling, before we signalled it.
    raised: Crash | None = None
    # When its script ended.
    script_ended_at: float = math.inf
    # This is set as soon as it has an uncaught exception, which may be long before it exits.
    crashed: asyncio.Event = field(default_factory=asyncio.Event)
    # This is set when it has exited and all the evidence of that has been collected.
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    # The probe numbers exceptions. This is the number of the first that we saw the rank handle.
    _first_exception_serial: int = 0

    def advance(self, state: Lifecycle) -> None:
        """Move to a later state.

        ENDING and PEER_FAILED only follow RUNNING. After our first signal, only SIGKILL counts.
        """
        is_first_signal = not self.was_signalled and state >= Lifecycle.HANDLING_SIGNAL
        if is_first_signal:
            # Record what was raised until now, since a later exception may be our signal's doing.
            self.raised = self.crash or (None if state is Lifecycle.INTERRUPTED else self.raised)
        if is_first_signal or state is Lifecycle.KILLED or self.state is Lifecycle.RUNNING:
            self.state = state

    @property
    def was_signalled(self) -> bool:
        return self.state >= Lifecycle.HANDLING_SIGNAL

    @property
    def was_cut_short(self) -> bool:
        """Whether we or its launcher ended the rank, so that its status says nothing about it."""
        if self.state is Lifecycle.PEER_FAILED:
            return self.status in (-signal.SIGTERM, -signal.SIGKILL)
        return self.state is Lifecycle.KILLED or (
            self.was_signalled and self.exit_code == TERMINATED
        )

    @property
    def own_probe(self) -> ProbeLink | None:
        return self.probes.get(self.process.pid)

    @property
    def live_probes(self) -> list[ProbeLink]:
        return [probe for probe in self.probes.values() if not probe.closed.is_set()]

    @property
    def main_probe(self) -> ProbeLink | None:
        """The probe to ask. Below a shell, prefer a Python with collectives, then the latest."""
        probes = self.live_probes or list(self.probes.values())
        return max(reversed(probes), key=lambda probe: probe.counters.completed > 0, default=None)

    @property
    def registration(self) -> Registration | None:
        return self.own_probe.registration if self.own_probe else None

    @property
    def name(self) -> str:
        return "the entry point" if self.nested and not self.registration else f"rank {self.number}"

    @property
    def running(self) -> bool:
        return bool(self.process.pid) and self.process.status is None

    @property
    def ended_at(self) -> float:
        """When the script ended or the process exited, whichever came first."""
        return min(self.script_ended_at, self.process.exited_at)

    @property
    def crash(self) -> Crash | None:
        """The uncaught exception of the rank's own process."""
        return self.own_probe.crash if self.own_probe else None

    @property
    def exit_call(self) -> ExitCall | None:
        """The script's call to exit, if the process did end with the status of that call."""
        call = self.own_probe.exit_call if self.own_probe else None
        return call if call and call.status == self.status else None

    @property
    def error(self) -> Crash | None:
        """The exception that explains the rank's end. One that our signal caused does not count."""
        if self.was_signalled and (self.running or self.was_cut_short):
            return self.raised
        return self.crash or (self.raised if self.status < 0 else None)

    @property
    def has_failed(self) -> bool:
        """Whether the rank has failed by itself. After an exception, it may still be running."""
        return bool(self.status and (self.error or not (self.running or self.was_cut_short)))

    @property
    def is_handling(self) -> bool:
        """Whether the rank is handling an exception, and has made no step since that was raised.

        Only the first exception that we saw counts. A rank that has gone on to another is retrying
        in a loop, not cleaning up.
        """
        snapshot = self.own_probe.snapshot if self.own_probe else None
        if not (snapshot and snapshot.handling and snapshot.is_handling):
            return False
        return snapshot.handling.serial == self._first_exception_serial

    @property
    def fault(self) -> str:
        """faulthandler's dump of a fatal error such as a segfault, or "" if there was none."""
        dumps = self.own_probe.faults.decode(errors="replace") if self.own_probe else ""
        _, marker, dump = dumps.rpartition("Fatal Python error")
        return marker + dump.partition("Extension modules:")[0] if marker else ""

    @property
    def exit_code(self) -> int:
        return exit_code(self.status)

    @property
    def status(self) -> int:
        """The exit code, or minus the signal. A rank that still runs counts as killed."""
        status = -signal.SIGKILL if self.process.status is None else self.process.status
        # Dying of our SIGINT is no more the rank's fault than dying of our SIGTERM.
        is_ours = self.state is Lifecycle.INTERRUPTED and exit_code(status) == 128 + signal.SIGINT
        return -signal.SIGTERM if is_ours else status

    def processes(self) -> list[psutil.Process]:
        """The rank's process and its descendants, without the ranks that it has started."""
        # If the keeper was killed, the rank is no longer below it, so we list from both.
        own = signals.tree(self.process.handle) if self.process.handle else []
        return self._without_nested([*own, *signals.descendants(self.process.keeper)])

    def _without_nested(self, processes: list[psutil.Process]) -> list[psutil.Process]:
        theirs = {p for rank in self.nested for p in signals.tree(rank.probe.process)}
        return [process for process in dict.fromkeys(processes) if process not in theirs]

    def output(self, since: float = -math.inf) -> tuple[str, str]:
        """The last of the rank's stdout and stderr, as far as it came after the time `since`."""
        stdout, stderr = (relay.tail(since) for relay in self.process.relays)
        return stdout, stderr

    def note_script_end(self) -> None:
        for relay in self.process.relays:
            relay.read_ahead()
        self.script_ended_at = min(self.script_ended_at, time.monotonic())
        self.advance(Lifecycle.ENDING)

    async def ask_for_exception(self, timeout: float) -> None:
        """Update `raised` with the exception that the rank is handling, or clear it if none."""
        probe = self.own_probe
        if not probe or probe.script_ended or not await probe.ask(STACK, timeout):
            return
        if handling := probe.snapshot.handling:
            self._first_exception_serial = self._first_exception_serial or handling.serial
        if not self.is_handling:
            self.raised = None
        elif not self.was_signalled:
            self.raised = probe.snapshot.unwinding

    def kill(self, kills: KillLog, why: str, *, routine: bool = False) -> None:
        if not (self.ended.is_set() or self.state is Lifecycle.KILLED):
            self.advance(Lifecycle.KILLED)
            processes = self.processes()
            kills.note(self.name, why, open_for_writing(processes), routine=routine)
            signals.send(processes, signal.SIGKILL)

    async def drain(self) -> None:
        """Wait briefly for the last messages and output of a rank that has exited."""
        closing = [probe.closed for probe in self.probes.values()]
        drained = [relay.drained for relay in self.process.relays]
        await all_of(*closing, *drained, timeout=_DRAIN_TIMEOUT)
        for relay in self.process.relays:
            relay.read_ahead()


@dataclass(eq=False)
class Descendant(Rank):
    """A Python below the entry point: a rank that the script has started, or a helper."""

    # This is False while only its local rank is known, so that `number` is not its global rank.
    is_numbered: bool = True
    # This is False if the status is only assumed, as a shell does not report its children's.
    status_is_known: bool = False
    # The output when its script ended: all of it, and the part that may explain a call to exit.
    _output: tuple[str, str] | None = None
    _exit_output: tuple[str, str] | None = None

    @property
    def probe(self) -> ProbeLink:
        return self.probes[self.process.pid]

    @property
    def name(self) -> str:
        return f"rank {self.number}"

    @property
    def signal_of_fault(self) -> int:
        """The signal that faulthandler's dump names, or 0 if there is no dump."""
        what = self.fault.partition("\n")[0].removeprefix("Fatal Python error: ")
        return _FAULTS.get(what, signal.SIGABRT) if what else 0

    def output(self, since: float = -math.inf) -> tuple[str, str]:
        kept = self._exit_output if self.exit_call and since > -math.inf else self._output
        return kept or super().output(since)

    def note_script_end(self) -> None:
        """Keep the output now, as the launcher writes to the same pipes and would bury it."""
        super().note_script_end()
        self._output = self._output or super().output()
        if call := self.probe.exit_call:
            self._exit_output = self._exit_output or super().output(call.explained_since)

    def ended_before(self, other: "Descendant") -> bool:
        """Whether this process had ended before the other one started."""
        return self.probe.closed_at < other.probe.opened_at

    def processes(self) -> list[psutil.Process]:
        return self._without_nested(signals.tree(self.probe.process))

    def note_exit(self, status: int, *, known: bool = True) -> None:
        """Record the status. No keeper reports it, so several sources may, and the first counts."""
        process = self.process
        if process.status is None:
            process.status, process.exited_at = status, time.monotonic()
            self.status_is_known = known
            process.exited.set()
