"""One rank on this host: its processes, its signals, and what it left behind."""

import asyncio
import signal
from dataclasses import dataclass, field

import psutil

from trainlaunch.background import all_of
from trainlaunch.diagnose.failure import exit_code
from trainlaunch.diagnose.tracebacks import Crash, Frame, user_frames
from trainlaunch.monitor.probes import ProbeLink
from trainlaunch.process import signals
from trainlaunch.process.keepers import Process
from trainlaunch.process.writing import Kills, open_for_writing

# A rank's children can keep its pipes open, so its last words are awaited only this long.
_LAST_WORDS = 0.3
_AFTER_A_CRASH = 10
_AT_ONCE = 0.5
_SURVIVOR_CHECK = 0.05


@dataclass(eq=False)
class Rank:
    number: int
    process: Process
    probes: dict[int, ProbeLink] = field(default_factory=dict)
    # Its own process has an uncaught exception, and may yet take long to exit.
    crashed: asyncio.Event = field(default_factory=asyncio.Event)
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    # We held SIGTERM back, as it was cleaning up; we sent it; we sent SIGKILL.
    held: bool = False
    terminated: bool = False
    killed: bool = False
    # It had an exception in hand when it was to be ended. And the one that it has not dealt with.
    raised_before_halt: bool = False
    unwinding: Crash | None = None
    stack_when_signalled: tuple[Frame, ...] = ()
    _targets: signals.Targets = field(default_factory=signals.Targets)

    def probe(self, process: psutil.Process, new: bool) -> ProbeLink:
        def changed() -> None:
            if process.pid == self.process.pid and self.probes[process.pid].crash:
                self.crashed.set()

        if new:  # The same pid comes again after an exec.
            self.probes[process.pid] = ProbeLink(process, changed)
        return self.probes[process.pid]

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
        if not (probe and probe.crash and self.process.status == 1):
            return None
        # A shell may have handled it and gone on, unless it is the last that was said or done.
        kind, tails = probe.crash.kind, [relay.tail() for relay in self.process.relays]
        said_last = any(kind in "".join(tail.splitlines()[-_AFTER_A_CRASH:]) for tail in tails)
        done_last = abs(self.process.exited_at - probe.closed_at) < _AT_ONCE
        is_a_program = user_frames(probe.crash.frames)  # Not a `python -c "import apex"`.
        return probe.crash if said_last or (done_last and is_a_program) else None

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
        return -signal.SIGKILL if self.process.status is None else self.process.status

    def processes(self) -> list[psutil.Process]:
        # Should its keeper have been killed, the rank is no longer below it.
        own = signals.family(self.process.handle) if self.process.handle else []
        return list(dict.fromkeys((*own, *signals.descendants(self.process.keeper))))

    def terminate(self, targets: signals.Targets) -> None:
        if self.running and targets.direct and not self.terminated:
            self.terminated = True
            self._targets = targets
            # SIGCONT, because a stopped process would not act on the first.
            signals.send(targets.direct, signal.SIGTERM, signal.SIGCONT)

    def kill(self, kills: Kills, why: str) -> None:
        if not (self.ended.is_set() or self.killed):
            self.killed = True
            processes = self.processes()
            kills.note(f"rank {self.number}", why, open_for_writing(processes))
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
