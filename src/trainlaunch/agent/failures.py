"""Collects why this host's ranks failed in one launch, and tells the other hosts."""

from collections.abc import Sequence
from dataclasses import replace

from trainlaunch.agent.halting import Halting
from trainlaunch.agent.outcome import script_reason
from trainlaunch.agent.reporter import Reporter
from trainlaunch.coordinator.events import Unwinding
from trainlaunch.coordinator.messages import Done
from trainlaunch.diagnose.cause import Cause, RankExit
from trainlaunch.diagnose.failure import SCRIPT, ExitEvidence, explain
from trainlaunch.diagnose.tracebacks import Crash, dumped_stack, user_frames
from trainlaunch.diagnose.verdict import TERMINATED
from trainlaunch.hardware.memory import oom_kills
from trainlaunch.inrank.probe import STACK
from trainlaunch.job.job import Job
from trainlaunch.monitor.blocks import Block, block_at
from trainlaunch.monitor.rank import Rank
from trainlaunch.planning import program_of
from trainlaunch.runners.plan import Plan

_ANSWER_TIMEOUT = 1.0


class Failures:
    """The cause of each rank that has failed."""

    def __init__(self, job: Job, plan: Plan, halting: Halting, reporter: Reporter) -> None:
        self.causes: dict[int, Cause] = {}
        self._job = job
        self._halting = halting
        self._reporter = reporter
        self._plan = plan
        self._oom_kills = oom_kills()
        # The rank of the first cause of each sort here. The leader needs no more.
        self._reported: dict[tuple[bool, bool], int] = {}

    def note(self, rank: Rank) -> None:
        """For an uncaught exception, this is called at once, and again when the rank has ended."""
        known = self.causes.get(rank.number)
        crash = rank.crash or rank.unwinding
        status = rank.status
        if rank.running or rank.killed or (rank.terminated and rank.exit_code == TERMINATED):
            crash = rank.unwinding if rank.terminated and not known else crash
            if not crash:
                return
            status = 1  # Its exception stands, not our signal.
        cause = explain(self._evidence(rank, status, crash))
        if rank.terminated and self._halting.cause and not known:
            cause = replace(cause, is_secondary=True)
        elif (
            crash
            and not cause.is_secondary
            and (known.unwinding if known else rank.raised_before_halt)
        ):
            cause = replace(cause, unwinding=True)
        self.causes[rank.number] = cause = _with_lost_exception(cause, rank, crash)
        if (sort := (cause.is_secondary, cause.unwinding)) not in self._reported:
            self._reported[sort] = rank.number
            self._reporter.trouble(cause)

    async def look_for_exceptions(self, ranks: Sequence[Rank]) -> None:
        """A host that does not share its fate is never halted, so it looks when it is asked."""
        for rank in ranks:
            probe = rank.main_probe
            answered = probe and not probe.leaving and await probe.ask(STACK, _ANSWER_TIMEOUT)
            if crash := rank.crash or (probe.snapshot.unwinding if probe and answered else None):
                cause = explain(self._evidence(rank, 1, crash))
                self._reporter.post(Unwinding(cause.cleaned(self._reporter.redact)))

    def summary(self, ranks: Sequence[Rank]) -> Done:
        host = self._job.host
        victims = {number for number, cause in self.causes.items() if cause.is_secondary}
        exits = [
            RankExit(r.number, host, r.exit_code, r.terminated, r.killed, r.number in victims)
            for r in ranks
        ]
        # A rank that never started counts as one that the signal ended.
        exits += [RankExit(-1, host, TERMINATED)] * (self._plan.local_ranks - len(exits))
        causes = tuple(self.causes[number] for number in dict.fromkeys(self._reported.values()))
        return Done(self._reporter.step, exits=tuple(exits), causes=causes)

    def _evidence(self, rank: Rank, status: int, crash: Crash | None) -> ExitEvidence:
        job, kills = self._job, oom_kills()
        stdout, stderr = (relay.tail() for relay in rank.process.relays)
        return ExitEvidence(
            host=job.host,
            rank=rank.number,
            code_folder=str(self._plan.cwd.resolve()),
            status=status,
            crash=crash,
            fault=rank.fault,
            left_by_exit=rank.left_by_exit,
            stdout=stdout,
            stderr=stderr,
            oom_killed=None if kills is None else kills != self._oom_kills,
            script_reason=script_reason(job.paths),
            program=program_of(self._plan) or SCRIPT,
        )


def _with_lost_exception(cause: Cause, rank: Rank, crash: Crash | None) -> Cause:
    blocks = {block_at(frame) for frame in user_frames(dumped_stack(rank.fault, thread=None))}
    if crash or not blocks & {Block.FINALLY, Block.FAILING}:
        return cause
    note = "It died in a `finally` or `except` block, so an earlier exception may have been lost."
    return replace(cause, advice=f"{cause.advice} {note}".strip())
