"""The hosts of a local job share one code folder, in which two pips would spoil each other."""

import contextlib
import fcntl
import os
from collections.abc import AsyncIterator
from pathlib import Path

from trainlaunch.background import in_background


@contextlib.asynccontextmanager
async def install_lock(folder: Path) -> AsyncIterator[None]:
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # Not every file system has locks.
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            await in_background(lambda: fcntl.flock(descriptor, fcntl.LOCK_EX))
        yield
