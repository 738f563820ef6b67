"""The supervisor's end of the meters inside the ranks, and of their data-loader workers."""

import asyncio
import json
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from trainlaunch.background import all_of
from trainlaunch.diagnose.tracebacks import Frame, place
from trainlaunch.monitor.source import line_at
from trainlaunch.pace.cadence import Cadence
from trainlaunch.pace.feed import Feed, Stride
from trainlaunch.pace.reports import Pace
from trainlaunch.pace.spots import is_fetching
from trainlaunch.pace.tracker import Tracker, host_pace
from trainlaunch.serial import load

# For the last lines of ranks that have ended. A child of theirs may keep a link open.
_LAST_LINES = 0.1
_MOST_WORKERS, _MOST_ENDED = 16, 64


@dataclass(eq=False)
class _Meter:
    """In one process."""

    rank: Callable[[], int]
    feed: Feed
    link: asyncio.StreamWriter
    tracker: Tracker | None = None
    closed: asyncio.Event = field(default_factory=asyncio.Event)
    # The count of steps up to which it has orders to sample.
    until: int = 0
    # Where its workers have said that they are, since they were last asked.
    places: list[str] | None = None


class Meters:
    """Of one launch."""

    def __init__(self, attempt: int, code: str, cadence: Cadence) -> None:
        self.cadence = cadence
        # Each step sets both: for the reports, and for the watch.
        self.stepped, self.resumed = asyncio.Event(), asyncio.Event()
        self._attempt = attempt
        self._code = code
        self._meters: dict[int, _Meter] = {}
        # Those whose processes have ended. A rank's next process goes on with its tracker.
        self._ended: list[Tracker] = []
        # With their ancestors.
        self._workers: dict[asyncio.StreamWriter, list[int]] = {}

    def pace(self) -> Pace | None:
        return host_pace(self._attempt, self._trackers(), time.monotonic())

    def note_stall(self) -> None:
        for tracker in self._trackers():
            tracker.is_stalled = True
        self.stepped.set()

    async def drain(self) -> None:
        await all_of(*(meter.closed for meter in self._meters.values()), timeout=_LAST_LINES)

    async def serve_rank(
        self,
        pid: int,
        rank: Callable[[], int],
        reader: asyncio.StreamReader,
        link: asyncio.StreamWriter,
    ) -> None:
        meter = self._meters[pid] = _Meter(rank, Feed(self._code, line_at), link)
        try:
            async for line in reader:
                if stride := meter.feed.read(json.loads(line)):
                    self._note(pid, meter, stride)
        finally:
            meter.closed.set()
            if self._meters.get(pid) is meter:
                del self._meters[pid]
            if meter.tracker:
                self._ended = [*self._ended, meter.tracker][-_MOST_ENDED - len(self._meters) :]

    async def serve_worker(
        self, ancestors: list[int], reader: asyncio.StreamReader, link: asyncio.StreamWriter
    ) -> None:
        self._workers[link] = ancestors
        try:
            async for line in reader:
                frames = load(tuple[Frame, ...], json.loads(line))
                meter = self._meters.get(self._rank_above(link))
                if meter and meter.places is not None and is_fetching(frames):
                    meter.places.append(place(frames, self._code))
        finally:
            del self._workers[link]

    def _trackers(self) -> list[Tracker]:
        live = (meter.tracker for meter in self._meters.values())
        return [*self._ended, *filter(None, live)]

    def _note(self, pid: int, meter: _Meter, stride: Stride) -> None:
        feed, rank = meter.feed, meter.rank()
        if not meter.tracker or meter.tracker.basis != feed.basis:
            earlier = [it for it in self._ended if (it.rank, it.basis) == (rank, feed.basis)]
            meter.tracker, meter.until = earlier[-1] if earlier else Tracker(rank, feed.basis), 0
            self._ended = [it for it in self._ended if it is not meter.tracker]
        meter.tracker.rank = rank
        self.cadence.add(rank, stride, is_new_count=not meter.tracker.steps)
        steps, interval = meter.tracker.add(stride)
        self.stepped.set()
        self.resumed.set()
        # Each order costs the rank a little, so one that reaches far enough is left as it is.
        is_running_out = meter.until - feed.count <= 2 * stride.steps
        if steps and is_running_out and feed.count + steps > meter.until:
            meter.until, feed.interval = feed.count + min(steps, 20 * stride.steps), interval
            _write(meter.link, f"{meter.until} {interval}\n")
        if meter.until > feed.count and self._workers:
            phase = feed.count * 0.618 % 1
            delay = min(stride.seconds, 12 * interval) * phase
            asyncio.get_running_loop().call_later(delay, self._ask_workers, pid, meter)

    def _ask_workers(self, pid: int, meter: _Meter) -> None:
        if meter.tracker and meter.places is not None:
            meter.tracker.note_workers(meter.places)
        meter.places = []
        own = [link for link in self._workers if self._rank_above(link) == pid]
        for link in own[-_MOST_WORKERS:]:
            _write(link, "?")

    def _rank_above(self, worker: asyncio.StreamWriter) -> int:
        return next((pid for pid in self._workers[worker] if pid in self._meters), 0)


def _write(link: asyncio.StreamWriter, text: str) -> None:
    """Nothing piles up for a process that does not read."""
    with suppress(OSError):
        if not (link.is_closing() or link.transport.get_write_buffer_size()):
            link.write(text.encode())
