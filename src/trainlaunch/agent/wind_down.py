"""Sends a rank SIGTERM, after a failure or a stop, without cutting its clean-up short."""

import asyncio
import logging
import signal
import time
from collections.abc import Callable

from trainlaunch.background import any_of
from trainlaunch.diagnose import chains
from trainlaunch.diagnose.evidence import Snapshot
from trainlaunch.diagnose.native import complaint_of
from trainlaunch.diagnose.tracebacks import place
from trainlaunch.diagnose.verdict import TERMINATED
from trainlaunch.inrank.probe import HISTORY_WITH_LINES, STACK
from trainlaunch.job.secrets import MASKED, Redactor
from trainlaunch.monitor.blocks import Cleanup, cleanup_in
from trainlaunch.monitor.probes import ProbeLink
from trainlaunch.monitor.rank import Rank
from trainlaunch.process import signals
from trainlaunch.process.writing import Kills, is_saving, open_for_writing
from trainlaunch.runners.plan import Plan

log = logging.getLogger("trainlaunch")

_ANSWER_TIMEOUT, _HURRIED_TIMEOUT = 1.0, 0.25
_BENEFIT_OF_DOUBT = 10.0
_LOOK_INTERVAL = 0.2
# Any exit takes a moment, and that is not worth a line in the log.
_QUIET = 2.0
# MPI_Finalize waits for all ranks, the dead ones too. Before it, Python closes the script's files.
_FINALIZE_PATIENCE = 2.0

FindTargets = Callable[[], signals.Targets]


class WindDown:
    """For the ranks of one launch."""

    def __init__(
        self, plan: Plan, grace: float, kills: Kills, redact: Redactor, stop: signal.Signals
    ) -> None:
        self._stop = stop
        self._code = str(plan.cwd.resolve())
        self.grace = grace
        self._redact = redact
        self._kills = kills

    async def terminate(self, rank: Rank, find_targets: FindTargets, *, failure: bool) -> None:
        """Send SIGTERM, but not while the rank cleans up or saves: that is what it would end.

        A stop goes to a handler at once, as the script has asked for it.
        """
        start, announced = time.monotonic(), False
        # Where it may just be training, it must be left time for the signal.
        doubt = min(_BENEFIT_OF_DOUBT, self.grace - 1)
        while rank.running:
            targets = find_targets()
            number = self._choose_signal(targets)
            # Every Python handles SIGINT, so that says nothing of the script.
            handled = number != signal.SIGINT and _any_handles(targets, number)
            at_once = handled and not failure
            cleanup = await self._look(rank, targets, hurried=at_once)
            waited = time.monotonic() - start
            if any(map(is_saving, targets.direct)):
                late = handled and waited > self.grace / 2
                cleanup = cleanup if late else Cleanup.YES
            holds = not at_once and cleanup > (Cleanup.NO if waited < doubt else Cleanup.PERHAPS)
            if not announced and (rank.unwinding or (holds and waited > _QUIET)):
                announced = True
                self._announce(rank)
            if not holds:
                await self._signal(rank, find_targets())
                return
            rank.held = True
            await any_of(rank.process.exited, timeout=_LOOK_INTERVAL)

    def _choose_signal(self, targets: signals.Targets) -> signal.Signals:
        """That of the stop, as torchrun passes it on. But Ctrl-C prefers a handler that saves."""
        stop = self._stop
        saves = stop == signal.SIGINT and _any_handles(targets, signal.SIGTERM)
        heeded = all(signals.has_own_handler(target, stop) for target in targets.direct)
        return stop if heeded and not saves else signal.SIGTERM

    async def _look(self, rank: Rank, targets: signals.Targets, *, hurried: bool) -> Cleanup:
        probes = [probe for probe in rank.probes.values() if probe.process in targets.direct]
        await asyncio.gather(*(self._ask(rank, probe, hurried) for probe in probes))
        main = rank.main_probe
        if main and main in probes and not main.leaving:
            rank.unwinding = main.snapshot.unwinding
            rank.stack_when_signalled = main.snapshot.stack
        if not rank.held:
            rank.raised_before_halt = bool(rank.crash or any(p.snapshot.handling for p in probes))
        # Behind a shell, what follows the exception is its clean-up.
        if rank.crash and not rank.crashed.is_set():
            rank.unwinding = rank.crash
            return Cleanup.YES
        # So it is after a launcher has failed, unless the script means to start it again.
        after_ranks = rank.nested and not (rank.claim or any(r.running for r in rank.nested))
        least = after_ranks and any(r.status and not r.terminated for r in rank.nested)
        return max([Cleanup.PERHAPS if least else Cleanup.NO, *map(_cleanup_of, probes)])

    async def _ask(self, rank: Rank, probe: ProbeLink, hurried: bool) -> None:
        if probe.leaving:
            return
        first = not (rank.held or hurried)
        if await probe.ask(STACK, _HURRIED_TIMEOUT if hurried else _ANSWER_TIMEOUT):
            if first and probe.snapshot.handling and not probe.snapshot.calls:
                await probe.ask(HISTORY_WITH_LINES, _ANSWER_TIMEOUT)
        elif first and not probe.leaving:  # It holds the GIL, perhaps to save.
            probe.snapshot = Snapshot(await probe.stack_by_signal(probe.process))

    async def _signal(self, rank: Rank, targets: signals.Targets) -> None:
        files = open_for_writing(targets.direct)
        rank.terminate(targets, self._choose_signal(targets))
        await rank.process.exited.wait()
        if files and rank.exit_code == TERMINATED:
            self._kills.note(rank.name, "it does not handle SIGTERM", files)

    def _announce(self, rank: Rank) -> None:
        grace = self.grace
        text = f"Rank {rank.number} is cleaning up or saving, and has {grace:g} s (stop_grace)."
        if not rank.unwinding or complaint_of(chains.trigger(rank.unwinding)):
            log.info("%s", text)
            return
        # Python prints it only when the clean-up is over, which it may never be.
        headline, frames = chains.summarize(rank.unwinding)
        raised = f"{self._redact(headline)} ({place(frames, self._code)})"
        log.warning("%s It has raised %s.", text, raised, extra=MASKED)


def _any_handles(targets: signals.Targets, number: int) -> bool:
    return any(signals.handles(target, number) for target in targets.direct)


def _cleanup_of(probe: ProbeLink) -> Cleanup:
    if not probe.leaving:
        return cleanup_in(probe.snapshot)
    in_finalize = time.monotonic() - probe.finalizing_since > _FINALIZE_PATIENCE
    return Cleanup.NO if in_finalize else Cleanup.YES
