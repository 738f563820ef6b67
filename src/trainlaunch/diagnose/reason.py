"""Words a verdict. The platform shows only the first 1,024 characters, so the cause leads."""

import textwrap
from collections.abc import Sequence
from dataclasses import replace

from trainlaunch.diagnose.cause import Cause, clip
from trainlaunch.diagnose.stall import Stall
from trainlaunch.diagnose.verdict import Verdict, as_unfinished

_MOST_KILLED = 8


def summary(verdict: Verdict, attempt: str = "") -> str:
    """What happened, where, and what to do."""
    cause = verdict.cause
    stopped = f"The job was stopped ({verdict.stop})." if verdict.stop else ""
    killed = [f"Killed {process}." for process in verdict.killed[:_MOST_KILLED]]
    if verdict.killed[_MOST_KILLED:]:
        killed.append("Killed more, which their hosts' logs name.")
    if cause is None:
        lead = stopped or ("The script succeeded, but left processes behind." if killed else "")
        return "\n".join(filter(None, (lead, *map(_indent, (verdict.aftermath, *killed)))))
    located = where(cause) + (f" ({attempt})" if attempt else "")
    notes = (located, stopped, cause.advice, verdict.aftermath, *killed)
    return "\n".join((cause.headline, *(_indent(note) for note in notes if note)))


def reason(verdict: Verdict, attempt: str = "", attempts: Sequence[Verdict] = ()) -> str:
    causes = [one.cause for one in attempts if one.cause] if len(attempts) > 1 else []
    history = "\n".join(
        f"Attempt {number}: {one_line(cause)}" for number, cause in enumerate(causes, start=1)
    )
    detail = verdict.cause.detail if verdict.cause else ""
    lead = summary(verdict, attempt) or "The job succeeded."
    return "\n\n".join(filter(None, (lead, history, detail))) + "\n"


def stall_warning(cause: Cause, level: Stall, *, may_end: bool) -> str:
    if level == Stall.BUSY:
        outlook = "The job runs on, as a rank is busy and may be working."
    elif may_end:
        outlook = "The job runs on for now, as hang_timeout has not ended it."
    else:
        outlook = "The job runs on. To end a job that hangs, set hang_timeout."
    return reason(Verdict(cause=cause)) + outlook


def one_line(cause: Cause) -> str:
    return f"{cause.brief} ({where(cause)})"


def where(cause: Cause) -> str:
    host = f"on {clip(cause.host, 80)}"
    who = host if cause.rank is None else f"rank {cause.rank} {host}"
    return f"{who}, {cause.place}" if cause.place else who


def _indent(text: str) -> str:
    return textwrap.indent(text, "  ")


# JOINED: Words the verdict of a launch that is not the training: the preflight, or precompilation.
def in_stage(verdict: Verdict, stage: str) -> Verdict:
    if verdict.completed:
        return verdict
    cause = verdict.cause
    if cause is None:
        # However cleanly its ranks ended, nothing was trained.
        aftermath = f"That was during the {stage}. Training had not begun."
        return as_unfinished(replace(verdict, aftermath=aftermath))
    if found := cause.finding:
        cause = replace(cause, host=found.host, rank=found.rank, advice=found.advice, finding=None)
    headline = f"The {stage} failed. {cause.headline}"
    return replace(verdict, cause=replace(cause, headline=headline))
