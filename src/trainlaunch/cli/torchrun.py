"""`trainlaunch torchrun`: the same supervision, wherever torchrun is used."""

import argparse
import logging
import os
import shutil
import signal
import socket
import sys
import time
from collections.abc import Sequence
from functools import partial
from typing import NoReturn

from trainlaunch.cli.supervising import end_early, supervise
from trainlaunch.diagnose.cause import Failure
from trainlaunch.diagnose.verdict import Result, decide, judge_stop, summary
from trainlaunch.job.placement import Placement, with_terminal
from trainlaunch.job.secrets import Redactor
from trainlaunch.job.settings import read_settings
from trainlaunch.probe import bootstrap
from trainlaunch.process.console import Console
from trainlaunch.process.keepers import Keepers, keepers_address
from trainlaunch.startup import TORCHRUN
from trainlaunch.supervisor.outcome import Outcome, SchedulerFiles
from trainlaunch.supervisor.torchrun.own_options import help_text, take_settings
from trainlaunch.supervisor.torchrun.rendezvous import CannotSupervise, RendezvousClient, Stopped

log = logging.getLogger("trainlaunch")


def configure(_: argparse.ArgumentParser) -> None:
    """The installed torchrun reads the options."""


def main(options: argparse.Namespace) -> NoReturn:
    arguments, settings = take_settings(options.script_args)
    supervise(partial(_run, arguments, settings), SchedulerFiles)


async def _run(
    arguments: Sequence[str],
    given: dict[str, str],
    console: Console,
    redact: Redactor,
    outcome: Outcome,
) -> int:
    environ, began = dict(os.environ), time.monotonic()
    console.shows_times = True
    redact.learn([environ, given])
    redact.learn(arguments)
    if bootstrap.VARIABLE in environ:
        _hand_over(arguments, "it runs below another trainlaunch, which supervises it", console)
    settings = read_settings({}, environ | given)
    redact.learn(settings.restart_args)
    screen = with_terminal(Placement(), hosts=1)
    console.terminals, console.window = screen.terminals, screen.window
    keepers = Keepers(keepers_address(), console)
    await keepers.open()
    client = RendezvousClient(keepers)
    await client.start(arguments, settings.max_restarts, help_text())
    # The rest of the supervisor is imported only now, while the launcher imports torch.
    from trainlaunch.background import in_background
    from trainlaunch.hardware.machine import discover_machine
    from trainlaunch.record.latest import note_latest
    from trainlaunch.supervisor.head_start import HeadStart
    from trainlaunch.supervisor.loop import Supervisor
    from trainlaunch.supervisor.torchrun.job import make_job, prepare
    from trainlaunch.supervisor.torchrun.waiting import Waiting

    machine = discover_machine(environ)
    waiting = Waiting(client, environ, time.monotonic() - began)
    try:
        result = await client.result()
    except CannotSupervise as why:
        _hand_over(arguments, f"{why}, so the job is not supervised", console)
    except Stopped as stop:
        await keepers.close()
        verdict = judge_stop(f"{stop} on {socket.gethostname()}", (), ())
        waiting.end(verdict)
        return end_early(verdict, summary(verdict), console, outcome)
    except Failure as failure:
        cause = await waiting.explained(failure.cause)
        waiting.end(decide(Result.FAILED, cause.cleaned(redact)))
        raise Failure(cause) from None
    waiting.met()
    if isinstance(result, int):
        return result

    age = time.monotonic() - began
    job = make_job(result, settings, client.socket.detach(), environ | given, machine, age)
    in_background(partial(note_latest, job.paths.base, environ))
    console.log_bars = settings.log_bars
    if result.options.redirects or settings.log_prefix:
        console.terminals = ()
    head_start = HeadStart(job, keepers)
    head_start.launcher.adopt(client.launcher)
    plans = partial(prepare, job, result, head_start.scratch)
    return await Supervisor(job, plans, head_start, console, redact, outcome).run()


def _hand_over(arguments: Sequence[str], why: str, console: Console) -> NoReturn:
    folders = os.pathsep.join((os.path.dirname(sys.executable), *os.get_exec_path()))
    found = shutil.which("torchrun", path=folders)
    torchrun = (found,) if found else TORCHRUN
    log.warning("Handing over to %s: %s.", " ".join(torchrun), why)
    console.deliver(0)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.execv(torchrun[0], [*torchrun, *arguments])
