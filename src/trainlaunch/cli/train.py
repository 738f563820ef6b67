"""`trainlaunch train`: the container's entrypoint."""

import argparse
import asyncio
import logging
import os
from collections.abc import Coroutine
from typing import Any, NoReturn

from trainlaunch.agent.head_start import HeadStart
from trainlaunch.agent.outcome import Outcome, log_outcome
from trainlaunch.diagnose.failure import cause_of_error
from trainlaunch.diagnose.verdict import Verdict
from trainlaunch.job.job import Job
from trainlaunch.job.paths import Paths
from trainlaunch.job.reading import read_job
from trainlaunch.job.secrets import Redactor
from trainlaunch.job.settings import Settings
from trainlaunch.planning import choose_runner
from trainlaunch.process.inherited import outlast_log_readers
from trainlaunch.process.output import Console
from trainlaunch.runners.torchrun import ranks_per_host


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Settings are hyperparameters named sagemaker_trainlaunch_NAME."


def main(_: argparse.Namespace) -> NoReturn:
    code = 1
    try:
        redact = Redactor()
        console = Console(redact)
        code = _train(console, redact)
    finally:
        # A download that a stop cut short still has threads, which Python would wait for.
        os._exit(code)


def _train(console: Console, redact: Redactor) -> int:
    paths = Paths.from_environ(os.environ)
    outcome = Outcome(paths)
    try:
        job = read_job(paths, redact)
        logging.getLogger("trainlaunch").setLevel(min(job.log_level, logging.ERROR))
        _set_up_output(console, job)
        return _supervise(_run(job, console, redact, outcome))
    except BaseException as error:
        cause = cause_of_error(error, "").cleaned(redact)
        text = "\n".join(filter(None, (cause.headline, cause.advice, cause.detail)))
        outcome.write(Verdict(cause.exit_code), f"{text}\n")
        log_outcome(Verdict(cause.exit_code), text)
        console.deliver(Settings().stop_grace)
        outlast_log_readers(Settings().stop_grace)
        return cause.exit_code


def _set_up_output(console: Console, job: Job) -> None:
    console.log_bars = job.settings.log_bars
    # Several ranks would draw over each other, and a bar over its prefix.
    if job.placement.terminals and not job.settings.log_prefix and _has_one_rank(job):
        console.terminals, console.window = job.placement.terminals, job.placement.window


def _has_one_rank(job: Job) -> bool:
    return not choose_runner(job)[0].shares_fate or ranks_per_host(job) == 1


async def _run(job: Job, console: Console, redact: Redactor, outcome: Outcome) -> int:
    head_start = HeadStart(job, console)
    await head_start.open()
    from trainlaunch.agent.agent import Agent  # Only now, while torch is imported too.

    return await Agent(job, console, redact, outcome, head_start).run()


def _supervise(work: Coroutine[Any, Any, int]) -> int:
    # Not `asyncio.run`: closing the loop would let a late signal change the exit code.
    loop = asyncio.new_event_loop()
    ended: asyncio.Future[int] = loop.create_future()

    def fail(_: object, event: dict[str, Any]) -> None:
        # By default asyncio logs a failed callback and goes on, and the job would hang.
        if "handle" in event and not ended.done():
            ended.set_exception(event["exception"])

    loop.set_exception_handler(fail)
    running = loop.create_task(work)
    running.add_done_callback(lambda _: ended.set_result(running.result()))
    return loop.run_until_complete(ended)
