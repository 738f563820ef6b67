"""Decides whether a plan's ranks are watched for hangs, checked for order, and restarted."""

from dataclasses import replace

from trainlaunch.job.job import Job
from trainlaunch.runners.plan import Plan

_NEED_A_WATCH = ("hang_timeout", "check_order", "max_restarts")


def watched(plan: Plan, job: Job) -> Plan:
    wanted = [name for name in _NEED_A_WATCH if getattr(job.settings, name)]
    # A host by itself cannot tell whether it waits for another, nor restart without the others.
    if plan.abilities.shares_fate or (wanted and len(job.peers) == 1):
        return replace(plan, watched=True, checks_order=job.settings.check_order)
    warnings = (
        f"{name} has no effect under the {plan.runner} runner on several hosts. "
        "Set runner=torchrun."
        for name in wanted
    )
    return replace(plan, warnings=(*plan.warnings, *warnings))
