"""What we say before a launch."""

import logging
import shlex

from trainlaunch import __version__
from trainlaunch.job.job import Job
from trainlaunch.runners.plan import Plan

log = logging.getLogger("trainlaunch")


def announce(job: Job, plan: Plan) -> None:
    hosts = len(job.hosts if job.gathering else job.peers)
    ranks = plan.world_size if plan.abilities.shares_fate else hosts
    each, uneven = divmod(ranks, hosts)
    shape = f"{ranks} ranks on {hosts} hosts" if uneven else f"{hosts} x {each} (hosts x ranks)"
    if job.gathering:
        host, first = job.host, f"  records: {job.paths.base}"
    else:
        host = f"{job.host} ({job.instance_type})"
        first = f"  runner:  {plan.runner}, because {plan.why}"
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
