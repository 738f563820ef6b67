"""Puts a host's launches together, from the runner, the stages and the settings."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any

from trainlaunch.job.arguments import check_fits
from trainlaunch.job.instance_types import usual_ranks
from trainlaunch.job.job import Job
from trainlaunch.job.packages import installed_version, release_of
from trainlaunch.job.runner_table import DEFAULT_RUNNER, RUNNERS, SWITCHES, Runner
from trainlaunch.restart.warm.planner import warmed
from trainlaunch.runners.dropin import as_given
from trainlaunch.runners.plan import Hooks, Plan, Planner, Request
from trainlaunch.runners.process import watched
from trainlaunch.stages.precompile import output_rollback
from trainlaunch.stages.precompile import planner as precompile
from trainlaunch.stages.preflight import planner as preflight


# JOINED: The type behind which every stage stands.
@dataclass(frozen=True)
class Stage:
    # Given the training's plan and the job's runner: the launches to come first.
    plans: Callable[[Request, Plan, Planner], list[Plan]]
    # By launch, for those that do not run the user's script: what a reason calls their program.
    programs: Mapping[str, str] = field(default_factory=dict)
    # Whether its launches are all that the job is to do.
    replaces_training: Callable[[Request, Plan], bool] = lambda *_: False
    hooks: Callable[[Plan], Hooks] = lambda _: Hooks()
    # What to say beside the training's plan.
    warnings: Callable[[Request], tuple[str, ...]] = lambda _: ()


# JOINED: The stages, in the order in which they run.
STAGES = (
    Stage(preflight.plans, preflight.PROGRAMS),
    Stage(
        precompile.plans,
        precompile.PROGRAMS,
        replaces_training=precompile.only_compiles,
        hooks=output_rollback.hooks,
        warnings=precompile.warnings,
    ),
)


def choose_runner(job: Job) -> tuple[Runner, str]:
    """Return the runner, and why."""
    if job.gathering:
        return RUNNERS["torchrun"], "the command line is torchrun's"
    chosen = [(name, f"sagemaker_{key} is on") for key, name in SWITCHES if job.platform.get(key)]
    if job.settings.runner:
        chosen.insert(0, (job.settings.runner, f"the runner setting is {job.settings.runner}"))
    if not chosen:
        return DEFAULT_RUNNER, "no distribution is set"
    runner, why = RUNNERS[chosen[0][0]], chosen[0][1]
    if runner.shares_fate and not job.in_distribution:
        return DEFAULT_RUNNER, "this host's instance group is not distributed"
    if runner.on_neuron and job.devices.neuron_cores:
        return RUNNERS[runner.on_neuron], f"{why}, and there are NeuronCores {job.devices.origin}"
    return runner, why


def make_plans(request: Request) -> tuple[Plan, ...]:
    """Plan this host's launches, in order. Each ends on all hosts before the next begins."""
    job = request.job
    runner, why = choose_runner(job)
    planner: Planner = _module(runner.planner).plan
    training = replace(planner(request), why=why)
    plans = [plan for stage in STAGES for plan in stage.plans(request, training, planner)]
    if not any(stage.replaces_training(request, training) for stage in STAGES):
        warnings = [warning for stage in STAGES for warning in stage.warnings(request)]
        training = replace(
            training,
            warnings=(*training.warnings, *warnings),
            world_size=_world_size(training, job),
        )
        if job.gathering:
            training = as_given(training, job, job.gathering)
        plans.append(warmed(watched(training, job), request))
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
    """What to call a plan's program, unless it is the user's script."""
    return next((s.programs[plan.stage] for s in STAGES if plan.stage in s.programs), None)


def survey(job: Job) -> dict[str, str]:
    """Find out what the runner must know, but may not find out itself. This may start processes."""
    runner, _ = choose_runner(job)
    return dict(_module(runner.hooks).survey(job)) if runner.hooks else {}


def hooks_of(plan: Plan) -> Hooks:
    own = plan.abilities.hooks
    hooks: Hooks = _module(own).hooks(plan) if own else Hooks()
    for stage in STAGES:
        hooks = stage.hooks(plan).around(hooks)
    return hooks


def _module(name: str) -> Any:
    """Imported when needed, as `train` is on every job's critical path."""
    return import_module(f"trainlaunch.runners.{name}")


# JOINED: Checks that the software that a plan needs is installed.
def unmet_prerequisites(plan: Plan, environ: Mapping[str, str]) -> list[str]:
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
