"""Puts each second of a job into one category. Times are seconds since the leader began."""

from collections import Counter
from dataclasses import dataclass, field
from functools import reduce
from itertools import pairwise
from operator import or_

from trainlaunch.diagnose.cause import StepRange
from trainlaunch.diagnose.training import UPDATES, Seconds, Stretch
from trainlaunch.metrics.reports import Totals

_MOST_MARKS = 400
# A hang is found within this time of its timeout. What lies before that was still work.
_FINDING_A_HANG = 10.0


@dataclass(frozen=True)
class _Mark:
    """An attempt's totals, up to the end of a step."""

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
class Attempt:
    number: int
    launched: float
    # By host: its latest totals, and when those came.
    reports: dict[str, tuple[Totals, float]] = field(default_factory=dict)
    # When it was cut short, and when the leader's own ranks had all ended.
    halted: float | None = None
    ended: float | None = None
    # A stall has been found since its last step. And the limit at which one has ended it.
    is_stalled: bool = False
    hung_for: float = 0.0
    basis: str = UPDATES
    latest: _Mark | None = None
    marks: list[_Mark] = field(default_factory=list)
    # By host. And how many of its steps a later attempt has done again.
    ranges: dict[str, StepRange] = field(default_factory=dict)
    lost_steps: int = 0

    @property
    def step_range(self) -> StepRange:
        return reduce(or_, self.ranges.values(), StepRange())

    @property
    def lost_share(self) -> float:
        return self.lost_steps / self.latest.steps if self.latest else 0.0

    def hear(self, host: str, totals: Totals, now: float) -> None:
        self.reports[host] = totals, now

    def add_up(self) -> None:
        reports = list(self.reports.values())
        reports = [report for report in reports if report[0].basis == UPDATES] or reports
        totals, heard = max(reports, key=lambda report: report[0].steps)
        pauses = max(it.excess for it, _ in reports) - max(it.explained for it, _ in reports)
        pauses = min(max(0, pauses), totals.span - totals.stalled)
        # The job loses as much as the rank that waits the longest. Some hosts' reports are older.
        waited = totals.span * max(it.input / (it.span or 1) for it, _ in reports)
        waited = min(waited, totals.span - pauses - totals.stalled)
        if totals.basis != self.basis:
            self.basis, self.marks = totals.basis, []
        self.is_stalled, time = totals.is_stalled, heard - totals.quiet
        self.latest = _Mark(time, totals.steps, totals.span, waited, pauses, totals.stalled)


class Accounts:
    def __init__(self) -> None:
        self.attempts: list[Attempt] = []
        # The least time between marks.
        self._spacing = 0.0

    @property
    def steps(self) -> int:
        return sum(attempt.latest.steps for attempt in self.attempts if attempt.latest)

    def begin_attempt(self, number: int, now: float) -> None:
        self.add_up()
        for earlier in self.attempts[-1:]:
            earlier.reports, earlier.ranges = {}, {"": earlier.step_range}
        self.attempts.append(Attempt(number, now))

    def resume_at(self, step: int) -> tuple[int, float]:
        """The last attempt began from `step`. Give the steps and seconds that this has lost."""
        steps, seconds = 0, 0.0
        for attempt in reversed(self.attempts[:-1]):
            if not (mark := attempt.latest):
                continue
            beyond = (attempt.step_range.last_step or 0) - step
            more = max(0, min(beyond, mark.steps) - attempt.lost_steps)
            attempt.lost_steps += more
            steps, seconds = steps + more, seconds + mark.stepping * more / mark.steps
            if step >= (attempt.step_range.first_step or 0) or beyond < mark.steps:
                break
        return steps, seconds

    def add_up(self) -> None:
        """Keep the latest totals for the chart too. The longer the job, the fewer are kept."""
        if not (self.attempts and self.attempts[-1].reports):
            return
        self.attempts[-1].add_up()
        marks, latest = self.attempts[-1].marks, self.attempts[-1].latest
        if latest and (not marks or _is_apart(marks[-1], latest, self._spacing)):
            marks.append(latest)
        while sum(len(attempt.marks) for attempt in self.attempts) > _MOST_MARKS:
            self._spacing = max(2 * self._spacing, 0.5)
            for attempt in self.attempts:
                kept = [_Mark(attempt.launched)]
                for mark in attempt.marks:
                    kept += [mark] if _is_apart(kept[-1], mark, self._spacing) else []
                attempt.marks = kept[1:]

    def seconds(self, now: float) -> Seconds:
        booked, cursor = Counter[str](), 0.0

        def book(category: str, until: float) -> None:
            nonlocal cursor
            until = min(max(cursor, until), now)
            booked[category] += round(1000 * until) - round(1000 * cursor)
            cursor = until

        book("prepare", self.attempts[0].launched if self.attempts else now)
        for attempt in self.attempts:
            is_last = attempt is self.attempts[-1]
            # What it does while there is no step.
            doing = "startup" if attempt is self.attempts[0] else "restart"
            if mark := attempt.latest:
                book(doing, mark.time - mark.span)
                book("lost", cursor + mark.stepping * attempt.lost_share)
                book("input", cursor + mark.input * (1 - attempt.lost_share))
                book("pauses", cursor + mark.pauses)
                book("stalled", cursor + mark.stalled)
                book("steps", mark.time)
                doing = "pauses"
            over = attempt.halted or attempt.ended or now
            if attempt.is_stalled or attempt.hung_for:
                if attempt.hung_for and over - attempt.hung_for - cursor > _FINDING_A_HANG:
                    book(doing, over - attempt.hung_for)
                book("stalled", over)
            elif not mark or (is_last and over == now):
                book(doing, over)
        book("finish", now)
        return Seconds(**{name: milliseconds / 1000 for name, milliseconds in booked.items()})

    def stretches(self) -> tuple[Stretch, ...]:
        stretches = []
        for attempt in self.attempts:
            if last := attempt.latest:
                marks = [mark for mark in attempt.marks if mark.steps < last.steps]
                for a, b in pairwise([_Mark(last.time - last.span), *marks, last]):
                    paused = b.pauses + b.stalled - a.pauses - a.stalled
                    paused = min(max(0, paused), b.span - a.span)
                    start, stepping = last.time - last.span + a.span, b.span - a.span - paused
                    waited = min(max(0, b.input - a.input), stepping)
                    times = start, start + b.span - a.span, stepping, waited, paused
                    start, end, *rest = (round(max(0, time), 4) for time in times)
                    stretches.append(Stretch(start, end, attempt.number, b.steps - a.steps, *rest))
        return tuple(stretches[-2 * _MOST_MARKS :])


def _is_apart(earlier: _Mark, later: _Mark, spacing: float) -> bool:
    return later.steps > earlier.steps and later.time - earlier.time >= spacing
