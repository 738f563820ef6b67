"""Turns the signals that we get into events. The handlers themselves do next to nothing."""

import asyncio
import signal
from collections.abc import Callable

from trainlaunch.coordinator.events import Event, StopRequested
from trainlaunch.inrank.keeper import end_with_parent
from trainlaunch.startup import FORWARDED_SIGNALS, STOP_SIGNALS


def heed_signals(
    post: Callable[[Event], None],
    hurry: asyncio.Event,
    forward: Callable[[signal.Signals], None],
    parent: int | None,
) -> None:
    """The end of `parent` counts as a stop."""
    interrupted = asyncio.Event()

    def stop(number: signal.Signals) -> None:
        if number == signal.SIGINT:
            (hurry if interrupted.is_set() else interrupted).set()
        post(StopRequested(number.name))

    loop = asyncio.get_running_loop()
    for number in STOP_SIGNALS:
        loop.add_signal_handler(number, stop, number)
    for number in FORWARDED_SIGNALS:
        loop.add_signal_handler(number, forward, number)
    if parent:
        end_with_parent(parent, signal.SIGHUP)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
