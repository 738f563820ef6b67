"""Progress of a slow step: a bar on a terminal, occasional lines in a log."""

import asyncio
import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial

from trainlaunch.background import any_of, in_background
from trainlaunch.job.text import readable_size

logger = logging.getLogger("trainlaunch")

BAR_INTERVAL = 0.2
LOG_INTERVAL = 10.0
_BAR_WIDTH = 24


@contextlib.contextmanager
def progress(doing: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a function to call with the bytes done and due. A quick step shows nothing."""
    on_terminal = sys.stderr.isatty()
    interval = BAR_INTERVAL if on_terminal else LOG_INTERVAL
    last_shown = time.monotonic()
    bar_drawn = False

    def show(done: int, total: int) -> None:
        nonlocal last_shown, bar_drawn
        if time.monotonic() - last_shown < interval:
            return
        last_shown = time.monotonic()
        share = min(done / max(total, 1), 1)
        amount = f"{share:.0%} of {readable_size(total)}"
        if on_terminal:
            bar_drawn = True
            _draw(f"{doing} [{'#' * round(share * _BAR_WIDTH):<{_BAR_WIDTH}}] {amount}")
        else:
            logger.info("%s: %s", doing, amount)

    try:
        yield show
    finally:
        if bar_drawn:
            _draw("")


async def wait_showing_progress(doing: str, done: asyncio.Event) -> None:
    """For a step of unknown length, whose own output may appear meanwhile."""
    on_terminal = sys.stderr.isatty()
    start = time.monotonic()
    while not await any_of(done, timeout=1 if on_terminal else LOG_INTERVAL):
        seconds = round(time.monotonic() - start)
        if on_terminal:
            bar = f"{' ' * (seconds % (_BAR_WIDTH - 2))}###"
            # The cursor goes back, so that the next line of output replaces the bar.
            await in_background(partial(_draw, f"[{bar:<{_BAR_WIDTH}}] {seconds} s", end="\r"))
        else:
            logger.info("Still %s, after %d s.", doing, seconds)


def _draw(line: str, end: str = "") -> None:
    with contextlib.suppress(OSError):
        print(f"\r{line}\x1b[K", end=end, file=sys.stderr, flush=True)
