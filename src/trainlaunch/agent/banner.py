"""What we say before a launch."""

import logging
import shlex

from trainlaunch import __version__
from trainlaunch.job.job import Job
from trainlaunch.runners.plan import Plan

log = logging.getLogger("trainlaunch")


def announce(job: Job, plan: Plan) -> None:
    hosts = len(job.peers)
    ranks = plan.world_size if plan.abilities.shares_fate else hosts
    each, uneven = divmod(ranks, hosts)
    shape = f"{ranks} ranks on {hosts} hosts" if uneven else f"{hosts} x {each} (hosts x ranks)"
    log.info(
        "Job %s on %s (%s), trainlaunch %s\n"
        "  runner:  %s, because %s\n  shape:   %s\n  command: %s",
        *(job.name or "(unnamed)", job.host, job.instance_type, __version__),
        *(plan.runner, plan.why, shape, shlex.join(plan.script)),
    )
    for warning in (*job.warnings, *plan.warnings):
        log.warning("%s", warning)
    if log.isEnabledFor(logging.DEBUG):
        variables = sorted(plan.environment(job.environ).items())
        log.debug("Engine: %s", shlex.join(plan.engine))
        log.debug("Environment:\n%s", "\n".join(f"  {name}={value}" for name, value in variables))
