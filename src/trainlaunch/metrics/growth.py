"""Follows figures that grow toward a limit, and says when one will reach it.

The rule is the same for memory, bytes and inodes. Growth counts when it has been steady, and has
used more than half of the room that there was when it began. A cache that is still filling looks
just like a leak, so we wait as long as still leaves time to act.
"""

import math
from bisect import bisect_left
from collections import deque
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from statistics import median

from trainlaunch.diagnose.shortage import JobMemory, ProcessMemory
from trainlaunch.hardware.disks import Disk

# We warn when the room that is left is this share of the growth so far, and again at the second.
_WARN, _URGENT = 0.85, 0.2
# Growth is looked for over spans from this many seconds on, each longer than the last by a factor.
_SHORTEST, _LONGER = 15.0, 1.15
# It is steady if each of so many parts of a span has half the usual rise, and the last has more.
_PARTS, _EACH, _LAST = 5, 0.5, 0.75
# The latest reading may be a peak, so the lowest of the last few seconds stands for the present.
_PRESENT = 2.0
# Older readings are thinned out, to this many for each factor of e in their age.
_DENSITY, _MOST_READINGS = 24, 512
# A disk that grows by fewer bytes than this between two readings is not being saved to.
_QUIET = 100_000


@dataclass(frozen=True)
class Forecast:
    # The figure grows by `rate` in a second, so that the room lasts for `seconds`.
    rate: float
    seconds: float
    grown: float
    is_urgent: bool


class Trend:
    """The readings of one figure. Only its floor counts, so what is freed again is no growth."""

    def __init__(self) -> None:
        self._readings: list[tuple[float, float]] = []
        self._lowest = math.inf

    def add(self, time: float, value: float) -> None:
        self._readings.append((time, value))
        self._lowest = min(self._lowest, value)
        if len(self._readings) > _MOST_READINGS:
            lows: dict[int, tuple[float, float]] = {}
            for reading in self._readings:
                age = int(_DENSITY * math.log1p(time - reading[0]))
                lows[age] = min(lows.get(age, reading), reading, key=lambda it: it[1])
            self._readings = list(lows.values())

    def rise(self) -> tuple[int, float]:
        """Give how far the figure has risen from near its lowest, and in how many seconds."""
        now, value = self._readings[-1]
        near = self._lowest + (value - self._lowest) / 20
        then, low = next(reading for reading in reversed(self._readings) if reading[1] <= near)
        return int(value - low), now - then

    def forecast(self, room: float) -> Forecast | None:
        if not self._readings or room > self._readings[-1][1] - self._lowest:
            return None
        times, values = zip(*self._readings, strict=True)
        floors = list(accumulate(reversed(values), min))[::-1]
        end, found = times[-1] - _PRESENT, None
        longer = (_SHORTEST * _LONGER**n for n in range(100))
        spans = [span for span in longer if span < end - times[0]]
        for span in [*spans, end - times[0]] if spans else ():
            moments = (end - span * n / _PARTS for n in range(_PARTS, -1, -1))
            rises = [b - a for a, b in pairwise(floors[bisect_left(times, at)] for at in moments)]
            usual = min(median(rises), sum(rises) / _PARTS)
            is_steady = usual > 0 and min(rises) >= _EACH * usual and rises[-1] >= _LAST * usual
            if is_steady and room <= _WARN * (grown := usual * _PARTS):
                found = Forecast(grown / span, room * span / grown, grown, room <= _URGENT * grown)
        return found


@dataclass
class DiskHistory:
    latest: Disk
    used: Trend = field(default_factory=Trend)
    inodes: Trend = field(default_factory=Trend)
    # These are the sizes of the last bursts of growth, and of one that is under way.
    saves: deque[int] = field(default_factory=lambda: deque(maxlen=_PARTS))
    saving: int = 0

    def add(self, time: float, disk: Disk) -> None:
        if (rise := self.latest.free - disk.free) >= _QUIET:
            self.saving += rise
        elif self.saving:
            self.saves.append(self.saving)
            self.saving = 0
        self.latest = disk
        self.used.add(time, disk.total - disk.free)
        self.inodes.add(time, disk.inodes - disk.free_inodes)

    def may_rotate(self, grown: float) -> bool:
        """A job keeps its first few checkpoints, and deletes an old one once a new one is whole."""
        is_early = len(self.saves) < _PARTS and sum(self.saves) > max(grown / 2, self.saving)
        return is_early or 0 < self.saving <= 1.5 * max(self.saves, default=0)

    @property
    def usual_save(self) -> int:
        """This is 0 until two saves have taken room, as one alone may be overwritten each time."""
        return sorted(self.saves)[-2] if len(self.saves) > 1 and not self.saving else 0


@dataclass
class GpuHistory:
    total: int
    used: Trend = field(default_factory=Trend)
    free: int = 0
    rank: int | None = None

    def add(self, time: float, used: int, rank: int | None) -> None:
        self.used.add(time, used)
        self.free, self.rank = self.total - used, rank


@dataclass(frozen=True)
class NanSpell:
    """The weights were finite at one step and not at a later one. They may have healed since."""

    # An attempt's spells are counted from 1.
    number: int
    finite: int
    broken: int
    healed: int = 0


@dataclass
class HostHistory:
    """How one host's memory and disks have gone in one attempt."""

    host: str
    # Until the first step, a job loads and allocates. So the history begins anew after that step.
    has_stepped: bool = False
    memory: JobMemory | None = None
    used: Trend = field(default_factory=Trend)
    processes: dict[str, Trend] = field(default_factory=dict)
    gpus: dict[int, GpuHistory] = field(default_factory=dict)
    disks: dict[str, DiskHistory] = field(default_factory=dict)
    # The job is known to write to these mounts. In all, its processes have written these bytes.
    own_mounts: set[str] = field(default_factory=set)
    written: int = 0
    # This is the reading from just before a kill for memory that the ranks have outlived.
    killed_at: JobMemory | None = None
    nan: NanSpell | None = None
    _read_at: float | None = None

    def add_memory(self, time: float, memory: JobMemory, by_key: dict[str, ProcessMemory]) -> None:
        """`by_key` names each process in a way that outlasts its pid."""
        earlier, self.processes, processes = self.processes, {}, []
        for key, process in by_key.items():
            trend = self.processes[key] = earlier.get(key) or Trend()
            if key not in earlier and self._read_at is not None:
                trend.add(self._read_at, 0)
            trend.add(time, process.size)
            grown, seconds = trend.rise()
            processes.append(replace(process, grown=grown, seconds=seconds))
        self.memory = replace(memory, processes=tuple(processes), has_stepped=self.has_stepped)
        self.used.add(time, self.memory.used)
        self._read_at = time

    def add_disk(self, time: float, disk: Disk) -> None:
        self.disks.setdefault(disk.mount, DiskHistory(disk)).add(time, disk)
