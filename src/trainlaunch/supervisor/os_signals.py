"""Turns the signals that we get into events. The handlers themselves do next to nothing."""

import asyncio
import signal
from collections.abc import Callable

from trainlaunch.coordinator.events import Event, StopRequested
from trainlaunch.job.job import Job
from trainlaunch.probe.keeper import end_with_parent
from trainlaunch.startup import FORWARDED_SIGNALS, STOP_SIGNALS, is_under_nohup


def heed_signals(
    post: Callable[[Event], None],
    hurry: asyncio.Event,
    forward: Callable[[signal.Signals], None],
    job: Job,
) -> None:
    interrupted = asyncio.Event()

    def stop(number: signal.Signals) -> None:
        if number == signal.SIGINT:
            (hurry if interrupted.is_set() else interrupted).set()
        post(StopRequested(number.name))

    loop = asyncio.get_running_loop()
    met = job.gathering
    for number in STOP_SIGNALS:
        if not (met and is_under_nohup(number)):
            loop.add_signal_handler(number, stop, number)
    for number in FORWARDED_SIGNALS:
        stops = met and number.name in met.options.signals
        loop.add_signal_handler(number, stop if stops else forward, number)
    if parent := job.placement.parent:  # Its end counts as a stop.
        end_with_parent(parent, signal.SIGHUP)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
