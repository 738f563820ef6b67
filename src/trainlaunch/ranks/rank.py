"""One rank on this host: its processes, its state, and what it left behind."""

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
from trainlaunch.process.signals import Kills
from trainlaunch.ranks.probes import ExitCall, ProbeLink

# A rank's children can keep its pipes open, so its last words are awaited only this long.
_DRAIN_TIMEOUT = 0.3
# As faulthandler names them.
_FAULTS = {
    "Bus error": signal.SIGBUS,
    "Floating point exception": signal.SIGFPE,
    "Floating-point exception": signal.SIGFPE,
    "Illegal instruction": signal.SIGILL,
    "Segmentation fault": signal.SIGSEGV,
}


class Lifecycle(IntEnum):
    """A rank's life, which only goes down this list. The last state stays when it has exited."""

    RUNNING = auto()
    # Its script has ended by itself. Threads and exit functions may still be at work.
    ENDING = auto()
    # Another rank has failed, and the script's own launcher is about to end this one.
    PEER_FAILED = auto()
    # Our signal has gone to the script's handler, has raised KeyboardInterrupt, or met no handler.
    HANDLING_SIGNAL = auto()
    INTERRUPTED = auto()
    TERMINATED = auto()
    KILLED = auto()


@dataclass(eq=False)
class Rank:
    """What a keeper has started. It is one rank, unless it starts ranks of its own."""

    number: int
    process: Process
    state: Lifecycle = Lifecycle.RUNNING
    # Its own, or behind a shell those of the Pythons that the shell runs. By pid.
    probes: dict[int, ProbeLink] = field(default_factory=dict)
    nested: list["Descendant"] = field(default_factory=list)
    # The error that it had raised, or was handling, when we came to end it.
    raised: Crash | None = None
    # When its script ended.
    left_at: float = math.inf
    # It has an uncaught exception, and may yet take long to exit. And all is known of its exit.
    crashed: asyncio.Event = field(default_factory=asyncio.Event)
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    # Of the first exception that it was seen to handle.
    _first_exception_serial: int = 0

    def advance(self, state: Lifecycle) -> None:
        is_first_signal = not self.was_signalled and state >= Lifecycle.HANDLING_SIGNAL
        if is_first_signal:
            self.raised = self.crash or (None if state is Lifecycle.INTERRUPTED else self.raised)
        if is_first_signal or state is Lifecycle.KILLED or self.state is Lifecycle.RUNNING:
            self.state = state

    @property
    def was_signalled(self) -> bool:
        return self.state >= Lifecycle.HANDLING_SIGNAL

    @property
    def was_cut_short(self) -> bool:
        """We have ended it, or its launcher has, so its status is not its own."""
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
        """Behind a shell, the Python that uses collectives, or else the latest."""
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
        return min(self.left_at, self.process.exited_at)

    @property
    def crash(self) -> Crash | None:
        """The uncaught exception of its own process."""
        return self.own_probe.crash if self.own_probe else None

    @property
    def exit_call(self) -> ExitCall | None:
        """The script's call for the status with which it has ended."""
        call = self.own_probe.exit_call if self.own_probe else None
        return call if call and call.status == self.status else None

    @property
    def error(self) -> Crash | None:
        """The exception behind its end. What our signal has made it raise is none."""
        if self.was_signalled and (self.running or self.was_cut_short):
            return self.raised
        return self.crash or (self.raised if self.status < 0 else None)

    @property
    def has_failed(self) -> bool:
        return bool(self.status and (self.error or not (self.running or self.was_cut_short)))

    @property
    def is_handling(self) -> bool:
        """It handles an exception and makes no steps. A loop that retries goes on to another."""
        snapshot = self.own_probe.snapshot if self.own_probe else None
        if not (snapshot and snapshot.handling and snapshot.is_handling):
            return False
        return snapshot.handling.serial == self._first_exception_serial

    @property
    def fault(self) -> str:
        dumps = self.own_probe.faults.decode(errors="replace") if self.own_probe else ""
        _, marker, dump = dumps.rpartition("Fatal Python error")
        return marker + dump.partition("Extension modules:")[0] if marker else ""

    @property
    def exit_code(self) -> int:
        return exit_code(self.status)

    @property
    def status(self) -> int:
        """The exit code, or minus the signal. While it runs, that of SIGKILL."""
        status = -signal.SIGKILL if self.process.status is None else self.process.status
        # A KeyboardInterrupt that we have caused is no more its fault than our SIGTERM would be.
        is_ours = self.state is Lifecycle.INTERRUPTED and exit_code(status) == 128 + signal.SIGINT
        return -signal.SIGTERM if is_ours else status

    def processes(self) -> list[psutil.Process]:
        # Should its keeper have been killed, the rank is no longer below it.
        own = signals.tree(self.process.handle) if self.process.handle else []
        return self._without_nested([*own, *signals.descendants(self.process.keeper)])

    def _without_nested(self, processes: list[psutil.Process]) -> list[psutil.Process]:
        theirs = {p for rank in self.nested for p in signals.tree(rank.probe.process)}
        return [process for process in dict.fromkeys(processes) if process not in theirs]

    def output(self, since: float = -math.inf) -> tuple[str, str]:
        """The end of its stdout, and of its stderr."""
        stdout, stderr = (relay.tail(since) for relay in self.process.relays)
        return stdout, stderr

    def note_script_end(self) -> None:
        for relay in self.process.relays:
            relay.read_ahead()
        self.left_at = min(self.left_at, time.monotonic())
        self.advance(Lifecycle.ENDING)

    async def ask_for_exception(self, timeout: float) -> None:
        """Ask which exception it is handling. One that it has gone on from is forgotten."""
        probe = self.own_probe
        if not probe or probe.script_ended or not await probe.ask(STACK, timeout):
            return
        if handling := probe.snapshot.handling:
            self._first_exception_serial = self._first_exception_serial or handling.serial
        if not self.is_handling:
            self.raised = None
        elif not self.was_signalled:
            self.raised = probe.snapshot.unwinding

    def kill(self, kills: Kills, why: str, *, routine: bool = False) -> None:
        if not (self.ended.is_set() or self.state is Lifecycle.KILLED):
            self.advance(Lifecycle.KILLED)
            processes = self.processes()
            kills.note(self.name, why, open_for_writing(processes), routine=routine)
            signals.send(processes, signal.SIGKILL)

    async def last_words(self) -> None:
        closing = [probe.closed for probe in self.probes.values()]
        drained = [relay.drained for relay in self.process.relays]
        await all_of(*closing, *drained, timeout=_DRAIN_TIMEOUT)
        for relay in self.process.relays:
            relay.read_ahead()


@dataclass(eq=False)
class Descendant(Rank):
    """A Python below the entry point: a rank of the script's own starting, or a helper."""

    # One that has only its local index does not know its global rank yet.
    is_numbered: bool = True
    # A shell tells nobody how its children have ended.
    status_is_known: bool = False
    # Its output when it left: all of it, and what may explain its call to exit.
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
        what = self.fault.partition("\n")[0].removeprefix("Fatal Python error: ")
        return _FAULTS.get(what, signal.SIGABRT) if what else 0

    def output(self, since: float = -math.inf) -> tuple[str, str]:
        kept = self._exit_output if self.exit_call and since > -math.inf else self._output
        return kept or super().output(since)

    def note_script_end(self) -> None:
        """It shares its pipes, so what its launcher goes on to say would bury its last words."""
        super().note_script_end()
        self._output = self._output or super().output()
        if call := self.probe.exit_call:
            self._exit_output = self._exit_output or super().output(call.explained_since)

    def ended_before(self, other: "Descendant") -> bool:
        return self.probe.closed_at < other.probe.opened_at

    def processes(self) -> list[psutil.Process]:
        return self._without_nested(signals.tree(self.probe.process))

    def note_exit(self, status: int, *, known: bool = True) -> None:
        process = self.process
        if process.status is None:
            process.status, process.exited_at = status, time.monotonic()
            self.status_is_known = known
            process.exited.set()
