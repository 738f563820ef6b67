"""The log's view of the coordinator's orders, and the words of the outcome."""

import logging
from dataclasses import replace

from trainlaunch.coordinator.course import MEET, SHARE, Step
from trainlaunch.coordinator.messages import Begin, StallFound, StallOver, Stop, Unite, Unmet
from trainlaunch.coordinator.orders import (
    AwaitingHosts,
    AwaitingLeader,
    AwaitingNeighbours,
    FailedElsewhere,
    Finish,
    Order,
    Restarting,
    StayedApart,
)
from trainlaunch.diagnose.reason import in_stage, one_line, reason, stall_warning, summary
from trainlaunch.diagnose.restarts import with_leading_cause
from trainlaunch.diagnose.verdict import Verdict
from trainlaunch.diagnose.wording import duration, name_hosts
from trainlaunch.job.secrets import MASKED
from trainlaunch.job.settings import Settings
from trainlaunch.runners.process import needing_one_world

log = logging.getLogger("trainlaunch")

# The number of a job's first MEET.
_FIRST_MEET = 2


def narrate(order: Order, settings: Settings) -> None:
    match order:
        case AwaitingHosts(hosts):
            log.info("Waiting for %s to join.", name_hosts(hosts))
        case AwaitingLeader(host):
            log.info("Waiting for the leader, %s.", host)
        case Begin(step, verdict):
            log.debug("Step %d: %s.", step.number, step.task)
            if step.task == MEET and step.attempt == 1:
                _name_stage(step)
            elif step.task == SHARE and verdict.cause:
                failure = one_line(verdict.cause)
                log.info("Sharing the checkpoints after this failure: %s", failure, extra=MASKED)
        case Stop(by):
            log.info("Stopping (%s).", by)
        case FailedElsewhere(cause):
            log.warning("Another host has failed: %s", one_line(cause), extra=MASKED)
        case StallFound(_, level, cause):
            text = stall_warning(cause, level, may_end=bool(settings.hang_timeout))
            log.warning("%s", text, extra=MASKED)
        case StallOver(_, seconds):
            log.info("The job has recovered: progress has resumed after %s.", duration(seconds))
        case Restarting(verdict, step):
            text = summary(verdict, _attempt(step, settings.max_restarts))
            more = " The script also gets restart_args." if settings.restart_args else ""
            log.warning("%s\n  Restarting all ranks.%s", text, more, extra=MASKED)
        case Unmet(text, is_final):
            outlook = "" if is_final else " This ends nothing, as a rank may only be late."
            log.warning("%s%s", text, outlook)
        case Unite():
            log.info("The ranks of all hosts form one world, so the hosts now end together.")
        case StayedApart() if names := needing_one_world(settings):
            log.warning(
                "%s had no effect: the script's ranks did not show one process group on all hosts.",
                " and ".join(names),
            )
        case AwaitingNeighbours():
            log.info("Waiting for the other hosts, as local mode stops all when one exits.")


def conclusion(finish: Finish, max_restarts: int, *, has_args: bool) -> tuple[Verdict, str]:
    """The job's verdict as the user gets it, and its reason. `has_args` is for `restart_args`."""
    verdict, step = finish.verdict, finish.step
    if step.outline and step.is_before_training:
        verdict = in_stage(verdict, step.outline.stage)
    attempts = (*finish.failed_attempts, verdict)
    if verdict.cause and finish.failed_attempts:
        number, verdict = with_leading_cause(attempts, has_args=has_args)
        step = replace(step, attempt=number)
    return verdict, reason(verdict, _attempt(step, max_restarts), attempts)


def _name_stage(step: Step) -> None:
    if step.outline and step.is_before_training:
        log.info("Starting the %s.", step.outline.stage)
    elif step.number > _FIRST_MEET:
        log.info("Starting the script.")


def _attempt(step: Step, max_restarts: int) -> str:
    counts = max_restarts and step.is_training
    return f"attempt {step.attempt} of {max_restarts + 1}" if counts else ""
