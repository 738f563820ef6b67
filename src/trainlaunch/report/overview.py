"""Puts the hosts' records together into one account of the job, for the text and the page."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, replace
from datetime import datetime, timezone

from trainlaunch.diagnose.verdict import summary
from trainlaunch.diagnose.wording import duration, grouped_stacks, name_hosts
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

TIME_COLUMNS = ("Phase", "Shortest", "Longest", "Longest on")


@dataclass(frozen=True)
class Note:
    sentence: str
    detail: str = ""


@dataclass(frozen=True)
class TrainingSummary:
    """How fast the job trained, and what slowed it. `brief` names the findings for a heading."""

    speed: str
    findings: tuple[Note, ...]
    brief: str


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


@dataclass(frozen=True)
class AttemptSummary:
    label: str
    verdict: StoredVerdict | None
    seconds: float | None
    ranks: tuple[StoredRank, ...]

    @property
    def title(self) -> str:
        after = "" if self.seconds is None else f" after {duration(self.seconds)}"
        return f"{self.label}: {ending(self.verdict)}{after}"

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
    def __init__(self, records: Sequence[Record], problems: Sequence[str]) -> None:
        self.job, self.hosts = records[0].job, records[0].hosts
        self.records, self._problems = records, problems
        self._started = min(record.started for record in records)
        self.spans = {record.host: self._spans(record) for record in records}
        self.seconds = max((span.end for row in self.spans.values() for span in row), default=0)
        by_end = sorted(records, key=lambda r: r.started + (r.phases[-1].end if r.phases else 0))
        self.verdict = _gravest(self._verdicts_of(by_end))
        self._phases: dict[str, list[Span]] = defaultdict(list)
        for span in (span for row in self.spans.values() for span in row):
            self._phases[span.label].append(span)
        self.attempts = [_attempt(s) for s in self._phases.values() if s[0].phase.attempt]
        self.leader = next((record for record in records if record.training), records[0])
        self.training = _trained(self.leader.training)
        self.training_summary = (
            _summarize_training(self.training, self.leader.findings) if self.training else None
        )

    @property
    def title(self) -> str:
        code = f" (exit code {self.verdict.exit_code})" if self.verdict else ""
        return f"{self.job or 'Job'}: {ending(self.verdict)}{code}"

    @property
    def facts(self) -> str:
        types = ", ".join(dict.fromkeys(record.instance_type for record in self.records))
        began = datetime.fromtimestamp(self._started, timezone.utc)
        least = "" if all(record.verdict for record in self.records) else "at least "
        return (
            f"{counted(len(self.hosts), 'host')}{f' ({types})' if types else ''}, from "
            f"{began:%Y-%m-%d %H:%M:%S} UTC for {least}{duration(self.seconds)}, "
            f"trainlaunch {self.records[0].version}"
        )

    @property
    def summary(self) -> str:
        if self.verdict is None:
            return "The records do not say how the job ended."
        return summary(self.verdict)

    @property
    def detail(self) -> str:
        """The verdict's detail, unless one of the attempts shows it already."""
        detail = _detail(self.verdict)
        return "" if any(attempt.detail == detail for attempt in self.attempts) else detail

    @property
    def warnings(self) -> list[str]:
        """What the records lack, and where they differ."""
        lines = []
        if missing := [host for host in self.hosts if host not in self.spans]:
            lines.append(
                f"No record from {name_hosts(missing)}: never started, lost with its files, or "
                "its output is elsewhere."
            )
        broken_off, codes = defaultdict(list), defaultdict(list)
        for record in self.records:
            if record.verdict:
                codes[record.verdict.exit_code].append(record.host)
            else:
                last = f" in {_label(record.phases[-1])}" if record.phases else ""
                broken_off[last].append(record.host)
        lines += [
            f"Unfinished record from {name_hosts(hosts)}: killed or still running{last}."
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
                rows.append((label, "unknown", "unknown", ""))
        return rows

    def _verdicts_of(self, records: Sequence[Record]) -> list[StoredVerdict | None]:
        missing = [None] if len(records) < len(self.hosts) else []
        return [*(record.verdict for record in records), *missing]

    def _spans(self, record: Record) -> list[Span]:
        offset = record.started - self._started
        spans = []
        for phase in record.phases:
            last = phase is record.phases[-1]
            # A launch that the job's end cut short has no verdict of its own.
            verdict = phase.verdict or (record.verdict if last else None)
            start, end = offset + phase.start, offset + phase.end
            closed = not last or record.verdict is not None
            spans.append(Span(record.host, _label(phase), start, end, closed, phase, verdict))
        return spans


def worst_stragglers(training: Training) -> list[Straggler]:
    return sorted(training.stragglers, key=lambda one: -one.slowdown)[:_MOST_STRAGGLERS]


def culprit(straggler: Straggler) -> str:
    return straggler.host if straggler.ranks else f"rank {straggler.rank}"


def percent(share: float) -> str:
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def signed_percent(share: float) -> str:
    return f"{share:+.0%}" if abs(share) > 0.005 else "0%"


def ending(verdict: StoredVerdict | None) -> str:
    if verdict is None:
        return "unfinished"
    if verdict.completed:
        return "succeeded"
    if verdict.cause is None:
        return "stopped" if verdict.stop else "failed"
    return "hung" if verdict.cause.hung else "failed"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _summarize_training(training: Training, found: Sequence[Finding]) -> TrainingSummary:
    worst = worst_stragglers(training)
    findings = [Note(straggler_line(straggler), _when(straggler)) for straggler in worst]
    if rest := len(training.stragglers) - len(worst):
        findings.append(Note(f"The record names {counted(rest, 'lesser straggler')} too."))
    briefs = [f"slowed by {culprit(worst[0])}"] if worst else []
    if training.starvation:
        findings.append(Note(starvation_line(training.starvation)))
        briefs.append("starved of input")
    findings += (Note(it.message, f"Found at step {it.step}.") for it in found)
    briefs += dict.fromkeys(_BRIEFS[it.kind] for it in found if it.kind in _BRIEFS)
    speed = closing_line(training)
    # The ranks can be cleared only if they were compared, which their lateness shows.
    if not findings and sum(len(host.ranks) for host in training.lateness) > 1:
        speed += " No rank was found to keep the others waiting."
    return TrainingSummary(speed, tuple(findings), ", ".join(briefs))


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
