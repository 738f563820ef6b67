"""One rank on this host: its processes, its signals, and what it left behind."""

import asyncio
import re
import signal
import time
from dataclasses import dataclass, field

import psutil

from trainlaunch.background import all_of
from trainlaunch.diagnose.evidence import Claim
from trainlaunch.diagnose.failure import exit_code
from trainlaunch.diagnose.tracebacks import Crash, Frame, user_frames
from trainlaunch.diagnose.verdict import TERMINATED
from trainlaunch.monitor.probes import ProbeLink
from trainlaunch.process import signals
from trainlaunch.process.keepers import Process
from trainlaunch.process.writing import Kills, open_for_writing

# A rank's children can keep its pipes open, so its last words are awaited only this long.
_LAST_WORDS = 0.3
_LAST_LINES = 10
_AT_ONCE = 0.5
# As `cp` and other programs fail.
_PROGRAM_ERROR = re.compile(r"(?m)^(?!error|fatal|warning|sys)[a-z][\w./-]*: .+: .+\n?\Z")
_SURVIVOR_CHECK = 0.05
# As faulthandler names them.
_FAULTS = {
    "Bus error": signal.SIGBUS,
    "Floating point exception": signal.SIGFPE,
    "Floating-point exception": signal.SIGFPE,
    "Illegal instruction": signal.SIGILL,
    "Segmentation fault": signal.SIGSEGV,
}


@dataclass(eq=False)
class Rank:
    """What a keeper has started. It is one rank, unless it starts ranks of its own."""

    number: int
    process: Process
    # Its own, or behind a shell those of the Pythons that the shell runs. By pid.
    probes: dict[int, ProbeLink] = field(default_factory=dict)
    # The ranks below it, and those that we have begun to end.
    nested: list["Descendant"] = field(default_factory=list)
    winding_down: list["Descendant"] = field(default_factory=list)
    # Its own process has an uncaught exception, and may yet take long to exit.
    crashed: asyncio.Event = field(default_factory=asyncio.Event)
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    # When its script ended.
    left_at: float | None = None
    # We held SIGTERM back, as it was cleaning up; we sent it; we sent SIGKILL.
    held: bool = False
    got_signal: asyncio.Event = field(default_factory=asyncio.Event)
    killed: bool = False
    had_handler: bool = False
    # All that got SIGTERM on its account.
    signalled: list[psutil.Process] = field(default_factory=list)
    launcher_was_signalled: bool = False
    # It was running when the launcher of a script learned that another rank had failed.
    doomed: bool = False
    # It had an exception in hand when it was to be ended. And the one that it has not dealt with.
    raised_before_halt: bool = False
    unwinding: Crash | None = None
    stack_when_signalled: tuple[Frame, ...] = ()
    _targets: signals.Targets = field(default_factory=signals.Targets)
    _was_interrupted: bool = False

    @property
    def terminated(self) -> bool:
        return self.got_signal.is_set()

    @property
    def was_cut_short(self) -> bool:
        """We have ended it, or its launcher has, so its status is not its own."""
        by_launcher = self.doomed and self.status in (-signal.SIGTERM, -signal.SIGKILL)
        return self.killed or by_launcher or (self.terminated and self.exit_code == TERMINATED)

    @property
    def claim(self) -> Claim | None:
        own = self.probes.get(self.process.pid)
        return own.claim if own else None

    @property
    def name(self) -> str:
        return "the entry point" if self.nested and not self.claim else f"rank {self.number}"

    @property
    def live_probes(self) -> list[ProbeLink]:
        return [probe for probe in self.probes.values() if not probe.closed.is_set()]

    @property
    def main_probe(self) -> ProbeLink | None:
        """Behind a shell, the Python that uses collectives, or else the latest."""
        probes = self.live_probes or list(self.probes.values())
        return max(reversed(probes), key=lambda probe: probe.pulse.completed > 0, default=None)

    @property
    def running(self) -> bool:
        return bool(self.process.pid) and self.process.status is None

    @property
    def crash(self) -> Crash | None:
        if own := self.probes.get(self.process.pid) or self._trainer_behind_shell:
            return own.crash
        probe = self._last_probe
        if not (probe and probe.crash and self.process.status == 1) or self.failed_after(probe):
            return None
        # A shell may have handled it and gone on, unless it is the last that was said or done.
        kind, tails = probe.crash.kind, [relay.tail() for relay in self.process.relays]
        said_last = any(kind in "".join(tail.splitlines()[-_LAST_LINES:]) for tail in tails)
        done_last = abs(self.process.exited_at - probe.closed_at) < _AT_ONCE
        is_a_program = user_frames(probe.crash.frames)  # Not a `python -c "import apex"`.
        return probe.crash if said_last or (done_last and is_a_program) else None

    def failed_after(self, probe: ProbeLink) -> bool:
        """Whether a shell went on from this Python's exception, to a program that then failed."""
        if not (probe.crash and probe.crash.text) or probe.has_trained:
            return False
        _, found, later = self.output()[1].rpartition(probe.crash.text)
        return bool(found and _PROGRAM_ERROR.search(later))

    @property
    def _trainer_behind_shell(self) -> ProbeLink | None:
        """Its exception has failed the other ranks, whatever the shell goes on to do."""
        trainers = [probe for probe in self.probes.values() if probe.has_trained]
        return trainers[-1] if trainers and trainers[-1].crash else None

    @property
    def has_moved_on(self) -> bool:
        """It has succeeded, or had no exception in hand when we signalled it."""
        probe = self.main_probe
        return not self.status or (self.terminated and not (probe and probe.snapshot.handling))

    @property
    def left_by_exit(self) -> bool:
        """The script has ended with no exception, so any traceback in its output was handled."""
        own = self.probes.get(self.process.pid)
        return bool(own and own.leaving and not own.crash)

    @property
    def fault(self) -> str:
        dumps = self._last_probe.faults.decode(errors="replace") if self._last_probe else ""
        _, marker, dump = dumps.rpartition("Fatal Python error")
        return marker + dump.partition("Extension modules:")[0] if marker else ""

    @property
    def _last_probe(self) -> ProbeLink | None:
        return self.probes.get(self.process.pid) or next(reversed(self.probes.values()), None)

    @property
    def exit_code(self) -> int:
        return exit_code(self.status)

    @property
    def status(self) -> int:
        """The exit code, or minus the signal."""
        status = -signal.SIGKILL if self.process.status is None else self.process.status
        # A KeyboardInterrupt that we have caused is no more its fault than our SIGTERM would be.
        is_ours = self._was_interrupted and exit_code(status) == 128 + signal.SIGINT
        return -signal.SIGTERM if is_ours else status

    def processes(self) -> list[psutil.Process]:
        # Should its keeper have been killed, the rank is no longer below it.
        own = signals.family(self.process.handle) if self.process.handle else []
        return self._without_nested([*own, *signals.descendants(self.process.keeper)])

    def _without_nested(self, processes: list[psutil.Process]) -> list[psutil.Process]:
        theirs = {p for rank in self.nested for p in signals.family(rank.probe.process)}
        return [process for process in dict.fromkeys(processes) if process not in theirs]

    def output(self) -> tuple[str, str]:
        """The end of its stdout, and of its stderr."""
        stdout, stderr = (relay.tail() for relay in self.process.relays)
        return stdout, stderr

    def note_leaving(self) -> None:
        self.left_at = time.monotonic()

    def terminate(self, targets: signals.Targets, number: int) -> None:
        if self.running and targets.direct and not self.terminated:
            self.got_signal.set()
            self.signalled += targets.direct
            self._was_interrupted = number == signal.SIGINT
            self.had_handler = not self._was_interrupted and any(
                signals.has_own_handler(target, number) for target in targets.direct
            )
            self._targets = targets
            # SIGCONT, because a stopped process would not act on the first.
            signals.send(targets.direct, number, signal.SIGCONT)

    def kill(self, kills: Kills, why: str, *, quietly: bool = False) -> None:
        if not (self.ended.is_set() or self.killed):
            self.killed = True
            processes = self.processes()
            if (files := open_for_writing(processes)) or not quietly:
                kills.note(self.name, why, files)
            signals.send(processes, signal.SIGKILL)

    async def last_words(self) -> None:
        closing = [probe.closed for probe in self.probes.values()]
        drained = [relay.drained for relay in self.process.relays]
        await all_of(*closing, *drained, timeout=_LAST_WORDS)
        for relay in self.process.relays:
            relay.read_ahead()

    async def outlast_shell(self) -> None:
        """A shell may leave before the program behind it has saved, or has even been told."""
        signals.send(self._targets.delegated, signal.SIGTERM)
        survivors: list[psutil.Process] = self._targets.direct + self._targets.delegated
        while any(signals.is_alive(p) and p not in self.process.finalizing for p in survivors):
            await asyncio.sleep(_SURVIVOR_CHECK)


@dataclass(eq=False)
class Descendant(Rank):
    """A Python below the entry point: a rank of the script's own starting, or a helper."""

    # One that has only its local index does not know its global rank yet.
    is_numbered: bool = True
    # A shell tells nobody how its children have ended.
    status_is_known: bool = False
    _output: tuple[str, str] | None = None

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

    def ended_before(self, other: "Descendant") -> bool:
        return self.probe.closed_at < other.probe.opened_at

    def processes(self) -> list[psutil.Process]:
        return self._without_nested(signals.family(self.probe.process))

    def output(self) -> tuple[str, str]:
        return self._output or super().output()

    def note_leaving(self) -> None:
        """It shares its pipes, so what its launcher goes on to say would bury its last words."""
        super().note_leaving()
        for relay in self.process.relays:
            relay.read_ahead()
        self._output = super().output()

    def note_exit(self, status: int, *, known: bool = True) -> None:
        process = self.process
        if process.status is None:
            process.status, process.exited_at = status, time.monotonic()
            self.status_is_known = known
            process.exited.set()
