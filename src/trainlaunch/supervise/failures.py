"""Collects why this host's ranks failed in one launch, and tells the other hosts."""

from collections.abc import Sequence
from dataclasses import replace

from trainlaunch.cluster.messages import Done
from trainlaunch.diagnose.cause import Cause, RankExit
from trainlaunch.diagnose.failure import Remains, explain
from trainlaunch.diagnose.verdict import TERMINATED
from trainlaunch.hardware.memory import oom_kills
from trainlaunch.runners.plan import Plan
from trainlaunch.supervise.context import Context
from trainlaunch.supervise.outcome import script_reason
from trainlaunch.supervise.rank import Rank


class Failures:
    def __init__(self, context: Context, plan: Plan) -> None:
        self.causes: dict[int, Cause] = {}
        self._context = context
        self._plan = plan
        self._oom_kills = oom_kills()
        # The ranks of the first true cause and the first echo here. The leader needs no more.
        self._reported: dict[bool, int] = {}

    def note(self, rank: Rank, status: int) -> None:
        """For an uncaught exception, this is called at once, and again when the rank has ended."""
        known = rank.number in self.causes
        if known and rank.terminated:
            status = 1  # Its exception stands, not our signal.
        elif rank.killed or (rank.terminated and rank.exit_code == TERMINATED):
            return
        cause = explain(self._remains(rank, status))
        if rank.terminated and self._context.team.step.halt and not known:
            cause = replace(cause, echo=True)
        self.causes[rank.number] = cause
        if cause.echo not in self._reported:
            self._reported[cause.echo] = rank.number
            self._context.report(cause)

    def summary(self, ranks: Sequence[Rank]) -> Done:
        host = self._context.job.host
        echoes = {number for number, cause in self.causes.items() if cause.echo}
        exits = [
            RankExit(r.number, host, r.exit_code, r.terminated, r.killed, r.number in echoes)
            for r in ranks
        ]
        # A rank that never started counts as one that the signal ended.
        exits += [RankExit(-1, host, TERMINATED)] * (self._plan.local_ranks - len(exits))
        causes = tuple(self.causes[number] for number in self._reported.values())
        return Done(exits=tuple(exits), causes=causes)

    def _remains(self, rank: Rank, status: int) -> Remains:
        job, kills = self._context.job, oom_kills()
        stdout, stderr = (relay.tail() for relay in rank.process.relays)
        return Remains(
            host=job.host,
            rank=rank.number,
            code_folder=str(self._plan.cwd.resolve()),
            status=status,
            crash=rank.crash,
            fault=rank.fault,
            stdout=stdout,
            stderr=stderr,
            oom_killed=None if kills is None else kills != self._oom_kills,
            script_reason=script_reason(job.paths),
        )
