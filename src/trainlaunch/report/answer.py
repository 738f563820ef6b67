"""What the report leads with: how fast the job trained, and what slowed it."""

from collections.abc import Sequence
from dataclasses import dataclass

from trainlaunch.diagnose.training import (
    Finding,
    Straggler,
    Training,
    closing_line,
    starvation_line,
    straggler_line,
)
from trainlaunch.report.words import counted

_MOST_STRAGGLERS = 4
_BRIEFS = {
    "started_over": "started over",
    "unequal_resume": "resumed at different steps",
    "uneven_work": "uneven work",
    "gpu_idle": "an idle GPU",
    "gpu_throttled": "a slow GPU",
}


@dataclass(frozen=True)
class Note:
    sentence: str
    detail: str = ""


@dataclass(frozen=True)
class Answer:
    pace: str
    # What slowed it, in full and in a few words for a heading.
    findings: tuple[Note, ...]
    brief: str


def answer(training: Training, found: Sequence[Finding] = ()) -> Answer:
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
    pace = closing_line(training)
    # Without lateness no ranks were compared, so none is cleared.
    if not findings and sum(len(host.ranks) for host in training.lateness) > 1:
        pace += " No rank was found to keep the others waiting."
    return Answer(pace, tuple(findings), ", ".join(briefs))


def worst_stragglers(training: Training) -> list[Straggler]:
    return sorted(training.stragglers, key=lambda one: -one.slowdown)[:_MOST_STRAGGLERS]


def culprit(straggler: Straggler) -> str:
    return straggler.host if straggler.ranks else f"rank {straggler.rank}"


def _when(straggler: Straggler) -> str:
    if not straggler.named_at:
        return ""
    last = max(straggler.named_at, straggler.last_seen_at)
    return f"Named at step {straggler.named_at}, and last seen to be slow at step {last}."
