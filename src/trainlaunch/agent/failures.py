"""Collects why this host's ranks failed in one launch, and tells the other hosts."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from trainlaunch.agent.halting import Halting
from trainlaunch.agent.outcome import script_reason
from trainlaunch.agent.reporter import Reporter
from trainlaunch.coordinator.events import Unwinding
from trainlaunch.coordinator.messages import Done
from trainlaunch.diagnose import chains
from trainlaunch.diagnose.broken import Placement, as_lost
from trainlaunch.diagnose.cause import NO_RANK, Cause, RankExit
from trainlaunch.diagnose.failure import SCRIPT, ExitEvidence, explain
from trainlaunch.diagnose.native import complaint_of
from trainlaunch.diagnose.tracebacks import Crash, dumped_stack, last_traceback, user_frames
from trainlaunch.diagnose.verdict import TERMINATED
from trainlaunch.hardware.devices import visible_ids
from trainlaunch.job.job import Job
from trainlaunch.monitor.blind import Blindness
from trainlaunch.monitor.blocks import Block, block_at
from trainlaunch.monitor.culprit import (
    find_culprit,
    follows_our_signal,
    has_failed,
    is_victim,
    survived_tracebacks,
    went_on_to_fail,
)
from trainlaunch.monitor.family import Family
from trainlaunch.monitor.rank import Descendant, Rank
from trainlaunch.planning import program_of
from trainlaunch.runners.plan import Plan


class Failures:
    """The cause of each rank that has failed."""

    def __init__(
        self,
        job: Job,
        plan: Plan,
        halting: Halting,
        reporter: Reporter,
        blindness: Blindness,
        oom_kills: Callable[[], int | None],
    ) -> None:
        self.causes: dict[Rank, Cause] = {}
        self._job = job
        self._halting = halting
        self._reporter = reporter
        self._blindness = blindness
        self._plan = plan
        self._oom_kills, self._earlier_oom_kills = oom_kills, oom_kills()
        # The rank of the first cause of each sort here. The leader needs no more.
        self._reported: dict[tuple[bool, ...], Rank] = {}

    def note(self, family: Family) -> None:
        """For an uncaught exception, this is called at once, and again when the rank has ended."""
        entry, rank = family.entry, find_culprit(family)
        # Of nested ranks, the one on a broken device need not be the first to fail.
        failed = filter(has_failed, family.nested)
        if family.nested and (found := self._find_broken(family, [rank, *failed])):
            rank, _ = found
        if rank is entry and (not entry.status or follows_our_signal(family)):
            return
        known = self.causes.get(rank)
        crash = rank.crash or rank.unwinding
        status = rank.status
        if rank.running or rank.was_cut_short:
            crash = rank.unwinding if rank.terminated and not known else crash
            if not crash:
                return
            status = 1  # Its exception stands, not our signal.
        for relay in rank.process.relays:
            relay.read_ahead()
        cause = self._explain(family, rank, status, crash)
        if rank is not entry and entry.status > 0 and not entry.terminated:
            cause = replace(cause, exit_code=entry.exit_code)
        if rank is not entry and (later := self._later_failure(family)):
            cause = replace(cause, advice=f"{cause.advice} {later}".strip())
        if known and _is_clouded(cause, known, rank):
            cause = replace(known, exit_code=cause.exit_code)
        # A nested rank's exception may be much older than the halt, and only now be heard of.
        is_late_news = rank is not entry and not rank.terminated and self._halting.begun.is_set()
        was_unwinding = known.unwinding if known else rank.raised_before_halt or is_late_news
        was_being_ended = rank.terminated and self._halting.cause and not known
        if not cause.broken and (was_being_ended or (rank.doomed and is_victim(rank))):
            cause = replace(cause, is_secondary=True)
        elif crash and not cause.is_secondary and was_unwinding:
            cause = replace(cause, unwinding=True)
        self._report(rank, _with_lost_exception(cause, rank, crash))

    async def look_for_exceptions(self, families: Sequence[Family]) -> None:
        """A host that does not share its fate is never halted, so it looks when it is asked."""
        for family in families:
            await family.look_for_exceptions(family.ranks)
            await family.settle()
            rank = find_culprit(family)
            crash = rank.crash or rank.unwinding
            if crash or (rank is not family.entry and has_failed(rank)):
                cause = self._explain(family, rank, 1 if crash else rank.status, crash)
                self._reporter.post(Unwinding(cause.cleaned(self._reporter.redact)))

    def note_lost_gpus(self, lost: Mapping[int, str]) -> None:
        if lost and not any(cause.broken for cause in self.causes.values()):
            rank = min(self.causes, key=lambda rank: self.causes[rank].is_secondary)
            self._report(rank, as_lost(self.causes[rank], lost))

    def summary(self, families: Sequence[Family]) -> Done:
        if self._halting.cause or self.causes:
            self._note_broken_devices(families)
        exits = [exit for family in families for exit in self._exits(family)]
        # A rank that never started counts as one that the signal ended.
        unstarted = self._plan.local_ranks - len(families)
        exits += [RankExit(NO_RANK, self._job.host, TERMINATED)] * unstarted
        causes = tuple(self.causes[rank] for rank in dict.fromkeys(self._reported.values()))
        return Done(self._reporter.step, exits=tuple(exits), causes=causes)

    def _report(self, rank: Rank, cause: Cause) -> None:
        self.causes[rank] = cause
        sort = cause.is_secondary, cause.unwinding, cause.on_device, bool(cause.broken)
        if sort not in self._reported:
            self._reported[sort] = rank
            self._reporter.trouble(cause)

    def _note_broken_devices(self, families: Sequence[Family]) -> None:
        """A rank may tell of a broken device and then hang, until we end it."""
        for family in families:
            if any(cause.broken for cause in self.causes.values()):
                return
            ended = (
                rank
                for rank in (*family.nested, family.entry)
                if rank.terminated or rank.was_cut_short
            )
            if found := self._find_broken(family, ended):
                rank, cause = found
                self._report(rank, replace(cause, exit_code=1))

    def _find_broken(self, family: Family, ranks: Iterable[Rank]) -> tuple[Rank, Cause] | None:
        """Nested ranks share their output, so one that has lost a peer may only seem to be it."""
        for rank in sorted(ranks, key=lambda r: (_lost_a_peer(r), r.left_at or math.inf)):
            cause = self._explain(family, rank, rank.status, rank.crash or rank.unwinding)
            if cause.broken:
                return rank, cause
        return None

    def _placement(self, rank: Rank) -> Placement:
        job, probe = self._job, rank.main_probe
        given = self._plan.rank_environment(job.environ, rank.process.keeper_env).get("LOCAL_RANK")
        index = int(given) if given and given.isdecimal() else None
        visible = visible_ids(job.machine, job.environ)
        return Placement(probe.index if probe and probe.is_assigned else index, visible)

    def _later_failure(self, family: Family) -> str:
        """Nothing says whether that followed from the ranks' failure, so the reason has both."""
        if not (last := went_on_to_fail(family)):
            return ""
        cause = self._explain(family, last, last.status, last.crash)
        place = f" ({cause.place})" if cause.place else ""
        return f"The script went on after that, and then failed: {cause.brief}{place}."

    def _exits(self, family: Family) -> list[RankExit]:
        """Nested ranks that we have ended count in place of their entry point, if that is true."""
        entry = family.entry
        ended = [self._exit(rank) for rank in entry.winding_down if rank.status_is_known]
        failed = [
            self._exit(rank)
            for rank in family.nested
            if entry.status and rank.status and rank not in entry.winding_down
        ]
        own = self._exit(entry)
        if follows_our_signal(family):
            return [*(ended or [replace(own, code=TERMINATED)]), *failed]
        succeeded_alone = not entry.status and not any(exit.code == 0 for exit in ended)
        if family.entry_is_rank or entry in self.causes or succeeded_alone or not ended:
            return [own, *ended, *failed]
        if entry.killed and not (family.only_launcher_was_left or any(e.killed for e in ended)):
            return [replace(own, rank=NO_RANK), *ended, *failed]
        return [*ended, *failed]

    def _exit(self, rank: Rank) -> RankExit:
        cause = self.causes.get(rank)
        # mp.spawn's workers exit with 0 when their parent dies.
        unsaved = isinstance(rank, Descendant) and rank.terminated and not rank.had_handler
        return RankExit(
            rank.number,
            self._job.host,
            rank.exit_code or (TERMINATED if unsaved else 0),
            rank.terminated,
            rank.killed,
            is_secondary=cause.is_secondary if cause else _lost_a_peer(rank),
            had_handler=rank.had_handler,
            timed_out=bool(cause and cause.timed_out),
        )

    def _explain(self, family: Family, rank: Rank, status: int, crash: Crash | None) -> Cause:
        job, kills = self._job, self._oom_kills()
        stdout, stderr = rank.output()
        evidence = ExitEvidence(
            host=job.host,
            rank=rank.number,
            code_folder=str(self._plan.cwd.resolve()),
            status=status,
            crash=crash,
            fault=rank.fault,
            left_by_exit=rank.left_by_exit,
            stdout=stdout,
            stderr=stderr,
            survived=tuple(survived_tracebacks(family, rank)),
            oom_killed=None if kills is None else kills != self._earlier_oom_kills,
            script_reason=script_reason(job.paths),
            program=program_of(self._plan) or SCRIPT,
            placement=self._placement(rank),
        )
        if not family.probes and status == 1 and last_traceback(stderr):
            self._blindness.warn("the Python that failed")
        cause = explain(evidence)
        is_numbered = not isinstance(rank, Descendant) or rank.is_numbered
        return cause if is_numbered else replace(cause, rank=None)


def _is_clouded(later: Cause, known: Cause, rank: Rank) -> bool:
    """Output since its exception may bury a broken device, or tell of the peers that it failed."""
    if known.broken:
        return not later.broken
    by_its_log = later.is_secondary and rank.crash is not None and not _lost_a_peer(rank)
    return by_its_log and not known.is_secondary


def _lost_a_peer(rank: Rank) -> bool:
    return bool(rank.crash and complaint_of(chains.trigger(rank.crash)))


def _with_lost_exception(cause: Cause, rank: Rank, crash: Crash | None) -> Cause:
    blocks = {block_at(frame) for frame in user_frames(dumped_stack(rank.fault, thread=None))}
    if crash or not blocks & {Block.FINALLY, Block.FAILING}:
        return cause
    note = "It died in a `finally` or `except` block, so an earlier exception may have been lost."
    return replace(cause, advice=f"{cause.advice} {note}".strip())
