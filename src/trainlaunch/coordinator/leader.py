"""The leader's part: hear every host out, halt on the first cause, and decide what comes next."""

from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import dataclass, field

from trainlaunch.coordinator import faults
from trainlaunch.coordinator.course import LAUNCH, PREPARE, Course, Step
from trainlaunch.coordinator.events import Timer
from trainlaunch.coordinator.judging import amended, judge_step, not_restarted, with_setback
from trainlaunch.coordinator.messages import (
    Begin,
    Decision,
    Done,
    End,
    Gone,
    Halt,
    Report,
    Stop,
    Trouble,
)
from trainlaunch.coordinator.orders import SetTimer
from trainlaunch.coordinator.stalls import Stalls
from trainlaunch.coordinator.terms import Terms
from trainlaunch.diagnose.cause import Cause
from trainlaunch.diagnose.restarts import given_up
from trainlaunch.diagnose.verdict import Verdict, first_cause, judge_stop

# A rank that has just left its group gets this long to show why, before it is sent SIGTERM. One
# that is cleaning up is never sent it, so its exception does not depend on this.
_PATIENCE = 2.0
# News of ranks that are gone is collected for this long, so that it costs each host few messages.
_GONE_BATCH = 0.5

Rulings = Iterator[Decision | SetTimer]


@dataclass
class Tally:
    """What the leader has heard in the present step."""

    # In the order in which they came.
    causes: tuple[Cause, ...] = ()
    done: Mapping[str, Done] = field(default_factory=dict)
    halted: bool = False
    # Not passed on yet.
    gone: Gone | None = None
    stalls: Stalls = field(default_factory=Stalls)


@dataclass
class Leader:
    terms: Terms
    # The hosts whose fate it decides, and of those the ones that have not joined, and that it lost.
    size: int = 1
    absent: frozenset[str] = frozenset()
    lost: frozenset[str] = frozenset()

    step: Step = field(default_factory=Step)
    tally: Tally = field(default_factory=Tally)
    course: Course = ()
    stop: str = ""
    # Of the latest launch. And the first loss of a host, or failure to clear up after a launch.
    verdict: Verdict = field(default_factory=Verdict)
    setback: Cause | None = None
    # Of the attempts that were followed by a restart.
    failures: tuple[Verdict, ...] = ()

    def copy(self) -> "Leader":
        twin = copy(self)
        twin.tally = copy(self.tally)
        twin.tally.stalls = copy(self.tally.stalls)
        return twin

    def admit(self, host: str) -> None:
        self.absent -= {host}

    def lose(self, host: str, cause: Cause) -> Rulings:
        is_first = not self.lost
        self.lost |= {host}
        self.setback = self.setback or cause
        self.tally.done = {name: done for name, done in self.tally.done.items() if name != host}
        yield from self._note_trouble(cause)
        if is_first:
            yield Gone(self.step.number, host_lost=True)
        yield from self._conclude_if_all_done()

    def hear(self, host: str, report: Report | Stop) -> Rulings:
        tally = self.tally
        if isinstance(report, Stop):
            if not self.stop:
                self.stop = report.by
                yield report
        elif report.step != self.step.number:
            return
        elif isinstance(report, Trouble):
            yield from self._note_trouble(report.cause)
        elif isinstance(report, Done):
            tally.done = {**tally.done, host: report}
        elif isinstance(report, Gone):
            if tally.halted and not tally.gone:
                yield SetTimer(Timer.GONE_BATCH, report.step, _GONE_BATCH)
            tally.gone = tally.gone | report if tally.gone else report
        elif not (tally.causes or self.stop):
            for finding in tally.stalls.hear(host, report, self.size, self.terms.settings):
                if isinstance(finding, Trouble):
                    yield from self._note_trouble(finding.cause)
                else:
                    yield finding
        yield from self._conclude_if_all_done()

    def ring(self, timer: Timer) -> Rulings:
        if timer is Timer.PATIENCE:
            yield from self._halt()
        elif timer is Timer.GONE_BATCH and (gone := self.tally.gone):
            self.tally.gone = None
            yield gone

    def _note_trouble(self, cause: Cause) -> Rulings:
        self.tally.causes += (cause,)
        if not cause.is_secondary:
            yield from self._halt()
        elif len(self.tally.causes) == 1:
            yield SetTimer(Timer.PATIENCE, self.step.number, _PATIENCE)

    def _halt(self) -> Rulings:
        tally = self.tally
        if not (tally.halted or self.stop):
            tally.halted = True
            yield Halt(self.step.number, first_cause(tally.causes))
            if tally.gone:
                yield SetTimer(Timer.GONE_BATCH, self.step.number, _GONE_BATCH)

    def _conclude_if_all_done(self) -> Rulings:
        tally = self.tally
        ending = tally.causes or self.stop
        if len(tally.done) < self.size - len(self.lost) - (len(self.absent) if ending else 0):
            return
        if self.step.task == PREPARE and not ending:
            self._adopt_course()
        verdict = judge_step(
            tally.causes, tally.done.values(), self.stop, failed_first=tally.halted
        )
        following = self._after(verdict)
        self.tally = Tally()
        if isinstance(following, Step):
            self.step = following
            facts = {host: done.facts for host, done in tally.done.items() if done.facts}
            yield Begin(following, self.verdict, facts)
        else:
            yield End(with_setback(following, self.setback))

    def _adopt_course(self) -> None:
        self.course = self.tally.done[self.terms.host].course
        for host, done in self.tally.done.items():
            if done.course != self.course:
                self.tally.causes += (faults.other_course(host, done.course, self.course),)
                return

    def _after(self, verdict: Verdict) -> Step | Verdict:
        """The next step or, if there is none, the job's verdict. `verdict` is this step's."""
        step = self.step
        if step.task == LAUNCH:
            self.verdict = verdict
        elif step.follows_launch:
            self.verdict = amended(self.verdict, verdict, is_training=step.is_training)
            self.setback = self.setback or verdict.cause
        elif step.precedes_restart and verdict.cause:
            return self.verdict if self.setback else not_restarted(self.verdict, verdict.cause)
        elif not verdict.completed:
            return verdict
        elif step.precedes_restart:
            return step.next_toward_restart()

        if following := step.next_in_attempt():
            return following
        if self._may_restart():
            self.failures += (self.verdict,)
            return given_up(self.failures) or step.next_toward_restart()
        goes_on = self.verdict.completed and not step.is_training
        following = step.next_launch(self.course) if goes_on else None
        if following and self.stop:
            return judge_stop(self.stop, (), ())
        return following or self.verdict

    def _may_restart(self) -> bool:
        step, cause = self.step, self.verdict.cause
        worth_it = step.outline and step.outline.restartable and cause and cause.retry
        allowed = step.attempt <= self.terms.settings.max_restarts
        return bool(worth_it and allowed and not (self.stop or self.setback))
