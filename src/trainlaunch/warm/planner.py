"""Decides whether a plan's ranks may be forked."""

from dataclasses import replace

from trainlaunch.runners.plan import Plan, Request


def warmed(plan: Plan, request: Request) -> Plan:
    if not request.job.settings.warm_start:
        return plan
    why = plan.abilities.starts_cold
    if not why and request.entry.python_args is None:
        why = "the entry point is not Python"
    if why:
        return replace(plan, warnings=(*plan.warnings, f"Starting cold: {why}."))
    return replace(plan, warm=True)
