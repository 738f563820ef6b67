"""Decides how a step of the job ended, and its exit code, from what every host reported."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from trainlaunch.diagnose.cause import NO_RANK, Cause, RankExit, StepRange
from trainlaunch.diagnose.wording import name_ranks

TERMINATED = 128 + signal.SIGTERM
KILLED = 128 + signal.SIGKILL
_NOTHING_SAVED = (
    "Warning: no file in the model or checkpoint folder changed after the stop. If the script "
    "meant to save, check where it writes."
)


@dataclass(frozen=True)
class Verdict:
    """How a step, an attempt or the job has ended."""

    exit_code: int = 0
    cause: Cause | None = None
    # Who asked the job to stop, as "SIGTERM on algo-1"; and how the stop went.
    stop: str = ""
    aftermath: str = ""
    # The processes that we killed, each with the files that it had open for writing.
    killed: tuple[str, ...] = ()
    # Of a launch whose steps were counted.
    step_range: StepRange | None = None

    @property
    def completed(self) -> bool:
        return self.exit_code == 0 and not self.stop


class Result(Enum):
    SUCCEEDED = auto()
    FAILED = auto()
    # After a stop: a rank ended cleanly, none did, or one outlasted the grace.
    SAVED = auto()
    UNSAVED = auto()
    LATE = auto()


def decide(
    result: Result, cause: Cause | None = None, stop: str = "", aftermath: str = ""
) -> Verdict:
    """Every exit code comes from here."""
    code = {
        Result.SUCCEEDED: 0,
        Result.FAILED: (cause and cause.exit_code) or 1,
        Result.SAVED: 0,
        Result.UNSAVED: TERMINATED,
        Result.LATE: KILLED,
    }[result]
    return Verdict(code, cause, stop, aftermath)


def as_unfinished(verdict: Verdict) -> Verdict:
    """For where a stop is no success, however cleanly the ranks have ended."""
    if verdict.exit_code or not verdict.stop:
        return verdict
    unsaved = decide(Result.UNSAVED, None, verdict.stop, verdict.aftermath)
    return replace(unsaved, killed=verdict.killed)


def first_cause(causes: Sequence[Cause]) -> Cause | None:
    """Causes come in the order that the leader heard them, so no clock is trusted."""
    first = min(causes, key=_precedence, default=None)
    if first and first.hung:
        # An exception that was being handled all the while is heard last, and explains the hang.
        behind = (replace(c, retry=True) for c in causes if c.unwinding and not c.is_secondary)
        return next(behind, first)
    return first


def _precedence(cause: Cause) -> tuple[bool, ...]:
    return not cause.broken, cause.is_secondary, cause.is_secondary and not cause.on_device


def judge_failure(causes: Sequence[Cause], exits: Sequence[RankExit], stop: str = "") -> Verdict:
    cause = first_cause(causes)
    # A rank can exit with 0 after an uncaught exception. That counts, if no rank was cut short.
    clean = {exit.rank for exit in exits if exit.code == 0 and not exit.terminated}
    retracted = len(clean) == len(exits) and all(c.rank in clean and not c.hung for c in causes)
    if cause is None and (failed := [exit for exit in exits if exit.code]):
        rank, host, code = failed[0].rank, failed[0].host, failed[0].code
        cause = Cause(f"The script exited with code {code}", host, rank, exit_code=code)
    if cause is None or retracted:
        return decide(Result.SUCCEEDED)
    aftermath = "" if cause.is_secondary or cause.hung or cause.finding else _victims(cause, exits)
    for hang in [c for c in causes if c.hung and cause.unwinding][:1]:
        aftermath = f"Then: {hang.brief}"
    for other in [c for c in causes if c.unwinding and c.headline != cause.headline][:1]:
        aftermath = f"Rank {other.rank} had also raised {other.brief} ({other.place}). {aftermath}"
    own = [c for c in causes if not (c.is_secondary or c.broken or c.hung or c.unwinding)]
    if cause.broken and own:
        aftermath = f"There was also: {own[0].brief} (on {own[0].host}). {aftermath}"
    return decide(Result.FAILED, cause, stop, aftermath.strip())


def _victims(cause: Cause, exits: Sequence[RankExit]) -> str:
    victims = [exit for exit in exits if exit.is_secondary and exit.rank != cause.rank]
    culprit = cause.host if cause.rank is None else f"rank {cause.rank}"
    notes = []
    if waiting := [exit.rank for exit in victims if exit.timed_out]:
        notes.append(f"{name_ranks(waiting).capitalize()} timed out waiting for {culprit}.")
    if count := len(victims) - len(waiting):
        ranks, they = ("rank", "it") if count == 1 else ("ranks", "they")
        notes.append(f"{count} other {ranks} failed afterwards because {they} lost {culprit}.")
    return " ".join(notes)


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
        aftermath = f"{who} did not end within stop_grace, and got SIGKILL. Save faster, or less."
        # It may have been stuck behind an exception since before the request.
        stuck = next((cause for cause in causes if cause.unwinding), None)
        return decide(Result.LATE, stuck, stop, aftermath)
    # A rank may see a peer's death in the moment before it dies of the same SIGTERM.
    excused = {exit.rank for exit in running if exit.code == TERMINATED and exit.terminated}
    # And one that was left to finish a save then finds that the others are gone.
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
