"""The supervisor's end of the meters inside the ranks and their data-loader workers."""

import asyncio
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import Any
from weakref import WeakKeyDictionary

from trainlaunch.background import all_of
from trainlaunch.diagnose.cause import StepRange
from trainlaunch.diagnose.stall import Cadence
from trainlaunch.hardware.counters import scheduling
from trainlaunch.hardware.load import Load
from trainlaunch.metrics.feed import Feed, ReportedStep
from trainlaunch.metrics.reports import Metrics
from trainlaunch.metrics.windows import WindowBuilder, host_metrics
from trainlaunch.probe.link import COUNTERS, WORKER
from trainlaunch.probe.step_number import SETTLED_AFTER
from trainlaunch.ranks.probes import ProbeLink, line_at

# For the last lines of ranks that have ended. A child of theirs may keep a link open.
_LAST_LINES = 0.1


class Meters:
    """Of one launch."""

    def __init__(self, attempt: int, code: str, cadence: Cadence) -> None:
        self.cadence = cadence
        # Each step sets both: for the reports, and for the watch.
        self.stepped, self.resumed = asyncio.Event(), asyncio.Event()
        # When a script first had torch, and what else the scripts have been seen to do.
        self.has_torch_since = math.inf
        self.has_loader = self.is_compiled = False
        self._attempt = attempt
        self._code = code
        self._feeds = WeakKeyDictionary[ProbeLink, Feed]()
        # Of the processes that have made steps. A rank's next process takes an ended one's over.
        self._builders: dict[ProbeLink, WindowBuilder] = {}
        # When the last report was made, and how long each process had waited for a core by then.
        self._queued = WeakKeyDictionary[ProbeLink, tuple[float, float]]()
        self._launched = time.monotonic()
        # By rank. And the library whose loop makes the steps, if the probe knows it.
        self._ranges: dict[int, StepRange] = {}
        self._trainer = ""

    @property
    def step_range(self) -> StepRange:
        seconds = round(time.monotonic() - self._launched, 3)
        return reduce(or_, self._ranges.values(), StepRange(seconds=seconds))

    def hear(self, probe: ProbeLink, message: Mapping[str, Any]) -> None:
        if "has_torch" in message:
            self.has_torch_since = min(self.has_torch_since, time.monotonic())
        self.has_loader |= "has_loader" in message
        self.is_compiled |= "compiled" in message
        if "samples" not in message:
            return
        if not (feed := self._feeds.get(probe)):
            feed = self._feeds[probe] = Feed(self._code, line_at)
        if probe.role == WORKER:
            samples = feed.samples(message, in_worker=True)
            for parent, parents_builder in self._builders.items():
                if parent.process.pid in probe.ancestors[:2]:  # A fork server may stand between.
                    parents_builder.add_worker_samples(samples)
        elif step := feed.step(message):
            self._note_step(probe, feed, step)
        if "range" in message and (builder := self._builders.get(probe)):
            self._note_range(builder, message["range"])

    def note_gpus(self, loads: Sequence[Load]) -> None:
        """The ranks take the fullest GPUs, in order. Where that can't be, the busiest counts."""
        live = (builder for probe, builder in self._builders.items() if not probe.closed.is_set())
        builders = sorted(live, key=lambda builder: builder.rank)
        if 1 < len(builders) <= len(loads):
            fullest = sorted(loads, key=lambda load: -(load.used or 0))[: len(builders)]
            own = [load for load in loads if load in fullest]
        else:
            own = [max(loads, key=lambda it: (it.utilization or 0, it.used or 0))] * len(builders)
        for builder, load in zip(builders, own, strict=False):
            builder.add_reading(load)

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

    def _note_step(self, probe: ProbeLink, feed: Feed, step: ReportedStep) -> None:
        rank, builders = probe.owner.number_of(probe.process.pid), self._builders
        if probe not in builders or feed.has_restarted:
            ended = (it for it in builders if it.closed.is_set())
            alike = [
                it for it in ended if (builders[it].rank, builders[it].basis) == (rank, feed.basis)
            ]
            builders[probe] = builders.pop(alike[-1]) if alike else WindowBuilder(rank, feed.basis)
            probe.order(COUNTERS)  # The probe's thread sleeps until it is asked, and then samples.
        builder = builders[probe]
        builder.rank, builder.basis = rank, feed.basis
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
