"""Ways to wait that block neither the event loop nor our exit."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

# A healthy disk answers well within this many seconds, and a heartbeat can wait that long.
_BRIEF = 0.5


def in_background(call: Callable[[], T]) -> "asyncio.Future[T]":
    """Run `call` in a thread. Unlike with `asyncio.to_thread`, our exit does not wait for it."""
    return asyncio.wrap_future(_start(call))


def briefly(call: Callable[[], T], otherwise: T) -> T:
    """Block for a quick read from a disk, but return `otherwise` if the disk has stalled."""
    with suppress(futures.TimeoutError):
        return _start(call).result(_BRIEF)
    return otherwise


def _start(call: Callable[[], T]) -> "futures.Future[T]":
    outcome: futures.Future[T] = futures.Future()
    outcome.set_running_or_notify_cancel()

    def work() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return outcome


async def any_of(*events: asyncio.Event, timeout: float | None = None) -> bool:
    """Wait until one of the events is set, and say whether that came before the timeout."""
    if not any(event.is_set() for event in events):
        waits = [asyncio.ensure_future(event.wait()) for event in events]
        try:
            await asyncio.wait(waits, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()
    return any(event.is_set() for event in events)


async def all_of(*events: asyncio.Event, timeout: float | None = None) -> bool:
    return all(await asyncio.gather(*(any_of(event, timeout=timeout) for event in events)))


def pauses() -> Iterator[float]:
    """Yield the pauses between tries: a tenth of the time spent so far, up to a second."""
    start = time.monotonic()
    while True:
        yield min(1.0, 0.02 + (time.monotonic() - start) / 10)
