"""Decides what a plan's ranks import ahead: as preloads, in a fork server, and as ready ranks."""

from dataclasses import replace

from trainlaunch.probe.as_main import PRELOAD_VARIABLE
from trainlaunch.runners.plan import Plan, Request, Variable


def warmed(plan: Plan, request: Request) -> Plan:
    """Add warm starts to the plan as far as the settings ask, with a warning for what can't be."""
    settings, runner = request.job.settings, plan.abilities
    obstacle = ""
    if not settings.probe:
        obstacle = "probe=false loads nothing of ours into the script"
    elif not runner.gets_ready:
        obstacle = runner.starts_cold
    elif request.entry.python_args is None:
        obstacle = "the entry point is not Python"
    if settings.preloads and obstacle:
        plan = _warned(plan, f"preload has no effect: {obstacle}.")
    elif settings.preloads:
        names = Variable(" ".join(settings.preloads), "the preload setting")
        plan = replace(plan, env={**plan.env, PRELOAD_VARIABLE: names})
    if not settings.warm_start:
        return plan
    why = obstacle or runner.starts_cold
    gets_ready = not obstacle and settings.max_restarts > 0 and bool(settings.preload)
    plan = replace(plan, warm=not why, gets_ready=gets_ready)
    if why and gets_ready:
        why = f"under the {plan.runner} runner, only restarts are warm"
    return _warned(plan, f"Starting cold: {why}.") if why else plan


def _warned(plan: Plan, warning: str) -> Plan:
    return replace(plan, warnings=(*plan.warnings, warning))
