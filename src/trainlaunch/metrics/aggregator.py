"""The leader's view of the training, from all hosts' reports. It says each thing once."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from trainlaunch.diagnose.training import (
    UPDATES,
    AttemptSteps,
    Finding,
    Lateness,
    Starvation,
    Straggler,
    Training,
    recovery_line,
    starvation_line,
    straggler_line,
)
from trainlaunch.metrics.accounts import Accounts
from trainlaunch.metrics.findings import new_findings
from trainlaunch.metrics.history import SECONDS, History
from trainlaunch.metrics.reports import GpuLoad, Metrics
from trainlaunch.metrics.resuming import Resumption, resumption_line, saving_advice
from trainlaunch.metrics.stragglers import (
    find_starvation,
    find_straggler,
    has_recovered,
    shares_of_work,
)
from trainlaunch.probe.step_number import SETTLED_AFTER

# Seconds between a host's reports, and for each host of the job. The leader's load is bounded.
_SHORTEST_INTERVAL, _FOR_EACH_HOST = 1.0, 0.04
# Of stragglers, and of findings.
_MOST = 32
# Another size is this many times the old one, and this much more.
_TIMES, _MORE = 1.5, 0.1


class LogLine(NamedTuple):
    text: str
    is_warning: bool = True


def report_interval(hosts: int) -> float:
    return max(_SHORTEST_INTERVAL, _FOR_EACH_HOST * hosts)


class Aggregator:
    """Times are seconds since the leader began."""

    def __init__(self) -> None:
        self.findings: tuple[Finding, ...] = ()
        self._accounts = Accounts()
        self._history = History()
        self._stragglers: list[Straggler] = []
        # The last of those, as it was said and when it last was like that, until it recovers.
        self._standing: tuple[Straggler, float] | None = None
        self._starvation: Starvation | None = None
        self._said_starved = 0.0
        self._trainer = ""
        self._has_advised = False
        # By host and rank: the steps that it was compared in, and its lateness summed over them.
        self._lateness = defaultdict[str, dict[int, tuple[int, float]]](dict)

    @property
    def gpus(self) -> list[GpuLoad]:
        """Of the ranks, lately."""
        return [profile.gpu for profile in self._history.recent.values() if profile.gpu]

    @property
    def first_steps(self) -> set[int]:
        """The different steps that the ranks of this attempt began from."""
        return self._history.first_steps

    def begin_attempt(self, number: int, now: float) -> None:
        self._accounts.begin_attempt(number, now)
        self._history, self._standing = History(), None

    def note_halt(self, now: float, *, hung_for: float | None = None) -> None:
        attempt = self._accounts.attempts[-1]
        attempt.halted = attempt.halted or now
        attempt.hung_for = attempt.hung_for or hung_for or 0.0

    def note_end(self, now: float) -> list[LogLine]:
        attempt = self._accounts.attempts[-1]
        attempt.ended = now
        return list(self._tell_resumption()) if attempt.step_range.steps else []

    def hear(self, host: str, metrics: Metrics, now: float) -> list[LogLine]:
        attempts = self._accounts.attempts
        if not attempts or metrics.attempt != attempts[-1].number:
            return []
        attempts[-1].hear(host, metrics.totals, now)
        attempts[-1].ranges[host], self._trainer = metrics.step_range, metrics.trainer
        lines = list(self._tell_resumption()) if metrics.step_range.steps >= SETTLED_AFTER else []
        if not self.first_steps.issuperset(metrics.first_steps):
            self.first_steps.update(metrics.first_steps)
            lines += (LogLine(line) for line in self._new_findings())
        if not self._history.add(host, metrics.windows):
            return lines
        self._accounts.add_up()
        self._note_lateness()
        found = (*self._follow_straggler(now), *self._follow_starvation(), *self._new_findings())
        return lines + [LogLine(line) for line in found]

    def training(self, now: float) -> Training:
        accounts = self._accounts
        accounts.add_up()
        bases = [attempt.basis for attempt in accounts.attempts if attempt.latest]
        lateness = (
            Lateness(host, tuple(ranks), tuple(round(sum / n, 4) for n, sum in ranks.values()))
            for host, ranks in self._lateness.items()
        )
        return Training(
            accounts.steps,
            accounts.seconds(now),
            tuple(self._stragglers),
            bases[-1] if bases else UPDATES,
            self._starvation,
            accounts.stretches(),
            tuple(lateness),
            tuple(
                AttemptSteps(it.step_range.first_step, it.lost_steps) for it in accounts.attempts
            ),
        )

    def _new_findings(self) -> list[str]:
        new = tuple(new_findings(self._history, self.findings, self._accounts.steps))
        new = new[: _MOST - len(self.findings)]
        self.findings += new
        return [finding.message for finding in new]

    def _tell_resumption(self) -> Iterator[LogLine]:
        """Once for each restart."""
        accounts, history = self._accounts, self._history
        if history.resumption or len(accounts.attempts) < 2:
            return
        *earlier, attempt = accounts.attempts
        first = attempt.step_range.first_step
        steps, seconds = (0, 0.0) if first is None else accounts.resume_at(first)
        history.resumption = resumed = Resumption(
            attempt.number, first, steps, seconds, self._trainer
        )
        if resumed.has_started_over:
            yield from (LogLine(it) for it in self._new_findings() or [resumption_line(resumed)])
            return
        yield LogLine(resumption_line(resumed), is_warning=False)
        marks = [(it.latest, it.lost_share) for it in earlier if it.latest]
        advice = saving_advice(
            lost=sum(mark.stepping * share for mark, share in marks),
            stepping=sum(mark.stepping for mark, _ in marks),
            steps=sum(mark.steps for mark, _ in marks),
            failures=len(marks),
        )
        if steps and advice and not self._has_advised:
            self._has_advised = True
            yield LogLine(advice, is_warning=False)

    def _note_lateness(self) -> None:
        history = self._history
        _, steps = history.lengths[-1]
        for rank, share in shares_of_work(history.rounds[-1]).items():
            ranks = self._lateness[history.hosts[rank]]
            count, summed = ranks.get(rank, (0, 0.0))
            ranks[rank] = count + steps, summed + steps * share

    def _follow_straggler(self, now: float) -> Iterator[str]:
        found, steps = find_straggler(self._history), self._accounts.steps
        said, alike_at = self._standing or (None, 0.0)
        if not found:
            if said and has_recovered(said.rank, self._history):
                self._standing = None
                yield recovery_line(said)
            return
        found = replace(found, named_at=steps, last_seen_at=steps)
        if said and {found.rank, *found.ranks} & {said.rank, *said.ranks}:
            is_alike = (found.cause, found.ranks) == (said.cause, said.ranks)
            if is_alike and not _is_other_size(found.slowdown, said.slowdown):
                place = found.place or self._stragglers[-1].place
                self._stragglers[-1] = replace(found, place=place, named_at=said.named_at)
                self._standing = said, now
                return
            if now - alike_at < SECONDS:
                return
        if len(self._stragglers) >= _MOST:
            self._stragglers.remove(min(self._stragglers, key=_cost))
        self._stragglers.append(found)
        self._standing = found, now
        yield straggler_line(found)

    def _follow_starvation(self) -> Iterator[str]:
        if found := find_starvation(self._history):
            self._starvation = found
            if _is_other_size(found.share, self._said_starved):
                self._said_starved = found.share
                yield starvation_line(found)


def _is_other_size(one: float, other: float) -> bool:
    less, more = sorted((one, other))
    return more > _TIMES * less and more > less + _MORE


def _cost(straggler: Straggler) -> float:
    return straggler.slowdown * (1 + straggler.last_seen_at - straggler.named_at)
