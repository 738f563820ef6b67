"""Shows the progress of a slow task, as a bar on a terminal or as occasional lines in a log."""

import asyncio
import contextlib
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any

from trainlaunch.background import any_of, in_background
from trainlaunch.job.text import readable_size

logger = logging.getLogger("trainlaunch")

BAR_DELAY = 0.2
LOG_INTERVAL = 10.0


@contextlib.contextmanager
def progress(doing: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a function to call with the bytes done and the total. A quick task shows nothing."""
    last_logged = time.monotonic()

    def log(done: int, total: int) -> None:
        nonlocal last_logged
        if time.monotonic() - last_logged >= LOG_INTERVAL:
            last_logged = time.monotonic()
            logger.info("%s: %.0f%% of %s", doing, 100 * done / max(total, 1), readable_size(total))

    def draw(done: int, total: int) -> None:
        bar.total = total
        bar.update(done - bar.n)

    if _draws():
        with _bar(doing, unit="B", unit_scale=True, unit_divisor=1024) as bar:
            yield draw
    else:
        yield log


async def wait_showing_progress(doing: str, done: asyncio.Event) -> None:
    """Wait for a task of unknown length, whose own output may appear meanwhile."""
    if _draws():
        # The cursor goes back, so that the next line of output replaces the bar.
        bar = _bar(doing, bar_format="{desc} {elapsed}\r")
        while not await any_of(done, timeout=1):
            await in_background(bar.update)  # A paused terminal blocks whoever writes to it.
        await in_background(bar.close)
        return
    start = time.monotonic()
    while not await any_of(done, timeout=LOG_INTERVAL):
        logger.info("Still %s, after %d s.", doing, round(time.monotonic() - start))


def _draws() -> bool:
    """Say whether a bar can be drawn. An image that runs a bundle may lack tqdm."""
    return sys.stderr.isatty() and bool(find_spec("tqdm"))


def _bar(doing: str, **options: Any) -> Any:
    from tqdm import tqdm

    tqdm.set_lock(threading.RLock())  # tqdm's default lock would make a system semaphore.
    tqdm.monitor_interval = 0
    # A container's terminal may report a size of 0, and tqdm would then draw nothing.
    return tqdm(desc=doing, leave=False, delay=BAR_DELAY, miniters=0, ncols=79, nrows=24, **options)
