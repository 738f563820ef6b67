"""One rank on this host: its processes, its signals, and what it left behind."""

import asyncio
import signal
from dataclasses import dataclass, field

import psutil

from trainlaunch.background import all_of
from trainlaunch.diagnose.failure import exit_code
from trainlaunch.diagnose.tracebacks import Crash
from trainlaunch.supervise import signals
from trainlaunch.supervise.keepers import Process
from trainlaunch.supervise.probes import Probe

# A rank's children can keep its pipes open, so its last words are awaited only this long.
_LAST_WORDS = 0.3
_ABORT_PATIENCE = 1.0
_AFTER_A_CRASH = 10
_SURVIVOR_CHECK = 0.05


@dataclass(eq=False)
class Rank:
    number: int
    process: Process
    probes: dict[int, Probe] = field(default_factory=dict)
    # Its own process has an uncaught exception or is aborting, and may yet take long to exit.
    crashed: asyncio.Event = field(default_factory=asyncio.Event)
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    terminated: bool = False
    killed: bool = False
    aborted: bool = False
    _targets: signals.Targets = field(default_factory=signals.Targets)

    def probe(self, pid: int, new: bool) -> Probe:
        def changed() -> None:
            probe = self.probes[pid]
            if pid == self.process.pid and (probe.crash or probe.aborting):
                self.crashed.set()

        if new:  # The same pid comes again after an exec.
            self.probes[pid] = Probe(pid, changed)
        return self.probes[pid]

    @property
    def live_probes(self) -> list[Probe]:
        return [probe for probe in self.probes.values() if not probe.closed.is_set()]

    @property
    def main_probe(self) -> Probe | None:
        """Behind a shell, the Python that uses collectives, or else the latest."""
        probes = self.live_probes or list(self.probes.values())
        return max(reversed(probes), key=lambda probe: probe.pulse.completed > 0, default=None)

    @property
    def running(self) -> bool:
        return bool(self.process.pid) and self.process.status is None

    @property
    def crash(self) -> Crash | None:
        probe = self._last_probe
        if not (probe and probe.crash):
            return None
        # A shell may have handled it and gone on.
        last_lines = self.process.relays[1].tail().splitlines()[-_AFTER_A_CRASH:]
        final = self.process.status == 1 and probe.crash.kind in "".join(last_lines)
        return probe.crash if final or probe.pid == self.process.pid else None

    @property
    def fault(self) -> str:
        dumps = self._last_probe.faults.decode(errors="replace") if self._last_probe else ""
        _, marker, dump = dumps.rpartition("Fatal Python error")
        return marker + dump.partition("Extension modules:")[0] if marker else ""

    @property
    def _last_probe(self) -> Probe | None:
        return self.probes.get(self.process.pid) or next(reversed(self.probes.values()), None)

    @property
    def exit_code(self) -> int:
        return exit_code(self.status)

    @property
    def status(self) -> int:
        """The exit code, or minus the signal."""
        if self.aborted:
            return -signal.SIGABRT
        return -signal.SIGKILL if self.process.status is None else self.process.status

    async def finish_abort(self) -> None:
        """The probe holds an aborting process up, so that its recorder can be read."""
        probe = self.probes.get(self.process.pid)
        if probe and probe.aborting and self.running:
            self.aborted = True
            await probe.take_snapshot(_ABORT_PATIENCE, with_lines=True)
            await probe.dump_ended()
            self.process.signal(signal.SIGKILL)
            await self.process.exited.wait()

    def terminate(self) -> None:
        if self.running and not self.terminated:
            self.terminated = True
            self._targets = signals.stop_targets(self.process.pid)
            # SIGCONT, because a stopped process would not act on the first.
            signals.send(self._targets.direct, signal.SIGTERM, signal.SIGCONT)

    def kill(self) -> None:
        if not self.ended.is_set():
            self.killed = True
            self.process.signal(signal.SIGKILL)
            signals.send(signals.descendants(self.process.keeper_pid), signal.SIGKILL)

    async def last_words(self) -> None:
        closing = [probe.closed for probe in self.probes.values()]
        drained = [relay.drained for relay in self.process.relays]
        await all_of(*closing, *drained, timeout=_LAST_WORDS)

    async def outlast_shell(self) -> None:
        """A shell may leave before the program behind it has saved, or has even been told."""
        signals.send(self._targets.delegated, signal.SIGTERM)
        survivors: list[psutil.Process] = self._targets.direct + self._targets.delegated
        while any(signals.is_alive(p) and p.pid != self.process.finalizing for p in survivors):
            await asyncio.sleep(_SURVIVOR_CHECK)
