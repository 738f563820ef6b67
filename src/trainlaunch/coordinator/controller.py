"""Decides for hosts that share their fate: when to halt, who is at fault, and what comes next.

The leader runs the controller for all of them. A host that shares its fate with no other, or has
lost its leader, runs a controller for itself alone.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import or_

from trainlaunch.coordinator.events import HostConfig, SetTimer, Timer
from trainlaunch.coordinator.messages import (
    Begin,
    Decision,
    Done,
    End,
    Evidence,
    Gone,
    Halt,
    Inquiry,
    Report,
    Stalled,
    StallFound,
    StallOver,
    Stop,
    Trouble,
)
from trainlaunch.coordinator.phases import LAUNCH, PREPARE, Outline, Phase
from trainlaunch.diagnose.cause import Cause, RankExit
from trainlaunch.diagnose.evidence import RankState
from trainlaunch.diagnose.hang import (
    OUTSIDE_TORCH,
    behind_secondary,
    explain_hang,
    where_late,
    with_cleanup,
)
from trainlaunch.diagnose.restarts import given_up
from trainlaunch.diagnose.stall import Stall
from trainlaunch.diagnose.verdict import Verdict, first_cause, judge_failure, judge_stop, one_line

# After a secondary failure, we wait this many seconds for the real cause.
CAUSE_PATIENCE = 2.0
# News of ranks that are gone is collected for this long, so that each host gets few messages.
_GONE_BATCH = 0.5
_MOST_KILLED = 100

Decisions = Iterator[Decision | SetTimer]


@dataclass
class PhaseReports:
    """What the controller has heard in the present phase."""

    # The causes are in the order in which they came, so no host's clock is needed.
    causes: tuple[Cause, ...] = ()
    is_halted: bool = False
    done: Mapping[str, Done] = field(default_factory=dict)
    # The hosts have not been told of these ranks yet.
    gone: Gone | None = None

    # The level of each host that has stalled.
    stalls: Mapping[str, Stall] = field(default_factory=dict)
    # The hosts' answers so far, or None if no inquiry is under way.
    evidence: Mapping[str, Evidence] | None = None
    # This level has been explained, so only a higher one or a hang starts an inquiry.
    explained: Stall = Stall.MOVING
    # Progress clears the latest warning.
    warned_of: StallFound | None = None


@dataclass
class Controller:
    config: HostConfig
    # `size` counts the hosts that it decides for, including absent and lost ones.
    size: int = 1
    absent: frozenset[str] = frozenset()
    lost: frozenset[str] = frozenset()

    phase: Phase = field(default_factory=Phase)
    reports: PhaseReports = field(default_factory=PhaseReports)
    launches: tuple[Outline, ...] = ()
    stop: str = ""
    # How the latest launch has ended, and how the attempts did that were followed by a restart.
    verdict: Verdict = field(default_factory=Verdict)
    failed_attempts: tuple[Verdict, ...] = ()
    # The first lost host, or failure to clean up after a launch. Either rules out a restart.
    later_failure: Cause | None = None

    def copy(self) -> "Controller":
        twin = copy(self)
        twin.reports = copy(self.reports)
        return twin

    def hear(self, host: str, report: Report | Stop) -> Decisions:
        reports = self.reports
        if isinstance(report, Stop):
            if not self.stop:
                self.stop = report.by
                yield report
        elif report.phase != self.phase.number:
            return
        elif isinstance(report, Trouble):
            yield from self._note_trouble(report.cause)
        elif isinstance(report, Done):
            reports.done = {**reports.done, host: report}
        elif isinstance(report, Gone):
            if reports.is_halted and not reports.gone:
                yield SetTimer(Timer.GONE_BATCH, report.phase, _GONE_BATCH)
            reports.gone = reports.gone | report if reports.gone else report
        elif not (reports.causes or self.stop):
            yield from self._note_stall(host, report)
        yield from self._conclude_if_all_done()

    def lose(self, host: str, cause: Cause) -> Decisions:
        is_first = not self.lost
        self.lost |= {host}
        self.later_failure = self.later_failure or cause
        self.reports.done = {name: it for name, it in self.reports.done.items() if name != host}
        yield from self._note_trouble(cause)
        if is_first:
            yield Gone(self.phase.number, host_lost=True)
        yield from self._conclude_if_all_done()

    def ring(self, timer: Timer) -> Decisions:
        if timer is Timer.CAUSE_BEFORE_HALT:
            yield from self._halt()
        elif timer is Timer.GONE_BATCH and (gone := self.reports.gone):
            self.reports.gone = None
            yield gone

    # A failure halts the phase.

    def _note_trouble(self, cause: Cause) -> Decisions:
        self.reports.causes += (cause,)
        if not cause.is_secondary:
            yield from self._halt()
        elif len(self.reports.causes) == 1:
            yield SetTimer(Timer.CAUSE_BEFORE_HALT, self.phase.number, CAUSE_PATIENCE)

    def _halt(self) -> Decisions:
        reports = self.reports
        if not (reports.is_halted or self.stop):
            reports.is_halted = True
            yield Halt(self.phase.number, first_cause(reports.causes))
            if reports.gone:
                yield SetTimer(Timer.GONE_BATCH, self.phase.number, _GONE_BATCH)

    # When every host has stalled, all are asked for evidence, and the stall is explained.

    @property
    def _stall_level(self) -> Stall:
        levels = self.reports.stalls.values()
        return min(levels) if len(levels) == self.size else Stall.MOVING

    @property
    def _is_hung(self) -> bool:
        return self._stall_level == Stall.STUCK and bool(self.config.settings.hang_timeout)

    def _note_stall(self, host: str, report: Stalled | Evidence) -> Decisions:
        reports = self.reports
        if reports.warned_of and report.level == Stall.MOVING and report.seconds:
            reports.warned_of = None
            yield StallOver(report.phase, report.seconds)
        levels = {**reports.stalls, host: report.level}
        reports.stalls = {name: level for name, level in levels.items() if level}
        reports.explained = min(reports.explained, self._stall_level)
        if reports.evidence is None:
            if self._stall_level > reports.explained or self._is_hung:
                reports.evidence = {}
                yield Inquiry(report.phase, is_final=self._is_hung)
        elif isinstance(report, Evidence):
            reports.evidence = answers = {**reports.evidence, host: report}
            if len(answers) == self.size:
                reports.evidence = None
                yield from self._explain_stall(answers.values())

    def _explain_stall(self, answers: Collection[Evidence]) -> Decisions:
        reports, level = self.reports, self._stall_level
        states = sorted((s for answer in answers for s in answer.states), key=lambda s: s.rank)
        if level == Stall.MOVING or all(state.state == "exited" for state in states):
            return
        what = "visible progress" if level == Stall.BUSY else "progress"
        # Each host learns its limits from its own ranks' steps, so they may differ.
        _, seconds = min((answer.level, answer.seconds) for answer in answers)
        cause = explain_hang(states, f"No {what} for {seconds:g} s")
        if self._is_hung:
            yield from self._note_trouble(replace(cause, hung=True).cleaned(str))
            return
        if self.size == 1 and any(
            it.registration and it.registration.size > len(states) for it in states
        ):
            advice = f"These are only the ranks of {cause.host}. The other hosts' logs show theirs."
            cause = replace(cause, advice=advice)
        reports.explained = level
        # The same stacks again mean that a rank has only been busy for a while in between.
        cause, last = with_cleanup(cause, states, inferred=True).cleaned(str), reports.warned_of
        if not last or (last.level, last.cause.detail) != (level, cause.detail):
            reports.warned_of = StallFound(self.phase.number, level, cause)
            yield reports.warned_of

    # When every host is done, the phase is judged, and the next one begins.

    def _conclude_if_all_done(self) -> Decisions:
        reports = self.reports
        is_ending = reports.causes or self.stop
        if len(reports.done) < self.size - len(self.lost) - (len(self.absent) if is_ending else 0):
            return
        if self.phase.name == PREPARE and not is_ending:
            self._adopt_launches()
        following = self._after(judge(reports, self.stop))
        self.reports = PhaseReports()
        if isinstance(following, Phase):
            self.phase = following
            facts = {host: done.facts for host, done in reports.done.items() if done.facts}
            yield Begin(following, self.verdict, facts)
        else:
            yield End(_with_later_failure(following, self.later_failure))

    def _adopt_launches(self) -> None:
        self.launches = self.reports.done[self.config.host].launches
        for host, done in self.reports.done.items():
            if done.launches != self.launches:
                self.reports.causes += (_other_launches(host, done.launches, self.launches),)
                return

    def _after(self, verdict: Verdict) -> Phase | Verdict:
        """Given this phase's verdict, return the next phase or else the job's verdict."""
        phase = self.phase
        if phase.name == LAUNCH:
            self.verdict = verdict
        elif phase.follows_launch:
            self.verdict = _amended(self.verdict, verdict, is_training=phase.is_training)
            self.later_failure = self.later_failure or verdict.cause
        elif phase.precedes_restart and verdict.cause:
            return self.verdict if self.later_failure else _not_shared(self.verdict, verdict.cause)
        elif not verdict.completed:
            return verdict
        elif phase.precedes_restart:
            return phase.next_toward_restart()

        if following := phase.next_in_attempt():
            return following
        if self._may_restart():
            self.failed_attempts += (self.verdict,)
            return given_up(self.failed_attempts) or phase.next_toward_restart()
        goes_on = self.verdict.completed and not phase.is_training
        following = phase.next_launch(self.launches) if goes_on else None
        if following and self.stop:
            return judge_stop(self.stop, (), ())
        return following or self.verdict

    def _may_restart(self) -> bool:
        phase, cause = self.phase, self.verdict.cause
        is_worth_it = phase.outline and phase.outline.restartable and cause and cause.retry
        is_allowed = phase.attempt <= self.config.settings.max_restarts
        return bool(is_worth_it and is_allowed and not (self.stop or self.later_failure))


def judge(reports: PhaseReports, stop: str) -> Verdict:
    """Judge one phase. If a failure halted it before a stop came, the failure decides."""
    done = reports.done.values()
    final = {(cause.host, cause.rank): cause for it in done for cause in it.causes}
    causes = [_fuller(it, final.get((it.host, it.rank), it)) for it in reports.causes]
    exits = [exit for it in done for exit in it.exits]
    states = [state for it in done for state in it.states]
    if stop and not reports.is_halted:
        verdict = judge_stop(stop, causes, exits, wrote=any(it.wrote for it in done))
        notes = [verdict.aftermath]
        if any(exit.killed for exit in exits):
            notes.append(where_late(states))
        # People stop a job because it hangs, and then ask the report why it did.
        if verdict.stop and reports.warned_of:
            notes.append(f"It had stalled before the stop. {one_line(reports.warned_of.cause)}")
        verdict = replace(verdict, aftermath="\n".join(filter(None, notes)))
    else:
        inferred = None
        if (first := first_cause(causes)) and first.is_secondary:
            inferred = behind_secondary(first, _with_unrecorded_waits(states, exits))
        verdict = judge_failure([*causes, inferred] if inferred else causes, exits, stop)
        if cause := verdict.cause:
            cause = with_cleanup(cause, states, inferred=cause.hung or cause is inferred)
            verdict = replace(verdict, cause=cause)
    killed = [process for it in done for process in it.killed]
    ranges = [it.step_range for it in done if it.step_range]
    step_range = reduce(or_, ranges) if ranges else None
    if verdict.cause and step_range and (verdict.cause.hung or verdict.cause.rank is None):
        verdict = replace(verdict, cause=replace(verdict.cause, step=step_range.latest))
    return replace(verdict, killed=tuple(killed[:_MOST_KILLED]), step_range=step_range)


def _fuller(heard: Cause, final: Cause) -> Cause:
    """Prefer the final cause, unless that would lose a hang or a broken device."""
    return heard if heard.hung or (heard.broken and not final.broken) else final


def _with_unrecorded_waits(
    states: Sequence[RankState], exits: Sequence[RankExit]
) -> list[RankState]:
    """Count a rank that has timed out as waiting, and also any that stands on the same line.

    Neuron times out where a result is needed, which is far from torch.distributed and its recorder.
    """
    timed_out = {exit.rank for exit in exits if exit.timed_out}
    free = [state for state in states if not (state.awaited or state.inside)]
    places = {state.place for state in free if state.rank in timed_out} - {""}
    waiting = {state.rank for state in free if state.rank in timed_out or state.place in places}
    if len(waiting) == len(free):  # No rank is absent, so these must not be taken for absent ones.
        return [state for state in states if state.rank not in waiting]
    return [replace(s, inside=OUTSIDE_TORCH) if s.rank in waiting else s for s in states]


def _amended(launch: Verdict, later: Verdict, *, is_training: bool) -> Verdict:
    """Update a launch's verdict with that of a phase which has cleaned up after it."""
    # Once the training has succeeded on every rank, nothing takes that back.
    if later.cause and not launch.cause and not is_training:
        return later
    if later.killed or launch.cause:
        stop = launch.stop or (later.stop if is_training else "")
        return replace(launch, stop=stop, killed=launch.killed + later.killed)
    return launch


def _not_shared(launch: Verdict, obstacle: Cause) -> Verdict:
    lead = "The job did not restart, as the hosts could not share their checkpoints."
    why = f"{lead} {obstacle.headline} {obstacle.advice}"
    return replace(launch, aftermath=f"{launch.aftermath}\n{why}".strip())


def _with_later_failure(verdict: Verdict, later: Cause | None) -> Verdict:
    """Tell what else went wrong after the failure, as it may be why there was no restart."""
    if not (verdict.cause and later) or later.headline == verdict.cause.headline:
        return verdict
    return replace(verdict, aftermath=f"{verdict.aftermath} Then: {later.headline}".strip())


def _other_launches(host: str, theirs: Sequence[Outline], ours: Sequence[Outline]) -> Cause:
    its, leaders = (", ".join(outline.stage for outline in side) for side in (theirs, ours))
    what = f"({its}) than the leader ({leaders})"
    if its == leaders:
        what = "than the leader, with another runner"
    advice = "Give all hosts that train together the same settings and the same kind of machine."
    return Cause(f"{host} has planned other launches {what}.", host, advice=advice)
