"""What the supervisor says in the log: its banner, and the coordinator's news."""

import logging
import shlex
from dataclasses import replace

from trainlaunch import __version__
from trainlaunch.coordinator.events import (
    AwaitingExit,
    AwaitingJoin,
    FailedElsewhere,
    HostConfig,
    Order,
    Restarting,
)
from trainlaunch.coordinator.messages import Begin, RendezvousWarning, StallFound, StallOver, Stop
from trainlaunch.coordinator.phases import RESET, SHARE, Phase
from trainlaunch.diagnose.verdict import one_line, stall_warning, summary
from trainlaunch.diagnose.wording import duration, name_hosts
from trainlaunch.job.job import Job
from trainlaunch.job.secrets import MASKED
from trainlaunch.job.settings import Settings
from trainlaunch.runners.plan import Plan

log = logging.getLogger("trainlaunch")

# JOIN and PREPARE come before the first launch, which therefore begins with this phase.
_FIRST_RESET = 2


def log_banner(job: Job, plan: Plan) -> None:
    hosts, ranks = len(plan.hosts), plan.world_size
    if not plan.abilities.is_distributed:  # Such a plan knows only this host's one process.
        hosts = ranks = len(job.peers)
    each, uneven = divmod(ranks, hosts)
    shape = f"{ranks} ranks on {hosts} hosts" if uneven else f"{hosts} x {each} (hosts x ranks)"
    if job.paths.is_sagemakers:
        host = f"{job.host} ({job.instance_type})"
        first = f"  runner:  {plan.runner}, because {plan.why}"
    else:
        host, first = job.host, f"  records: {job.paths.base}"
    log.info(
        "Job %s on %s, trainlaunch %s\n%s\n  shape:   %s\n  command: %s",
        *(job.name or "(unnamed)", host, __version__, first, shape, shlex.join(plan.script)),
    )
    for warning in (*job.warnings, *plan.warnings):
        log.warning("%s", warning)
    if log.isEnabledFor(logging.DEBUG):
        variables = sorted(plan.environment(job.environ).items())
        log.debug("Launcher: %s", shlex.join(plan.launcher))
        log.debug("Environment:\n%s", "\n".join(f"  {name}={value}" for name, value in variables))


def log_order(order: Order, config: HostConfig) -> None:
    settings = config.settings
    match order:
        case AwaitingJoin(hosts) if config.is_leader:
            log.info("Waiting for %s to join.", name_hosts(hosts))
        case AwaitingJoin():
            log.info("Waiting for the leader, %s.", config.leader)
        case Begin(phase, verdict):
            log.debug("Phase %d: %s.", phase.number, phase.name)
            if phase.name == RESET and phase.attempt == 1:
                _log_stage(phase)
            elif phase.name == SHARE and verdict.cause:
                failure = one_line(verdict.cause)
                log.info("Sharing the checkpoints after this failure: %s", failure, extra=MASKED)
        case Stop(by):
            log.info("Stopping (%s).", by)
        case FailedElsewhere(cause):
            log.warning("Another host has failed: %s", one_line(cause), extra=MASKED)
        case StallFound(_, level, cause):
            cause = cause if config.judges else replace(cause, detail="")
            text = stall_warning(cause, level, may_end=bool(settings.hang_timeout))
            log.warning("%s", text, extra=MASKED)
        case StallOver(_, seconds):
            log.info("The job has recovered: progress has resumed after %s.", duration(seconds))
        case Restarting(verdict, phase):
            text = summary(verdict, name_attempt(phase, settings))
            more = " The script also gets restart_args." if settings.restart_args else ""
            log.warning("%s\n  Restarting all ranks.%s", text, more, extra=MASKED)
        case RendezvousWarning(text, is_final):
            outlook = "" if is_final else " This ends nothing, as a rank may only be late."
            log.warning("%s%s", text, outlook)
        case AwaitingExit():
            log.info("Waiting for the other hosts, as local mode stops all when one exits.")


def _log_stage(phase: Phase) -> None:
    if phase.outline and phase.is_before_training:
        log.info("Starting the %s.", phase.outline.stage)
    elif phase.number > _FIRST_RESET:
        log.info("Starting the script.")


def name_attempt(phase: Phase, settings: Settings) -> str:
    counts = settings.max_restarts and phase.is_training
    return f"attempt {phase.attempt} of {settings.max_restarts + 1}" if counts else ""
