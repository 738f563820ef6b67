"""Puts the hosts' records together into one account of the job, for the text and the page."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, replace
from datetime import datetime, timezone
from functools import cached_property

from trainlaunch.diagnose.verdict import one_line, state_after, summary
from trainlaunch.diagnose.wording import (
    counted,
    duration,
    grouped_stacks,
    name_hosts,
    step_time,
    times,
)
from trainlaunch.metrics.wording import closing_line, starvation_line, straggler_line
from trainlaunch.record.format import (
    Finding,
    Record,
    Seconds,
    StoredPhase,
    StoredRank,
    StoredVerdict,
    Straggler,
    Training,
)
from trainlaunch.report.ranks import RankNow, ranks_of

# A host that lives writes its record every few seconds. After this many, it is taken to be gone.
_STALE = 30.0
_MOST_STRAGGLERS = 4
_BRIEFS = {
    "started_over": "started over",
    "unequal_resume": "resumed at different steps",
    "uneven_work": "uneven work",
    "gpu_idle": "an idle GPU",
    "gpu_throttled": "a slow GPU",
    "memory_growth": "growing memory",
    "disk_filling": "a filling disk",
    "nan": "NaN weights",
}

_DOING = {
    "": "Starting",
    "join": "Waiting for the other hosts",
    "prepare": "Preparing",
    "linger": "Waiting for background children",
}

TIME_COLUMNS = ("Phase", "Shortest", "Longest", "Longest on")


@dataclass(frozen=True)
class Note:
    sentence: str
    detail: str = ""
    # This names the finding in a heading.
    brief: str = ""


@dataclass(frozen=True)
class Span:
    """A phase on one host, in seconds since the first host began."""

    host: str
    label: str
    start: float
    end: float
    # False if the record breaks off in this phase, whose length is then unknown.
    closed: bool
    phase: StoredPhase
    verdict: StoredVerdict | None
    # True if the host is in this phase now.
    is_live: bool = False


@dataclass(frozen=True)
class AttemptSummary:
    label: str
    verdict: StoredVerdict | None
    seconds: float | None
    ranks: tuple[StoredRank, ...]
    is_live: bool = False

    @property
    def kind(self) -> str:
        return ending(self.verdict, is_live=self.is_live)

    @property
    def title(self) -> str:
        after = "" if self.seconds is None else f" after {duration(self.seconds)}"
        return f"{self.label}: {self.kind}{after}"

    @property
    def summary(self) -> str:
        return summary(self.verdict) if self.verdict else ""

    @property
    def detail(self) -> str:
        return _detail(self.verdict)

    @property
    def stacks(self) -> str:
        """The ranks' stacks, unless the detail shows them already, as it does after a hang."""
        stacks = grouped_stacks(self.ranks) if any(state.stack for state in self.ranks) else ""
        return "" if stacks in self.detail else stacks


class Overview:
    def __init__(self, records: Sequence[Record], problems: Sequence[str], now: float) -> None:
        self.job, self.hosts = records[0].job, records[0].hosts
        self.records, self._problems = records, problems
        self.now = now
        self.started = min(record.started for record in records)
        self.updated = max(record.written_at for record in records)
        self._live = {it.host for it in records if not it.verdict and now - it.written_at < _STALE}
        self.spans = {record.host: self._spans(record) for record in records}
        self.seconds = max((span.end for row in self.spans.values() for span in row), default=0)
        by_end = sorted(records, key=lambda r: r.started + r.seconds)
        self.verdict = _gravest(self._verdicts_of(by_end))
        self._phases: dict[str, list[Span]] = defaultdict(list)
        for span in (span for row in self.spans.values() for span in row):
            self._phases[span.label].append(span)
        self.attempts = [_attempt(s) for s in self._phases.values() if s[0].phase.attempt]
        self._stalled = next((it for it in records if it.stall and it.host in self._live), None)
        self.stall = self._stalled.stall if self._stalled and not self.verdict else None
        self.leader = next((record for record in records if record.training), records[0])
        self.training = _trained(self.leader.training)
        self.findings = _findings(self.training, self.leader.findings)

    @property
    def state(self) -> str:
        if self.verdict:
            return state_after(self.verdict)
        return "running" if self._live else "unknown"

    @property
    def kind(self) -> str:
        """This is the state, but it tells a hang from other failures and a stall from progress."""
        return "stalled" if self.stall else ending(self.verdict, is_live=bool(self._live))

    @property
    def title(self) -> str:
        code = f" (exit code {self.verdict.exit_code})" if self.verdict else ""
        return f"{self.job or 'Job'}: {'running, but ' * bool(self.stall)}{self.kind}{code}"

    @property
    def attempt(self) -> int:
        return max((span.phase.attempt for row in self.spans.values() for span in row), default=0)

    @cached_property
    def ranks(self) -> list[RankNow]:
        pace = self.training.pace if self.training else 0.0
        # Once the job has a verdict, a host that has none may be lost, however fresh its record.
        known = set() if self.verdict else self._live
        stale = {it.host for it in self.records if not it.verdict} - known
        rows = (ranks_of(it, pace, self.now, is_stale=it.host in stale) for it in self.records)
        return sorted((rank for row in rows for rank in row), key=lambda rank: rank.rank)

    @property
    def step(self) -> int | None:
        return max((rank.step for rank in self.ranks if rank.step is not None), default=None)

    @property
    def stalled_since(self) -> float:
        assert self._stalled
        assert self.stall
        return self._stalled.written_at - (self._stalled.seconds - self.stall.since)

    @property
    def restarts(self) -> list[str]:
        """Say in one line why each attempt but the last has failed."""
        causes = ((it.label, it.verdict and it.verdict.cause) for it in self.attempts[:-1])
        return [f"{label}: {one_line(cause)}" for label, cause in causes if cause]

    @property
    def badges(self) -> list[str]:
        training, badges = self.training, []
        if self.attempt > 1:
            badges.append(f"restarted {times(self.attempt - 1)}")
        if lost := training and sum(attempt.lost_steps for attempt in training.attempts):
            badges.append(f"{counted(lost, 'step')} lost")
        return badges + list(dict.fromkeys(note.brief for note in self.findings if note.brief))

    @property
    def speed(self) -> str:
        if not (training := self.training):
            return ""
        line = closing_line(training, is_over=not self._live)
        # The ranks can be cleared only if they were compared, which their lateness shows.
        were_compared = sum(len(host.ranks) for host in training.lateness) > 1
        has_hung = self.leader.stall or training.seconds.stalled or self.kind == "hung"
        if were_compared and not (self.findings or has_hung):
            line += " No rank was found to keep the others waiting."
        return line

    @property
    def facts(self) -> str:
        types = ", ".join(dict.fromkeys(record.instance_type for record in self.records))
        is_known = self._live or all(record.verdict for record in self.records)
        least = "" if is_known else "at least "
        return (
            f"{counted(len(self.hosts), 'host')}{f' ({types})' if types else ''}, from "
            f"{_date(self.started)} for {least}{duration(self.seconds)}, "
            f"trainlaunch {self.records[0].version}"
        )

    @property
    def summary(self) -> str:
        if self.verdict:
            return summary(self.verdict)
        if self.stall:
            since, ago = _date(self.stalled_since), duration(max(0, self.now - self.stalled_since))
            explained = summary(StoredVerdict(cause=self.stall.cause))
            return f"The job has made no progress since {since}, {ago} ago.\n{explained}"
        if not self._live:
            return (
                f"The records have gone stale: the last is from {_date(self.updated)}, "
                f"{duration(max(0, self.now - self.updated))} ago, and none says how the job "
                "ended. Its hosts were killed, or can no longer write here."
            )
        phase = self.leader.phases[-1].name if self.leader.phases else ""
        facts = [_DOING.get(phase, f"In the {phase}")]
        if phase == "train":
            facts = [f"In attempt {self.attempt}"]
            if self.ranks and all(rank.state in ("exited", "failed") for rank in self.ranks):
                return f"{facts[0]}, with no rank running."
            facts.append("with no step yet" if self.step is None else f"at step {self.step}")
        if self.training and self.step is not None:
            facts.append(f"lately at {step_time(self.training.pace)} a step")
        return f"{', '.join(facts)}."

    @property
    def detail(self) -> str:
        return self.stall.cause.detail if self.stall else _detail(self.verdict)

    @property
    def warnings(self) -> list[str]:
        """What the records lack, and where they differ."""
        lines = []
        if missing := [host for host in self.hosts if host not in self.spans]:
            why = "not started yet" if self._live else "never started, lost with its files"
            lines.append(
                f"No record from {name_hosts(missing)}: {why}, or its output is elsewhere."
            )
        broken_off, codes = defaultdict(list), defaultdict(list)
        for record in self.records:
            if record.verdict:
                codes[record.verdict.exit_code].append(record.host)
            elif record.host not in self._live:
                last = f" in {_label(record.phases[-1])}" if record.phases else ""
                broken_off[last].append(record.host)
        lines += [
            f"Stale record from {name_hosts(hosts)}: killed or cut off{last}."
            for last, hosts in broken_off.items()
        ]
        if len(codes) > 1:
            lines += [f"Exit code {code} on {name_hosts(hosts)}." for code, hosts in codes.items()]
        return lines + [f"Left out: {problem}" for problem in self._problems]

    @property
    def plans(self) -> list[tuple[str, list[tuple[str, str]]]]:
        """One plan for each kind of host. Hosts of a kind differ only in their ranks' numbers."""
        kinds = defaultdict(list)
        for record in self.records:
            if plan := record.plan:
                kind = plan.runner, plan.local_ranks, plan.world_size, plan.command
                kinds[kind].append((record.host, plan))
        plans = []
        for (host, plan), *alike in kinds.values():
            rows = [
                ("runner", f"{plan.runner} ({plan.why})"),
                ("ranks", f"{plan.local_ranks:,} on this host, {plan.world_size:,} in all"),
                ("command", shlex.join(plan.command)),
                ("launcher", shlex.join(plan.engine)),
                ("variables", "\n".join(f"{k}={shlex.quote(v)}" for k, v in plan.env.items())),
            ]
            others = f" ({counted(len(alike), 'more host')} alike)" if alike else ""
            plans.append((f"Plan of {host}{others}", [row for row in rows if row[1]]))
        return plans

    @property
    def times(self) -> list[tuple[str, ...]]:
        rows: list[tuple[str, ...]] = []
        for label, spans in self._phases.items():
            if lengths := sorted((s.end - s.start, s.host) for s in spans if s.closed):
                (shortest, _), (longest, host) = lengths[0], lengths[-1]
                rows.append((label, duration(shortest), duration(longest), host))
            else:
                length = "running" if any(span.is_live for span in spans) else "unknown"
                rows.append((label, length, length, ""))
        return rows

    def _verdicts_of(self, records: Sequence[Record]) -> list[StoredVerdict | None]:
        missing = [None] if len(records) < len(self.hosts) else []
        return [*(record.verdict for record in records), *missing]

    def _spans(self, record: Record) -> list[Span]:
        offset = record.started - self.started
        spans = []
        for phase in record.phases:
            last = phase is record.phases[-1]
            # A launch that the job's end cut short has no verdict of its own.
            verdict = phase.verdict or (record.verdict if last else None)
            start, end = offset + phase.start, offset + phase.end
            closed = not last or record.verdict is not None
            is_live = not closed and record.host in self._live
            label = _label(phase)
            spans.append(Span(record.host, label, start, end, closed, phase, verdict, is_live))
        return spans


def stragglers_of(training: Training) -> list[Straggler]:
    """Give each rank once, as it was at its slowest, and the slowest rank first."""
    worst = {it.rank: it for it in sorted(training.stragglers, key=lambda it: it.slowdown)}
    return sorted(worst.values(), key=lambda it: -it.slowdown)


def worst_stragglers(training: Training) -> list[Straggler]:
    return stragglers_of(training)[:_MOST_STRAGGLERS]


def culprit(straggler: Straggler) -> str:
    return straggler.host if straggler.ranks else f"rank {straggler.rank}"


def signed_percent(share: float) -> str:
    return f"{share:+.0%}" if abs(share) > 0.005 else "0%"


def ending(verdict: StoredVerdict | None, *, is_live: bool = False) -> str:
    if verdict is None:
        return "running" if is_live else "unknown"
    return "hung" if verdict.cause and verdict.cause.hung else state_after(verdict)


def _date(unix_time: float) -> str:
    return f"{datetime.fromtimestamp(max(0, unix_time), timezone.utc):%Y-%m-%d %H:%M:%S} UTC"


def _findings(training: Training | None, found: Sequence[Finding]) -> list[Note]:
    notes = [
        Note(it.message, f"Found at step {it.step}." * bool(it.step), _BRIEFS.get(it.kind, ""))
        for it in found
    ]
    if not training:
        return notes
    slow = [
        Note(straggler_line(it), _when(it), f"slowed by {culprit(it)}" * (not n))
        for n, it in enumerate(worst_stragglers(training))
    ]
    if rest := len(stragglers_of(training)) - len(slow):
        slow.append(Note(f"The record names {counted(rest, 'lesser straggler')} too."))
    if training.starvation:
        slow.append(Note(starvation_line(training.starvation), brief="starved of input"))
    return slow + notes


def _when(straggler: Straggler) -> str:
    if not straggler.named_at:
        return ""
    last = max(straggler.named_at, straggler.last_seen_at)
    return f"Named at step {straggler.named_at}, and last seen to be slow at step {last}."


def _trained(training: Training | None) -> Training | None:
    """Give None for a job that made no step. Else mend any time that rounding left below zero."""
    if not (training and training.steps):
        return None
    return replace(training, seconds=Seconds(*(max(0.0, s) for s in astuple(training.seconds))))


def _label(phase: StoredPhase) -> str:
    numbered = phase.attempt > 1 or (phase.attempt and phase.name == "train")
    return f"{phase.name}, attempt {phase.attempt}" if numbered else phase.name


def _attempt(spans: Sequence[Span]) -> AttemptSummary:
    return AttemptSummary(
        spans[0].label,
        _gravest(span.verdict for span in sorted(spans, key=lambda span: span.end)),
        max((span.end - span.start for span in spans if span.closed), default=None),
        tuple(state for span in spans for state in span.phase.ranks),
        any(span.is_live for span in spans),
    )


def _gravest(verdicts: Iterable[StoredVerdict | None]) -> StoredVerdict | None:
    """Give the first failure that is not secondary. Success counts only if all hosts report it."""

    def mildness(verdict: StoredVerdict | None) -> int:
        if verdict is None:
            return 4
        if verdict.cause:
            return int(verdict.cause.echo)
        return 5 if verdict.completed else 2 if verdict.exit_code else 3

    return min(verdicts, key=mildness)


def _detail(verdict: StoredVerdict | None) -> str:
    if not (verdict and verdict.cause):
        return ""
    own = verdict.cause.script_reason
    parts = (f"The script's own reason: {own}" if own else "", verdict.cause.detail)
    return "\n\n".join(part.rstrip() for part in parts if part)
