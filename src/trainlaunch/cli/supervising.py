"""The life of a supervisor's process, for `train` and `torchrun`."""

import asyncio
import os
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

from trainlaunch.diagnose.verdict import Result, Verdict, decide
from trainlaunch.job.secrets import Redactor
from trainlaunch.job.settings import Settings
from trainlaunch.process.console import Console
from trainlaunch.process.inherited import outlast_log_readers
from trainlaunch.supervisor.outcome import Outcome, log_outcome

Running = Coroutine[Any, Any, int]


def supervise(
    run: Callable[[Console, Redactor, Outcome], Running], make_outcome: Callable[[], Outcome]
) -> NoReturn:
    code = 1
    try:
        redact = Redactor()
        console = Console(redact)
        outcome = make_outcome()
        try:
            code = _complete(run(console, redact, outcome))
        except BaseException as error:
            from trainlaunch.diagnose.failure import cause_of_error

            cause = cause_of_error(error, "").cleaned(redact)
            text = "\n".join(filter(None, (cause.headline, cause.advice, cause.detail)))
            code = end_early(decide(Result.FAILED, cause), text, console, outcome)
    finally:
        # A download that a stop cut short still has threads, which Python would wait for.
        os._exit(code)


def end_early(verdict: Verdict, text: str, console: Console, outcome: Outcome) -> int:
    """End a job that has no Supervisor yet, or whose Supervisor has raised."""
    outcome.write(verdict, f"{text}\n")
    log_outcome(verdict, text)
    console.deliver(Settings().stop_grace)
    outlast_log_readers(Settings().stop_grace)
    return verdict.exit_code


def _complete(work: Running) -> int:
    # `asyncio.run` would close the loop, and a late signal could then change the exit code.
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
