"""The process runner starts the script once on each host."""

from trainlaunch.job.settings import Settings
from trainlaunch.runners.environment import keep_recorder, script_environment
from trainlaunch.runners.plan import PRIVATE, Plan, Request

_RANK = f"{PRIVATE}RANK"


def ties_hosts(settings: Settings) -> bool:
    """A host by itself cannot tell whether it waits for another, nor restart without the others."""
    return bool(settings.hang_timeout or settings.check_order or settings.max_restarts)


def plan(request: Request) -> Plan:
    env = script_environment(request)
    if (request.job.settings.processes_per_host or 1) > 1:
        env.warnings.append(
            "processes_per_host has no effect: the process runner starts one process a host. "
            "Set runner=torchrun to start more."
        )
    if request.job.settings.probe and ties_hosts(request.job.settings):
        keep_recorder(env)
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
