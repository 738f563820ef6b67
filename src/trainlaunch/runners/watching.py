"""Decides whether a plan's ranks are watched for hangs, checked for order, and restarted."""

from dataclasses import replace

from trainlaunch.job.job import Job
from trainlaunch.job.settings import Settings
from trainlaunch.runners.plan import Plan


def wants_watch(settings: Settings) -> bool:
    return bool(settings.check_order or needing_one_world(settings))


def needing_one_world(settings: Settings) -> list[str]:
    """A host by itself cannot tell whether it waits for another, nor restart without the others."""
    return [name for name in ("hang_timeout", "max_restarts") if getattr(settings, name)]


def watched(plan: Plan, job: Job) -> Plan:
    shares_fate, warnings = plan.abilities.shares_fate, plan.warnings
    if job.settings.restart_args and not job.settings.max_restarts:
        warnings += ("restart_args has no effect, as max_restarts is 0.",)
    if not (shares_fate or wants_watch(job.settings)):
        return replace(plan, warnings=warnings)
    if not shares_fate and len(job.peers) > 1 and (names := needing_one_world(job.settings)):
        warnings += (
            f"Under the {plan.runner} runner, {' and '.join(names)} will take effect only once the "
            "script's ranks on all hosts show one process group.",
        )
    return replace(plan, watched=True, checks_order=job.settings.check_order, warnings=warnings)
