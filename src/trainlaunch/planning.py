"""Puts a host's launches together, from the runner, the stages and the settings."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any

from trainlaunch.hardware.devices import usual_ranks
from trainlaunch.job.arguments import check_fits
from trainlaunch.job.job import Job
from trainlaunch.job.packages import installed_version, release_of
from trainlaunch.job.runner_table import DEFAULT_RUNNER, RUNNERS, SWITCHES, Runner
from trainlaunch.job.settings import Settings
from trainlaunch.probe.as_main import PRELOAD_VARIABLE
from trainlaunch.runners.plan import Hooks, Plan, Planner, Request, Variable
from trainlaunch.runners.process import ties_hosts
from trainlaunch.stages import precompile
from trainlaunch.stages.preflight import planner as preflight


@dataclass(frozen=True)
class Stage:
    """Something that runs before the training, such as the preflight."""

    # From the training's plan and its planner, this makes the launches that come first.
    plans: Callable[[Request, Plan, Planner], list[Plan]]
    # A launch may run a program of ours. This says what a failure's reason calls it, by launch.
    programs: Mapping[str, str] = field(default_factory=dict)
    replaces_training: Callable[[Request, Plan], bool] = lambda *_: False
    hooks: Callable[[Plan], Hooks] = lambda _: Hooks()
    warnings: Callable[[Request], tuple[str, ...]] = lambda _: ()


# The stages run in this order.
STAGES = (
    Stage(preflight.plans, preflight.PROGRAMS),
    Stage(
        precompile.plans,
        precompile.PROGRAMS,
        replaces_training=precompile.only_compiles,
        hooks=precompile.hooks,
        warnings=precompile.warnings,
    ),
)


def choose_runner(job: Job) -> tuple[Runner, str]:
    """Return the runner, and why."""
    chosen = [(name, f"sagemaker_{key} is on") for key, name in SWITCHES if job.platform.get(key)]
    if job.settings.runner:
        chosen.insert(0, (job.settings.runner, f"the runner setting is {job.settings.runner}"))
    if not chosen:
        return DEFAULT_RUNNER, "no distribution is set"
    runner, why = RUNNERS[chosen[0][0]], chosen[0][1]
    if runner.is_distributed and not job.in_distribution:
        return DEFAULT_RUNNER, "this host's instance group is not distributed"
    if runner.on_neuron and job.devices.neuron_cores:
        return RUNNERS[runner.on_neuron], f"{why}, and there are NeuronCores {job.devices.origin}"
    return runner, why


def shares_fate(runner: Runner, settings: Settings) -> bool:
    """Say whether the hosts start, halt, restart and end together."""
    return runner.is_distributed or ties_hosts(settings)


def make_plans(request: Request) -> tuple[Plan, ...]:
    """Plan this host's launches, in order. Each ends on all hosts before the next begins."""
    runner, why = choose_runner(request.job)
    planner: Planner = _module(runner.planner).plan
    return with_stages(request, planner, replace(planner(request), why=why))


def with_stages(request: Request, planner: Planner, training: Plan) -> tuple[Plan, ...]:
    """Put the stages' launches before the training, and apply the settings to the training."""
    job, settings = request.job, request.job.settings
    plans = [plan for stage in STAGES for plan in stage.plans(request, training, planner)]
    if not any(stage.replaces_training(request, training) for stage in STAGES):
        warnings = [warning for stage in STAGES for warning in stage.warnings(request)]
        if settings.restart_args and not settings.max_restarts:
            warnings.append("restart_args has no effect, as max_restarts is 0.")
        training = replace(
            training,
            warnings=(*training.warnings, *warnings),
            world_size=_world_size(training, job),
            watched=shares_fate(training.abilities, settings),
            checks_order=settings.check_order,
        )
        plans.append(_warmed(training, request))
    given = {f"sagemaker_{key}": value for key, value in job.platform.items()}
    for plan in plans:
        script = (*plan.script, *job.settings.restart_args)
        check_fits(script, plan.environment(job.environ), {**job.hyperparameters, **given})
    return tuple(plans)


def _world_size(plan: Plan, job: Job) -> int:
    """Under torchrun each host counts its own devices, and instance groups may differ in them."""
    counted = job.settings.processes_per_host or job.platform.get("mpi_num_of_processes_per_host")
    if counted or not plan.abilities.counts_by_host:
        return plan.world_size
    own = job.instance_types.get(job.host)
    types = (job.instance_types.get(host) for host in plan.hosts)
    return sum(usual_ranks(kind) if kind and kind != own else plan.local_ranks for kind in types)


def program_of(plan: Plan) -> str | None:
    """Say what to call a plan's program. None means that it is the user's script."""
    return next((s.programs[plan.stage] for s in STAGES if plan.stage in s.programs), None)


def survey(job: Job) -> dict[str, str]:
    """Planning starts no process, so the runner finds out here what it needs one for."""
    runner, _ = choose_runner(job)
    return dict(_module(runner.hooks).survey(job)) if runner.hooks else {}


def hooks_of(plan: Plan) -> Hooks:
    own = plan.abilities.hooks
    hooks: Hooks = _module(own).hooks(plan) if own else Hooks()
    for stage in STAGES:
        hooks = stage.hooks(plan).around(hooks)
    return hooks


def _module(name: str) -> Any:
    """Only the chosen runner is imported, as every import delays the job's start."""
    return import_module(f"trainlaunch.runners.{name}")


def unmet_prerequisites(plan: Plan, environ: Mapping[str, str]) -> list[str]:
    """Return a message for each piece of software that the plan needs and this host lacks."""
    path = environ.get("PATH")
    programs = [
        item for item in plan.required_programs.items() if not shutil.which(item[0], path=path)
    ]
    packages = [item for item in plan.required_packages.items() if not installed_version(item[0])]
    return [
        f"The {plan.runner} runner needs {name}, which is not installed. To get it: {remedy}."
        for name, remedy in programs + packages
    ] + list(_wrong_releases(plan))


def _wrong_releases(plan: Plan) -> Iterator[str]:
    for name, wanted in plan.required_releases.items():
        version = installed_version(name) or ""
        release = release_of(version)
        if release and not wanted.first <= release <= (wanted.last or release):
            end = "to {}.{}".format(*wanted.last) if wanted.last else "and later"
            yield (
                f"{name} {version} cannot serve {wanted.purpose}. Versions "
                f"{wanted.first[0]}.{wanted.first[1]} {end} can: {wanted.remedy}."
            )


def _warmed(plan: Plan, request: Request) -> Plan:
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
