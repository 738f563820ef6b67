"""The leader's view of the training: where the job's time has gone, and what is new for the log.

All times are seconds since the leader began.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import pairwise
from operator import or_
from statistics import median

from trainlaunch.diagnose.cause import StepRange
from trainlaunch.metrics.findings import NAN, new_findings
from trainlaunch.metrics.history import History, Resumption
from trainlaunch.metrics.lines import BusiestLines
from trainlaunch.metrics.reports import GpuLoad, HostFinding, Metrics, Totals
from trainlaunch.metrics.stragglers import Slowdowns
from trainlaunch.metrics.wording import LogLine, resumption_line, saving_advice
from trainlaunch.probe.settling import SETTLED_AFTER
from trainlaunch.record.format import UPDATES, AttemptSteps, Finding, Seconds, Stretch, Training

# Hosts report less often in a larger job, so that the leader's load stays bounded.
_SHORTEST_INTERVAL, _INTERVAL_PER_HOST = 1.0, 0.04
_MOST_FINDINGS = 32
_MOST_MARKS = 400
# A hang is noticed within this many seconds of its timeout, so any earlier time was still work.
_NOTICING_A_HANG = 10.0


@dataclass(frozen=True)
class _Mark:
    """An attempt's totals up to the step that ended at `time`."""

    time: float
    steps: int = 0
    span: float = 0.0
    input: float = 0.0
    pauses: float = 0.0
    stalled: float = 0.0

    @property
    def stepping(self) -> float:
        return self.span - self.pauses - self.stalled


@dataclass
class _AttemptAccount:
    """The steps and times of one attempt, over all hosts."""

    number: int
    launched: float
    # For each host, these hold its latest totals with their time of arrival, and its step range.
    reports: dict[str, tuple[Totals, float]] = field(default_factory=dict)
    ranges: dict[str, StepRange] = field(default_factory=dict)
    # The attempt was cut short at `halted`, and the leader's own ranks had all exited at `ended`.
    halted: float | None = None
    ended: float | None = None
    # True if a stall has been found since the last step.
    is_stalled: bool = False
    # If a hang ended the attempt, this is the timeout that ran out.
    hung_for: float = 0.0
    basis: str = UPDATES
    latest: _Mark | None = None
    # These earlier totals are kept for the chart of step time.
    marks: list[_Mark] = field(default_factory=list)
    # A later attempt has done this many of the steps again.
    lost_steps: int = 0
    # The hosts' findings so far, by kind and subject.
    found: set[tuple[str, str]] = field(default_factory=set)

    @property
    def step_range(self) -> StepRange:
        return reduce(or_, self.ranges.values(), StepRange())

    @property
    def lost_share(self) -> float:
        return self.lost_steps / self.latest.steps if self.latest else 0.0

    def add_up(self) -> _Mark:
        """Combine the hosts' reports into `latest`."""
        reports = list(self.reports.values())
        reports = [report for report in reports if report[0].basis == UPDATES] or reports
        totals, heard = max(reports, key=lambda report: report[0].steps)
        pauses = max(it.excess for it, _ in reports) - max(it.explained for it, _ in reports)
        pauses = min(max(0, pauses), totals.span - totals.stalled)
        # The job loses as much to input as the rank that waits the longest. Shares are compared,
        # because some hosts' reports are older than others.
        waited = totals.span * max(it.input / (it.span or 1) for it, _ in reports)
        waited = min(waited, totals.span - pauses - totals.stalled)
        if totals.basis != self.basis:
            self.basis, self.marks = totals.basis, []
        self.is_stalled, time = totals.is_stalled, heard - totals.quiet
        self.latest = _Mark(time, totals.steps, totals.span, waited, pauses, totals.stalled)
        return self.latest

    def stretches(self) -> list[Stretch]:
        """Give a stretch for each two neighbouring marks."""
        if not (last := self.latest):
            return []
        began, stretches = last.time - last.span, []
        marks = [mark for mark in self.marks if mark.steps < last.steps]
        for a, b in pairwise([_Mark(began), *marks, last]):
            length = b.span - a.span
            paused = min(max(0, b.pauses + b.stalled - a.pauses - a.stalled), length)
            waited = min(max(0, b.input - a.input), length - paused)
            times = began + a.span, began + b.span, length - paused, waited, paused
            start, end, *rest = (round(max(0, time), 4) for time in times)
            stretches.append(Stretch(start, end, self.number, b.steps - a.steps, *rest))
        return stretches


class Aggregator:
    """Hears every host's reports. Each line that it returns for the log is returned only once."""

    def __init__(self) -> None:
        self.findings: tuple[Finding, ...] = ()
        self._attempts: list[_AttemptAccount] = []
        self._history = History()
        self._slowdowns = Slowdowns()
        self._lines = BusiestLines()
        # Marks are kept at least this many seconds apart.
        self._spacing = 0.0
        self._trainer = ""
        self._has_advised = False

    @property
    def gpus(self) -> list[GpuLoad]:
        """The recent load of each rank's GPU."""
        return [profile.gpu for profile in self._history.recent.values() if profile.gpu]

    @property
    def first_steps(self) -> set[int]:
        """The different steps that the ranks of this attempt began from."""
        return self._history.first_steps

    def begin_attempt(self, number: int, now: float) -> None:
        self._add_up()
        for earlier in self._attempts[-1:]:  # A job may have many hosts and many attempts.
            earlier.reports, earlier.ranges = {}, {"": earlier.step_range}
        self._attempts.append(_AttemptAccount(number, now))
        self._history = History()
        self._slowdowns.begin_attempt()

    def hear(self, host: str, metrics: Metrics, now: float) -> list[LogLine]:
        if not self._attempts or metrics.attempt != self._attempts[-1].number:
            return []
        attempt = self._attempts[-1]
        attempt.reports[host], attempt.ranges[host] = (metrics.totals, now), metrics.step_range
        self._trainer = metrics.trainer
        self._lines.add(metrics.windows, now)
        lines = self._resumption_lines() if metrics.step_range.steps >= SETTLED_AFTER else []
        if not self.first_steps.issuperset(metrics.first_steps):
            self.first_steps.update(metrics.first_steps)
            lines += self._finding_lines()
        if self._history.add(host, metrics.windows):
            self._add_up()
            lines += self._slowdowns.follow(self._history, self._steps, now)
            lines += self._finding_lines()
        return lines

    def hear_finding(self, host: str, found: HostFinding) -> list[LogLine]:
        key, attempt = (found.kind, found.subject), self._attempts[-1] if self._attempts else None
        if not attempt or found.attempt != attempt.number or key in attempt.found:
            return []
        attempt.found.add(key)
        # DDP spreads a NaN to every rank, so the host that tells first is not at fault.
        where = None if found.kind == NAN else host
        finding = Finding(found.kind, found.rank, where, self._steps, found.message)
        self.findings = (*self.findings, finding)[-_MOST_FINDINGS:]
        return [LogLine(found.message, finding=finding)]

    def note_stall(self) -> None:
        """The hosts' next reports will say so too, but the record is written before those come."""
        reports = self._attempts[-1].reports if self._attempts else {}
        for host, (totals, heard) in reports.items():
            reports[host] = replace(totals, is_stalled=True), heard

    def note_halt(self, now: float, *, hung_for: float | None = None) -> None:
        attempt = self._attempts[-1]
        attempt.halted = attempt.halted or now
        attempt.hung_for = attempt.hung_for or hung_for or 0.0

    def note_end(self, now: float) -> list[LogLine]:
        attempt = self._attempts[-1]
        attempt.ended = now
        return self._resumption_lines() if attempt.step_range.steps else []

    def training(self, now: float) -> Training:
        self._add_up()
        attempts = self._attempts
        stretches = [stretch for attempt in attempts for stretch in attempt.stretches()]
        recent = [profile.step for profile in self._history.recent.values() if profile.steps]
        return Training(
            steps=self._steps,
            seconds=_book_time(attempts, now),
            stragglers=tuple(self._slowdowns.stragglers),
            basis=next((it.basis for it in reversed(attempts) if it.latest), UPDATES),
            starvation=self._slowdowns.starvation,
            stretches=tuple(stretches[-2 * _MOST_MARKS :]),
            lateness=self._slowdowns.lateness(),
            attempts=tuple(AttemptSteps(a.step_range.first_step, a.lost_steps) for a in attempts),
            lines=self._lines.lines(),
            recent_step_time=round(median(recent), 6) if recent else 0.0,
        )

    @property
    def _steps(self) -> int:
        return sum(attempt.latest.steps for attempt in self._attempts if attempt.latest)

    def _add_up(self) -> None:
        """Update the latest attempt's totals. As the job grows longer, its marks are thinned."""
        if not (self._attempts and self._attempts[-1].reports):
            return
        latest = self._attempts[-1].add_up()
        marks = self._attempts[-1].marks
        if not marks or self._is_apart(marks[-1], latest):
            marks.append(latest)
        while sum(len(attempt.marks) for attempt in self._attempts) > _MOST_MARKS:
            self._spacing = max(2 * self._spacing, 0.5)
            for attempt in self._attempts:
                kept = [_Mark(attempt.launched)]
                for mark in attempt.marks:
                    if self._is_apart(kept[-1], mark):
                        kept.append(mark)
                attempt.marks = kept[1:]

    def _is_apart(self, earlier: _Mark, later: _Mark) -> bool:
        return later.steps > earlier.steps and later.time - earlier.time >= self._spacing

    def _finding_lines(self) -> list[LogLine]:
        new = tuple(new_findings(self._history, self.findings, self._steps))
        new = new[: _MOST_FINDINGS - len(self.findings)]
        self.findings += new
        return [LogLine(finding.message, finding=finding) for finding in new]

    def _resumption_lines(self) -> list[LogLine]:
        """Say once for each restart which step it began from, and what was lost."""
        *earlier, attempt = self._attempts
        if self._history.resumption or not earlier:
            return []
        first = attempt.step_range.first_step
        steps, seconds = (0, 0.0) if first is None else _lose_steps_after(first, earlier)
        resumed = Resumption(attempt.number, first, steps, seconds, self._trainer)
        self._history.resumption = resumed
        if resumed.has_started_over:
            return self._finding_lines() or [LogLine(resumption_line(resumed))]
        lines = [LogLine(resumption_line(resumed), is_warning=False)]
        marks = [(it.latest, it.lost_share) for it in earlier if it.latest]
        advice = saving_advice(
            lost=sum(mark.stepping * share for mark, share in marks),
            stepping=sum(mark.stepping for mark, _ in marks),
            steps=sum(mark.steps for mark, _ in marks),
            failures=len(marks),
        )
        if steps and advice and not self._has_advised:
            self._has_advised = True
            lines.append(LogLine(advice, is_warning=False))
        return lines


def report_interval(hosts: int) -> float:
    """Give the seconds between two reports of one host."""
    return max(_SHORTEST_INTERVAL, _INTERVAL_PER_HOST * hosts)


def _lose_steps_after(step: int, earlier: list[_AttemptAccount]) -> tuple[int, float]:
    """Book the steps after `step` as lost. Give how many steps and seconds are newly lost."""
    steps, seconds = 0, 0.0
    for attempt in reversed(earlier):
        if not (mark := attempt.latest):
            continue
        beyond = (attempt.step_range.last_step or 0) - step
        more = max(0, min(beyond, mark.steps) - attempt.lost_steps)
        attempt.lost_steps += more
        steps, seconds = steps + more, seconds + mark.stepping * more / mark.steps
        if step >= (attempt.step_range.first_step or 0) or beyond < mark.steps:
            break
    return steps, seconds


def _book_time(attempts: list[_AttemptAccount], now: float) -> Seconds:
    """Walk from the job's start to `now`, and put each millisecond into one category."""
    booked, cursor = Counter[str](), 0.0

    def book(category: str, until: float) -> None:
        nonlocal cursor
        until = min(max(cursor, until), now)
        booked[category] += round(1000 * until) - round(1000 * cursor)
        cursor = until

    book("prepare", attempts[0].launched if attempts else now)
    for attempt in attempts:
        # Time without steps goes into this category.
        waiting = "startup" if attempt is attempts[0] else "restart"
        if mark := attempt.latest:
            book(waiting, mark.time - mark.span)
            book("lost", cursor + mark.stepping * attempt.lost_share)
            book("input", cursor + mark.input * (1 - attempt.lost_share))
            book("pauses", cursor + mark.pauses)
            book("stalled", cursor + mark.stalled)
            book("steps", mark.time)
            waiting = "pauses"
        over = attempt.halted or attempt.ended or now
        if attempt.is_stalled or attempt.hung_for:
            if attempt.hung_for and over - attempt.hung_for - cursor > _NOTICING_A_HANG:
                book(waiting, over - attempt.hung_for)
            book("stalled", over)
        elif not mark or (attempt is attempts[-1] and over == now):
            book(waiting, over)
    book("finish", now)
    return Seconds(**{name: milliseconds / 1000 for name, milliseconds in booked.items()})
