"""Reads this host's memory and GPUs about once a second, for the record and the metrics."""

import asyncio
import random
from collections.abc import Callable, Sequence

import psutil

from trainlaunch.background import in_background
from trainlaunch.hardware.load import Load, LoadReader
from trainlaunch.hardware.memory import read_free_memory
from trainlaunch.job.job import Job
from trainlaunch.record.format import Gpu, Memory

_INTERVAL = 1.0
_MOST_POINTS = 200


class Series:
    """A figure over the whole job. Neighbouring points are merged to keep their number bounded."""

    def __init__(self) -> None:
        self._seconds_each = 1.0
        # A point holds the time of its last reading, and its readings' peak, sum and count.
        self._points: dict[int, tuple[float, float, float, int]] = {}

    @property
    def times(self) -> tuple[float, ...]:
        return tuple(time for time, _, _, _ in self._points.values())

    @property
    def peaks(self) -> tuple[int, ...]:
        return tuple(int(peak) for _, peak, _, _ in self._points.values())

    @property
    def means(self) -> tuple[float, ...]:
        return tuple(round(summed / count, 3) for _, _, summed, count in self._points.values())

    def add(self, now: float, value: float) -> None:
        self._keep(now, value, value, 1)
        while len(self._points) > _MOST_POINTS:
            points, self._points = self._points, {}
            self._seconds_each *= 2
            for point in points.values():
                self._keep(*point)

    def _keep(self, now: float, peak: float, summed: float, count: int) -> None:
        index = int(now / self._seconds_each)
        _, old_peak, old_sum, old_count = self._points.get(index, (now, 0, 0, 0))
        self._points[index] = now, max(peak, old_peak), summed + old_sum, count + old_count


class Resources:
    def __init__(self, job: Job, now: Callable[[], float]) -> None:
        self.on_gpus: Callable[[Sequence[Load]], None] = lambda _: None
        # The job itself uses this many bytes at present.
        self.own_memory = 0
        self._now = now
        # Neuron's tool takes seconds for each reading, so NeuronCores are not followed.
        self._load_reader = LoadReader(job.machine, job.environ) if job.machine.gpus else None
        self._memory, self._own, self._total = Series(), Series(), 0
        self._limit = read_free_memory().total
        # For each GPU's index, this holds its load, its bytes in use, and its total bytes.
        self._gpus: dict[int, tuple[Series, Series, int]] = {}
        self._is_closed = False

    def memory(self) -> Memory:
        machine = self._memory
        return Memory(self._total, machine.times, machine.peaks, self._own.peaks, self._limit)

    def gpus(self) -> tuple[Gpu, ...]:
        return tuple(
            Gpu(index, total, load.times, load.means, used.peaks)
            for index, (load, used, total) in self._gpus.items()
        )

    async def follow(self) -> None:
        while not self._is_closed:
            self._note_memory()
            if self._load_reader and (loads := await in_background(self._load_reader.read)):
                self._note_gpus(loads)
            # With an even interval, the readings could always fall on the same part of a step.
            await asyncio.sleep(_INTERVAL * random.uniform(0.75, 1.25))

    def close(self) -> None:
        self._is_closed = True
        self._note_memory()
        if self._load_reader:
            self._load_reader.close()

    def _note_memory(self) -> None:
        memory, now = psutil.virtual_memory(), self._now()
        self._total = memory.total
        self._memory.add(now, memory.total - memory.available)
        self._own.add(now, self.own_memory)

    def _note_gpus(self, loads: Sequence[Load]) -> None:
        now = self._now()
        for load in loads:
            busy, used, _ = self._gpus.setdefault(load.index, (Series(), Series(), load.total or 0))
            busy.add(now, load.utilization or 0)
            used.add(now, load.used or 0)
        self.on_gpus(loads)
