"""`trainlaunch train`: the container's entrypoint."""

import argparse
import logging
import os
from functools import partial
from typing import NoReturn

from trainlaunch.cli.supervising import supervise
from trainlaunch.job.job import Job
from trainlaunch.job.paths import Paths
from trainlaunch.job.reading import read_job
from trainlaunch.job.secrets import Redactor
from trainlaunch.planning import choose_runner
from trainlaunch.process.console import Console
from trainlaunch.process.keepers import Keepers, keepers_address
from trainlaunch.runners.torchrun import ranks_per_host
from trainlaunch.supervisor.head_start import HeadStart
from trainlaunch.supervisor.outcome import Outcome, OutputFiles


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Settings are hyperparameters named sagemaker_trainlaunch_NAME."


def main(_: argparse.Namespace) -> NoReturn:
    supervise(_run, lambda: OutputFiles(Paths.from_environ(os.environ)))


async def _run(console: Console, redact: Redactor, outcome: Outcome) -> int:
    job = read_job(Paths.from_environ(os.environ), redact)
    logging.getLogger("trainlaunch").setLevel(min(job.log_level, logging.ERROR))
    _set_up_output(console, job)
    keepers = Keepers(keepers_address(job.placement.local_run, job.hosts.index(job.host)), console)
    await keepers.open()
    head_start = HeadStart(job, keepers)
    await head_start.guess()
    # The rest of the supervisor is imported only now, while the launcher imports torch.
    from trainlaunch.supervisor.loop import Supervisor
    from trainlaunch.supervisor.prepare import prepare

    plans = partial(prepare, job, head_start, redact)
    return await Supervisor(job, plans, head_start, console, redact, outcome).run()


def _set_up_output(console: Console, job: Job) -> None:
    console.log_bars = job.settings.log_bars
    # On a terminal, the bars of several ranks would draw over each other, or over their prefixes.
    if job.placement.terminals and not job.settings.log_prefix and _has_one_rank(job):
        console.terminals, console.window = job.placement.terminals, job.placement.window


def _has_one_rank(job: Job) -> bool:
    return not choose_runner(job)[0].is_distributed or ranks_per_host(job) == 1
