"""Decides from all hosts' reports how a phase of the job ended, and words that for the user.

SageMaker shows only the first 1,024 characters of a failure's reason, so the cause comes first.
"""

import signal
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import TYPE_CHECKING

from trainlaunch.diagnose.cause import NO_RANK, Cause, RankExit, StepRange, clip, first_line
from trainlaunch.diagnose.stall import Stall
from trainlaunch.diagnose.wording import name_ranks

if TYPE_CHECKING:  # This file is imported early, where start-up time counts.
    from trainlaunch.record.format import StoredCause, StoredVerdict

TERMINATED = 128 + signal.SIGTERM
KILLED = 128 + 9  # Windows, where `report` also runs, has no SIGKILL.
SUCCEEDED = "The job succeeded."
_MOST_KILLED = 8
_NOTHING_SAVED = (
    "Warning: no file in the model or checkpoint folder changed after the stop. If the script "
    "meant to save, check where it writes."
)


@dataclass(frozen=True)
class Verdict:
    """How a phase, an attempt or the whole job has ended."""

    exit_code: int = 0
    cause: Cause | None = None
    # This says who asked the job to stop, as in "SIGTERM on algo-1".
    stop: str = ""
    # These sentences say what followed the failure or the stop.
    aftermath: str = ""
    # We killed these processes. Each note also names the files that were open for writing.
    killed: tuple[str, ...] = ()
    # Only a launch whose steps were counted has this.
    step_range: StepRange | None = None

    @property
    def completed(self) -> bool:
        return self.exit_code == 0 and not self.stop


class Result(Enum):
    SUCCEEDED = auto()
    FAILED = auto()
    # After a stop, either a rank exited cleanly, or none did, or one outlasted `stop_grace`.
    SAVED = auto()
    UNSAVED = auto()
    LATE = auto()


def decide(
    result: Result, cause: Cause | None = None, stop: str = "", aftermath: str = ""
) -> Verdict:
    """Turn a result into a verdict. Every exit code of a job is chosen here."""
    code = {
        Result.SUCCEEDED: 0,
        Result.FAILED: (cause and cause.exit_code) or 1,
        Result.SAVED: 0,
        Result.UNSAVED: TERMINATED,
        Result.LATE: KILLED,
    }[result]
    return Verdict(code, cause, stop, aftermath)


def as_unfinished(verdict: Verdict) -> Verdict:
    """Give a stopped job a failing exit code, however cleanly its ranks have ended."""
    if verdict.exit_code or not verdict.stop:
        return verdict
    unsaved = decide(Result.UNSAVED, None, verdict.stop, verdict.aftermath)
    return replace(unsaved, killed=verdict.killed)


def first_cause(causes: Sequence[Cause]) -> Cause | None:
    """Pick the cause to blame. Among equals, the one that the controller heard first wins."""
    first = min(causes, key=_precedence, default=None)
    if first and first.hung:
        # An exception that was being handled all the while is heard last, and explains the hang.
        behind = (replace(c, retry=True) for c in causes if c.unwinding and not c.is_secondary)
        return next(behind, first)
    return first


def judge_failure(causes: Sequence[Cause], exits: Sequence[RankExit], stop: str = "") -> Verdict:
    cause = first_cause(causes)
    # A rank can exit with 0 after an uncaught exception. That is a success if none was cut short.
    clean = {exit.rank for exit in exits if exit.code == 0 and not exit.terminated}
    retracted = len(clean) == len(exits) and all(c.rank in clean and not c.hung for c in causes)
    if cause is None and (failed := [exit for exit in exits if exit.code]):
        rank, host, code = failed[0].rank, failed[0].host, failed[0].code
        cause = Cause(f"The script exited with code {code}", host, rank, exit_code=code)
    if cause is None or retracted:
        return decide(Result.SUCCEEDED)
    aftermath = (
        ""
        if cause.is_secondary or cause.hung or cause.finding
        else _secondary_failures(cause, exits)
    )
    for hang in [c for c in causes if c.hung and cause.unwinding][:1]:
        aftermath = f"Then: {hang.brief}"
    for other in [c for c in causes if c.unwinding and c.headline != cause.headline][:1]:
        aftermath = f"Rank {other.rank} had also raised {other.brief} ({other.place}). {aftermath}"
    own = [c for c in causes if not (c.is_secondary or c.broken or c.hung or c.unwinding)]
    if cause.broken and own:
        aftermath = f"There was also: {own[0].brief} (on {own[0].host}). {aftermath}"
    return decide(Result.FAILED, cause, stop, aftermath.strip())


def judge_stop(
    stop: str, causes: Sequence[Cause], exits: Sequence[RankExit], *, wrote: bool = True
) -> Verdict:
    """Judge a job that was asked to stop before anything had failed.

    `wrote` says whether any host's model or checkpoint folder has changed since.
    """
    # A rank that had finished before the request has saved nothing for it.
    running = [exit for exit in exits if exit.terminated or exit.code]
    if late := [exit for exit in running if exit.killed]:
        ranks = [exit.rank for exit in late if exit.rank != NO_RANK]
        who = name_ranks(ranks).capitalize() if ranks else "The entry point"
        aftermath = f"{who} did not end within stop_grace, and got SIGKILL."
        # The late rank may have been stuck handling an exception since before the request.
        stuck = next((cause for cause in causes if cause.unwinding), None)
        return decide(Result.LATE, stuck, stop, aftermath)
    # A rank may see a peer's death in the moment before it dies of the same SIGTERM.
    excused = {exit.rank for exit in running if exit.code == TERMINATED and exit.terminated}
    # A rank that was left to finish a save is excused too, as it then finds the others gone.
    if any(exit.terminated for exit in running):
        excused |= {exit.rank for exit in running if exit.is_secondary and not exit.terminated}
    if faults := [cause for cause in causes if cause.rank not in excused]:
        return judge_failure(faults, exits, stop)
    if exits and not running:
        return decide(Result.SUCCEEDED)
    if saved := [exit.rank for exit in running if exit.code == 0]:
        aftermath = f"{name_ranks(saved).capitalize()} ended cleanly."
        aftermath += "" if wrote else f"\n{_NOTHING_SAVED}"
        return decide(Result.SAVED, None, stop, aftermath)
    aftermath = "No rank handled SIGTERM. To save, handle it and then exit with code 0."
    if any(exit.had_handler for exit in running):
        aftermath = "The script handled SIGTERM, but did not then exit with code 0."
    for cause in [cause for cause in causes if cause.unwinding][:1]:
        aftermath += f" Rank {cause.rank} was handling {cause.brief} ({cause.place})."
    aftermath = aftermath if exits else "The script was not running."
    return decide(Result.UNSAVED, None, stop, aftermath)


def in_stage(verdict: Verdict, stage: str) -> Verdict:
    """Reword the verdict of a launch that is not the training, such as the preflight."""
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


def summary(verdict: "Verdict | StoredVerdict", attempt: str = "") -> str:
    """Say what happened, where, and what to do. The log and the report both show this."""
    cause = verdict.cause
    stopped = f"The job was stopped ({verdict.stop})." if verdict.stop else ""
    killed = [f"Killed {process}." for process in verdict.killed[:_MOST_KILLED]]
    if verdict.killed[_MOST_KILLED:]:
        killed.append("Killed more, which their hosts' logs name.")
    if cause is None:
        lead = stopped or ("The script succeeded, but left processes behind." if killed else "")
        return "\n".join(filter(None, (lead, *map(_indent, (verdict.aftermath, *killed)))))
    located = _where(cause) + (f" ({attempt})" if attempt else "")
    notes = (located, stopped, cause.advice, verdict.aftermath, *killed)
    return "\n".join((cause.headline, *(_indent(note) for note in notes if note)))


def reason(verdict: Verdict, attempt: str = "", attempts: Sequence[Verdict] = ()) -> str:
    """Give the whole message: the summary, a line for each attempt, and the detail."""
    causes = [one.cause for one in attempts if one.cause] if len(attempts) > 1 else []
    history = "\n".join(
        f"Attempt {number}: {one_line(cause)}" for number, cause in enumerate(causes, start=1)
    )
    detail = verdict.cause.detail if verdict.cause else ""
    lead = summary(verdict, attempt) or SUCCEEDED
    return "\n\n".join(filter(None, (lead, history, detail))) + "\n"


def stall_warning(cause: Cause, level: Stall, *, may_end: bool) -> str:
    if level == Stall.BUSY:
        outlook = "The job runs on, as a rank is busy and may be working."
    elif may_end:
        outlook = "The job runs on for now, as hang_timeout has not ended it."
    else:
        outlook = "The job runs on. To end a job that hangs, set hang_timeout."
    return reason(Verdict(cause=cause)) + outlook


def state_after(verdict: "Verdict | StoredVerdict") -> str:
    """Give the word that `status` and the last event have for a job's end."""
    if verdict.completed:
        return "succeeded"
    return "stopped" if verdict.stop and not verdict.cause else "failed"


def one_line(cause: "Cause | StoredCause") -> str:
    return f"{first_line(cause.headline)} ({_where(cause)})"


def _precedence(cause: Cause) -> tuple[bool, ...]:
    return not cause.broken, cause.is_secondary, cause.is_secondary and not cause.on_device


def _secondary_failures(cause: Cause, exits: Sequence[RankExit]) -> str:
    secondary = [exit for exit in exits if exit.is_secondary and exit.rank != cause.rank]
    culprit = cause.host if cause.rank is None else f"rank {cause.rank}"
    notes = []
    if waiting := [exit.rank for exit in secondary if exit.timed_out]:
        notes.append(f"{name_ranks(waiting).capitalize()} timed out waiting for {culprit}.")
    if count := len(secondary) - len(waiting):
        ranks, they = ("rank", "it") if count == 1 else ("ranks", "they")
        notes.append(f"{count} other {ranks} failed afterwards because {they} lost {culprit}.")
    return " ".join(notes)


def _where(cause: "Cause | StoredCause") -> str:
    host = f"on {clip(cause.host, 80)}"
    who = host if cause.rank is None else f"rank {cause.rank} {host}"
    when = f"at step {cause.step}"
    is_news = cause.step and when not in cause.headline
    return ", ".join(filter(None, (who, cause.place, when if is_news else "")))


def _indent(text: str) -> str:
    return textwrap.indent(text, "  ")
