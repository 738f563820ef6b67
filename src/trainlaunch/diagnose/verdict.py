"""Decides how a step of the job ended, from what every host reported."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass

from trainlaunch.diagnose.cause import Cause, RankExit
from trainlaunch.diagnose.wording import name_ranks

TERMINATED = 128 + signal.SIGTERM
KILLED = 128 + signal.SIGKILL


@dataclass(frozen=True)
class Verdict:
    exit_code: int = 0
    cause: Cause | None = None
    # Who asked the job to stop, as "SIGTERM on algo-1"; and how the stop went.
    stop: str = ""
    aftermath: str = ""

    @property
    def completed(self) -> bool:
        return self.exit_code == 0 and not self.stop


def first_cause(causes: Sequence[Cause]) -> Cause | None:
    """Causes come in the order that the leader heard them, so no clock is trusted."""
    return min(causes, key=lambda cause: cause.echo, default=None)


def judge_failure(causes: Sequence[Cause], exits: Sequence[RankExit], stop: str = "") -> Verdict:
    cause = first_cause(causes)
    if cause is None:
        return Verdict()
    victims = sum(exit.echo and exit.rank != cause.rank for exit in exits)
    culprit = cause.host if cause.rank is None else f"rank {cause.rank}"
    aftermath = ""
    if victims and not (cause.echo or cause.hung):
        ranks, they = ("rank", "it") if victims == 1 else ("ranks", "they")
        aftermath = f"{victims} other {ranks} failed afterwards because {they} lost {culprit}."
    return Verdict(cause.exit_code or 1, cause, stop, aftermath)


def judge_stop(stop: str, causes: Sequence[Cause], exits: Sequence[RankExit]) -> Verdict:
    """Judge a job that was asked to stop before anything had failed."""
    # A rank that had finished before the request has saved nothing for it.
    running = [exit for exit in exits if exit.terminated or exit.code]
    if late := [exit for exit in running if exit.killed]:
        aftermath = (
            f"{name_ranks([exit.rank for exit in late]).capitalize()} did not end within "
            "stop_grace, and got SIGKILL. Save faster, or less."
        )
        return Verdict(KILLED, None, stop, aftermath)
    # A rank may see a peer's death in the moment before it dies of the same SIGTERM.
    excused = {exit.rank for exit in running if exit.code == TERMINATED and exit.terminated}
    if faults := [cause for cause in causes if cause.rank not in excused]:
        return judge_failure(faults, exits, stop)
    if exits and not running:
        return Verdict()
    if saved := [exit.rank for exit in running if exit.code == 0]:
        return Verdict(0, None, stop, f"{name_ranks(saved).capitalize()} ended cleanly.")
    aftermath = "No rank handled SIGTERM. To save, handle it and then exit with code 0."
    return Verdict(TERMINATED, None, stop, aftermath if exits else "The script was not running.")
