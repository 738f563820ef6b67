"""Holds a restart back until the last attempt's ranks have given the devices' memory back."""

import asyncio
import logging
import time
from collections.abc import Sequence

from trainlaunch.background import in_background, pauses
from trainlaunch.diagnose.broken import as_lost
from trainlaunch.diagnose.cause import Cause, Failure
from trainlaunch.hardware.load import Load, LoadReader

log = logging.getLogger("trainlaunch")

_PATIENCE = 60.0
# This is less than a CUDA context takes, so that a rank that is still there is noticed.
_SLACK = 128 << 20


class DeviceMemory:
    """A driver frees memory some time after its process ends. Create this before any launch."""

    def __init__(self, load_reader: LoadReader, host: str) -> None:
        self._load_reader = load_reader
        self._host = host
        # Others may use the devices too, so take a baseline. Reading it delays nothing.
        self._at_first = in_background(load_reader.read)
        self._said_blind = False

    async def wait_until_free(self) -> None:
        at_first, announced = await self._at_first, False
        deadline = time.monotonic() + _PATIENCE
        for pause in pauses():
            now = await self._read()  # Even with nothing to compare it to, it shows a lost GPU.
            held = _held(at_first, now) if at_first else None
            if held is None and not self._said_blind:
                self._said_blind = True
                log.warning("The devices' memory cannot be read, so no restart waits for it.")
            if not held:
                return
            amount = f"{held >> 20:,} MiB of the devices' memory is still in use"
            if time.monotonic() >= deadline:
                log.warning("%s after %g s. Restarting all the same.", amount, _PATIENCE)
                return
            if not announced:
                announced = True
                log.info("%s. The restart waits up to %g s for it.", amount, _PATIENCE)
            await asyncio.sleep(pause)

    def close(self) -> None:
        self._load_reader.close()

    async def _read(self) -> list[Load] | None:
        loads = await in_background(self._load_reader.read)
        if self._load_reader.lost:
            raise Failure(as_lost(Cause("", self._host), self._load_reader.lost))
        return loads


def _held(before: Sequence[Load], now: Sequence[Load] | None) -> int | None:
    """Return the bytes in use beyond the baseline, or None if that is unknown."""
    if now is None:
        return None
    held = 0
    for old, new in zip(before, now, strict=False):
        if old.used is None or new.used is None:
            return None
        if new.used - old.used > _SLACK:
            held += new.used - old.used
    return held
