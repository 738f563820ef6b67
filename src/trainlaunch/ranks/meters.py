"""Receives the steps and stack samples that the ranks and their data-loader workers send.

Each step goes to its rank's `WindowBuilder`. `supervisor/progress.py` asks for a report of them.
"""

import asyncio
import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import Any
from weakref import WeakKeyDictionary

from trainlaunch import serial
from trainlaunch.background import all_of
from trainlaunch.diagnose.cause import StepRange
from trainlaunch.diagnose.stall import Cadence
from trainlaunch.hardware.counters import scheduling
from trainlaunch.hardware.load import Load
from trainlaunch.metrics.growth import NanSpell
from trainlaunch.metrics.reports import Metrics
from trainlaunch.metrics.windows import MeterReader, ReportedStep, WindowBuilder, host_metrics
from trainlaunch.probe.link import COUNTERS, WORKER
from trainlaunch.probe.settling import SETTLED_AFTER
from trainlaunch.ranks.probes import ProbeLink, line_at

# We wait only this long for an ended rank's last messages, as its child may keep the link open.
_LAST_LINES = 0.1


class Meters:
    """The meters of this host's ranks in one launch."""

    def __init__(
        self,
        attempt: int,
        code: str,
        cadence: Cadence,
        guard: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """`guard` keeps an error of ours from ending the link, which also carries exceptions."""
        self._guard = guard
        self.cadence = cadence
        # Each step sets both. `stepped` wakes the reporting task, and `resumed` the stall watch.
        self.stepped, self.resumed = asyncio.Event(), asyncio.Event()
        # If no step is ever counted, the log uses these to say why.
        self.has_torch_since = math.inf
        self.has_loader = self.is_compiled = False
        self.nan: NanSpell | None = None
        self.on_nan: Callable[[], None] = lambda: None
        # This has the latest load of each rank's GPU.
        self.gpu_loads: dict[int, float | None] = {}
        self._attempt = attempt
        self._code = code
        self._readers = WeakKeyDictionary[ProbeLink, MeterReader]()
        # Each process that has made a step has a builder, which the rank's next process inherits.
        self._builders: dict[ProbeLink, WindowBuilder] = {}
        # This holds the time of the last report, and how long the process had waited for a core.
        self._queued = WeakKeyDictionary[ProbeLink, tuple[float, float]]()
        self._launched = time.monotonic()
        self._ranges: dict[int, StepRange] = {}
        self._trainer = ""

    @property
    def step_range(self) -> StepRange:
        seconds = round(time.monotonic() - self._launched, 3)
        return reduce(or_, self._ranges.values(), StepRange(seconds=seconds))

    def step_of(self, rank: int) -> int:
        return self._ranges.get(rank, StepRange()).latest

    def hear(self, probe: ProbeLink, message: Mapping[str, Any]) -> None:
        with self._guard():
            self._note_message(probe, message)

    def _note_message(self, probe: ProbeLink, message: Mapping[str, Any]) -> None:
        if "has_torch" in message:
            self.has_torch_since = min(self.has_torch_since, time.monotonic())
        self.has_loader |= "has_loader" in message
        self.is_compiled = bool(message.get("compiled", self.is_compiled))
        if "nan" in message:
            self.nan = serial.load(NanSpell, message["nan"])
            self.on_nan()
        if "samples" not in message:
            return
        if not (reader := self._readers.get(probe)):
            reader = self._readers[probe] = MeterReader(self._code, line_at)
        if probe.role == WORKER:
            samples = reader.samples(message, in_worker=True)
            for parent, parents_builder in self._builders.items():
                if parent.process.pid in probe.ancestors[:2]:  # A fork server may stand between.
                    parents_builder.add_worker_samples(samples)
        elif step := reader.step(message):
            self._note_step(probe, reader, step)
        if "range" in message and (builder := self._builders.get(probe)):
            self._note_range(builder, message["range"])

    def note_gpus(self, loads: Sequence[Load]) -> dict[int, int]:
        """Give each rank a reading of its GPU, which is inferred, as ranks do not name theirs.

        Several ranks take the fullest GPUs, in order. A single rank, or ranks that outnumber the
        GPUs, take the busiest one. Return the rank of each GPU that has only one, by its index.
        """
        live = (builder for probe, builder in self._builders.items() if not probe.closed.is_set())
        builders = sorted(live, key=lambda builder: builder.rank)
        if 1 < len(builders) <= len(loads):
            fullest = sorted(loads, key=lambda load: -(load.used or 0))[: len(builders)]
            own = [load for load in loads if load in fullest]
        else:
            own = [max(loads, key=lambda it: (it.utilization or 0, it.used or 0))] * len(builders)
        for builder, load in zip(builders, own, strict=False):
            builder.add_reading(load)
            self.gpu_loads[builder.rank] = load.utilization
        ranks = {load.index: builder.rank for builder, load in zip(builders, own, strict=False)}
        return ranks if len(ranks) == len(builders) else {}

    def report(self) -> Metrics | None:
        queued = {builder: self._share_queued(probe) for probe, builder in self._builders.items()}
        if not (metrics := host_metrics(self._attempt, queued, time.monotonic())):
            return None
        settled = (it for it in self._ranges.values() if it.steps >= SETTLED_AFTER)
        first_steps = tuple({it.first_step for it in settled if it.first_step is not None})
        return replace(
            metrics, step_range=self.step_range, first_steps=first_steps, trainer=self._trainer
        )

    def note_stall(self) -> None:
        for builder in self._builders.values():
            builder.is_stalled = True
        self.stepped.set()

    async def drain(self) -> None:
        await all_of(*(probe.closed for probe in self._builders), timeout=_LAST_LINES)

    def _note_step(self, probe: ProbeLink, reader: MeterReader, step: ReportedStep) -> None:
        rank, builders = probe.owner.number_of(probe.process.pid), self._builders
        if probe not in builders or reader.has_restarted:
            ended = (it for it in builders if it.closed.is_set())
            alike = [
                it
                for it in ended
                if (builders[it].rank, builders[it].basis) == (rank, reader.basis)
            ]
            builders[probe] = (
                builders.pop(alike[-1]) if alike else WindowBuilder(rank, reader.basis)
            )
            probe.order(COUNTERS)  # Any question wakes the probe's thread, which then samples.
        builder = builders[probe]
        builder.rank, builder.basis = rank, reader.basis
        builder.add(step)
        self.cadence.add(rank, builder.steps, step.end)
        self.stepped.set()
        self.resumed.set()

    def _note_range(self, builder: WindowBuilder, report: Sequence[Any]) -> None:
        *fields, self._trainer = report
        new, old = StepRange(builder.steps, *fields), self._ranges.get(builder.rank)
        if old and old.steps > SETTLED_AFTER:  # This may be the rank's second process.
            new = replace(old | new, first_step=old.first_step, last_step=new.last_step)
        self._ranges[builder.rank] = new

    def _share_queued(self, probe: ProbeLink) -> float:
        pid, now = probe.process.pid, time.monotonic()
        _, queued = (0.0, 0.0) if probe.closed.is_set() else scheduling(pid, pid)
        then, before = self._queued.get(probe, (-math.inf, queued))
        self._queued[probe] = now, queued
        return max(0, queued - before) / (now - then)
