"""The process runner: the script, once on each host."""

from dataclasses import replace

from trainlaunch.job.job import Job
from trainlaunch.job.settings import Settings
from trainlaunch.runners.environment import keep_recorder, script_environment
from trainlaunch.runners.plan import PRIVATE, Plan, Request


# JOINED: Decides whether a plan's ranks are watched for hangs, checked for order, and restarted.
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


_RANK = f"{PRIVATE}RANK"


def plan(request: Request) -> Plan:
    env = script_environment(request)
    if (request.job.settings.processes_per_host or 1) > 1:
        env.warnings.append(
            "processes_per_host has no effect: the process runner starts one process a host. "
            "Set runner=torchrun to start more."
        )
    if request.job.settings.probe and wants_watch(request.job.settings):
        keep_recorder(env, request.job.torch_version)
    return Plan(
        runner="process",
        hosts=(request.job.host,),
        local_ranks=1,
        world_size=1,
        script=request.script,
        cwd=request.code,
        env=env.variables,
        # The script gets no rank, but messages call it by its host's place in the job.
        launcher_env={_RANK: str(request.job.hosts.index(request.job.host))},
        rank_variable=_RANK,
        warnings=tuple(env.warnings),
    )
