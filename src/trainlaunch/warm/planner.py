"""Decides whether a plan's ranks may be forked, and whether they are made ready for a restart."""

from dataclasses import replace

from trainlaunch.runners.plan import Plan, Request


def warmed(plan: Plan, request: Request) -> Plan:
    settings = request.job.settings
    if not settings.warm_start:
        return plan
    if not settings.probe:
        return _cold(plan, "probe=false loads nothing of ours into the script")
    if request.entry.python_args is None:
        return _cold(plan, plan.abilities.starts_cold or "the entry point is not Python")
    why = plan.abilities.starts_cold
    # For torch alone, the template will do.
    is_wanted = settings.max_restarts > 0 and bool(settings.preload or why)
    plan = replace(plan, warm=not why, gets_ready=is_wanted and plan.abilities.gets_ready)
    if why and plan.gets_ready:
        why = f"under the {plan.runner} runner, only restarts are warm"
    return _cold(plan, why) if why else plan


def _cold(plan: Plan, why: str) -> Plan:
    return replace(plan, warnings=(*plan.warnings, f"Starting cold: {why}."))
