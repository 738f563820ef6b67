"""Reads the steps that `probe/meter.py` sends, and adds them up for the host's next report.

A step that holds an evaluation or a checkpoint is a pause, and is left out of the comparison of
ranks. The rule has three cases. A step is a pause if it takes:

- over 3 times the median, unless a third of all steps take nearly as long;
- a quarter longer than six in seven of all steps;
- a quarter longer than the median, and has read batches that were not for training.

Time that the rank spent on its own input and garbage collection does not count toward a pause.
"""

import re
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from statistics import fmean, median_low
from typing import Any, NamedTuple

from trainlaunch.diagnose.tracebacks import Frame
from trainlaunch.hardware.load import Load
from trainlaunch.metrics.reports import PAIRED_RANKS, GpuLoad, Metrics, Totals, Window
from trainlaunch.metrics.samples import SYNC, WAIT, classify
from trainlaunch.record.format import UPDATES

# After a graph break, Dynamo gives the rest of a function a name like this.
_RESUMED = re.compile(r"^torch_dynamo_resume_in_(.+)_at_\d+$")
# No step has this many samples, so the moments of different steps get different numbers.
_MOMENTS_IN_A_STEP = 2**20

# These are the numbers of the rule above.
_FAR_LONGER, _LONGER, _RARE, _COMMON = 3.0, 1.25, 1 / 7, 1 / 3
# A step is compared with this many steps before it, and after it if those have ended.
_BEFORE, _AFTER = 42, 4
# After this many long steps in a row, their length counts as the usual one.
_IN_A_ROW = 4
# A script that has read fewer batches than this may only be looking at its data.
_FEWEST_BATCHES = 8
# If a step takes fewer seconds than this, the ranks cannot be sampled at the same moment of it.
_SHORTEST_PAIRED = 0.02
_MOST_LINES, _LATEST_READINGS = 12, 10


class Sample(NamedTuple):
    # Ranks that were sampled at the same moment of the same step have the same number here.
    moment: int
    # A late sample also counts for the samples that were missed.
    weight: int
    # The kind is empty for an idle data-loader worker.
    kind: str
    place: str


@dataclass(frozen=True)
class ReportedStep:
    """One step, or `count` quick ones. A step begins where the previous one ended."""

    count: int
    # This is a time on the host's monotonic clock.
    end: float
    input: float = 0.0
    collection: float = 0.0
    # True if the rank read batches that were not for training.
    has_evaluated: bool = False
    samples: tuple[Sample, ...] = ()


@dataclass(frozen=True)
class _Timed:
    """A step whose length is known, with the readings of the rank's GPU during it."""

    step: ReportedStep
    seconds: float
    readings: Sequence[Load]
    is_stalled: bool

    @property
    def step_time(self) -> float:
        return self.seconds / self.step.count


class MeterReader:
    """Decodes the messages of one process's meter, which sends running sums and numbered frames."""

    def __init__(self, code: str, source: Callable[[Frame], str]) -> None:
        self.basis = ""
        # True if the latest step restarted the count, as the optimizer's first step does.
        self.has_restarted = False
        self._code = code
        self._source = source
        self._frames: dict[int, Frame] = {}
        # The meter sums its steps, input, garbage collection and evaluations, in this order.
        self._sums = [0, 0, 0, 0]
        self._read_stack = lru_cache(4096)(self._read_stack_anew)

    def samples(self, message: Mapping[str, Any], *, in_worker: bool = False) -> list[Sample]:
        for number, file, line, function in message.get("frames", ()):
            self._frames[number] = Frame(str(file), int(line), _RESUMED.sub(r"\1", function))
        samples = []
        for step, index, weight, waits, numbers in message["samples"]:
            kind, place = self._read_stack(tuple(numbers), in_worker)
            if waits > 0:
                kind = WAIT
            elif waits == 0 and kind == WAIT:  # The rank was only issuing a call to NCCL.
                kind = SYNC
            samples.append(Sample(step * _MOMENTS_IN_A_STEP + index, weight, kind, place))
        return samples

    def step(self, message: Mapping[str, Any]) -> ReportedStep | None:
        samples = self.samples(message)
        if "steps" not in message:
            return None
        self.basis, count, end, *sums = message["steps"]
        self.has_restarted = count <= self._sums[0]
        before, self._sums = self._sums, [count, *sums]
        new, waited, collected, evaluations = (
            a - b for a, b in zip(self._sums, before, strict=True)
        )
        new = count if self.has_restarted else new
        return ReportedStep(
            new, end / 1e6, waited / 1e6, collected / 1e6, evaluations > 0, tuple(samples)
        )

    def _read_stack_anew(self, numbers: tuple[int, ...], in_worker: bool) -> tuple[str, str]:
        stack = [self._frames[number] for number in reversed(numbers) if number in self._frames]
        return classify(stack, self._code, self._source, in_worker=in_worker)


class WindowBuilder:
    """Collects one rank's steps until its host reports, and keeps the rank's totals."""

    def __init__(self, rank: int, basis: str) -> None:
        self.rank = rank
        self.basis = basis
        self.steps = 0
        # True if the leader has found a stall since the last step.
        self.is_stalled = False
        self._ended = 0.0
        # The start of the first steps is unknown, so they are taken to be of the usual length.
        self._untimed = 0
        self._totals = Totals()
        self._new: list[_Timed] = []
        # These hold the length of each recent step, and its wait for input.
        self._step_times: deque[float] = deque(maxlen=_BEFORE)
        self._inputs: deque[float] = deque(maxlen=_BEFORE)
        self._long_in_a_row = 0
        self._worker_samples: list[Sample] = []
        # These hold the GPU's readings since the last step, and its recent load outside pauses.
        self._readings: deque[Load] = deque(maxlen=1000)
        self._loads: deque[float] = deque(maxlen=_LATEST_READINGS)

    @property
    def is_training(self) -> bool:
        return self.steps >= (1 if self.basis == UPDATES else _FEWEST_BATCHES)

    def add(self, step: ReportedStep) -> None:
        if self._ended:
            seconds = max(0, step.end - self._ended)
            self._new.append(_Timed(step, seconds, tuple(self._readings), self.is_stalled))
        else:
            self._untimed = step.count
        self.steps += step.count
        self._ended, self.is_stalled = step.end, False
        self._readings.clear()

    def add_worker_samples(self, samples: Sequence[Sample]) -> None:
        self._worker_samples += samples
        del self._worker_samples[:-10_000]  # The rank may have stopped making steps.

    def add_reading(self, load: Load) -> None:
        if load.utilization is not None:
            self._readings.append(load)

    def totals(self, now: float) -> Totals:
        """Give the rank's totals up to the last window that was closed."""
        usual, waited = (median_low(it or [0.0]) for it in (self._step_times, self._inputs))
        return replace(
            self._totals,
            steps=self.steps,
            basis=self.basis,
            span=self._totals.span + self._untimed * usual,
            input=self._totals.input + self._untimed * min(waited, self._idle * usual),
            quiet=now - self._ended,
            is_stalled=self.is_stalled,
        )

    def close_window(self, queued: float) -> Window:
        """`queued` is the share of the time in which the rank has waited for a core."""
        new, self._new = self._new, []
        workers, self._worker_samples = self._worker_samples, []
        judged = [self._judge(it, new[n + 1 : n + 1 + _AFTER]) for n, it in enumerate(new)]
        kept = [(timed, *facts) for timed, facts in zip(new, judged, strict=True) if facts]
        steps = [timed.step for timed, _, _ in kept]
        samples = [sample for step in steps for sample in step.samples]
        waiting = [sample for sample in samples if sample.kind == WAIT]
        seconds = sum(timed.seconds for timed, _, _ in kept)
        is_paired = (
            self.rank < PAIRED_RANKS and median_low(self._step_times or [0]) >= _SHORTEST_PAIRED
        )
        # Workers are idle in a pause, and their samples do not say which step they are from.
        if len(kept) < len(new):
            workers = []
        return Window(
            self.rank,
            all_steps=sum(timed.step.count for timed in new),
            all_seconds=sum(timed.seconds for timed in new),
            steps=sum(step.count for step in steps),
            seconds=seconds,
            input=sum(waited for _, waited, _ in kept),
            collection=sum(step.collection for step in steps),
            queued=queued * seconds,
            spikes=sum(excess for _, _, excess in kept),
            samples=sum(sample.weight for sample in samples),
            waiting=sum(sample.weight for sample in waiting),
            lines=_lines(samples),
            worker_samples=sum(sample.weight for sample in workers),
            worker_lines=_lines(workers),
            moments=tuple(sample.moment for sample in samples if is_paired),
            waiting_moments=tuple(sample.moment for sample in waiting if is_paired),
            gpu=_gpu_load([load for timed, _, _ in kept for load in timed.readings]),
        )

    @property
    def _idle(self) -> float:
        """The share of the time in which the rank's GPU is idle, or 1 if the rank has no GPU."""
        return 1 - fmean(self._loads) if self._loads else 1.0

    def _judge(self, timed: _Timed, later: Sequence[_Timed]) -> tuple[float, float] | None:
        """Add a step to the totals. Return its input wait and its spike, or None for a pause."""
        step, count = timed.step, timed.step.count
        times = sorted([*self._step_times, timed.step_time, *(it.step_time for it in later)])
        usual = median_low(times) * count
        rare, common = (times[int((len(times) - 1) * (1 - it))] * count for it in (_RARE, _COMMON))
        limit = min(max(_FAR_LONGER * usual, _LONGER * common), _LONGER * rare)
        limit = _LONGER * usual if step.has_evaluated else limit
        excess = timed.seconds - usual if timed.seconds > limit else 0.0
        more_input = max(0, step.input - median_low(self._inputs or [0.0]) * count)
        explained = min(excess, more_input + step.collection)
        is_pause = timed.is_stalled or timed.seconds - explained > limit
        self._note_step_time(timed, is_long=bool(excess))
        if not is_pause:
            self._loads += (load.utilization or 0.0 for load in timed.readings)
        # On a GPU the CPU runs ahead, so a wait for input costs only as much as the GPU is idle.
        waited = min(step.input, self._idle * usual + max(0, timed.seconds - usual))
        stalled = excess * timed.is_stalled
        totals = self._totals
        self._totals = replace(
            totals,
            span=totals.span + timed.seconds,
            input=totals.input + max(0, waited - min(stalled, more_input)),
            excess=totals.excess + excess - stalled,
            explained=totals.explained + explained * (not timed.is_stalled),
            stalled=totals.stalled + stalled,
        )
        spike = timed.seconds - usual if timed.seconds > _LONGER * usual else 0.0
        return None if is_pause else (waited, spike)

    def _note_step_time(self, timed: _Timed, *, is_long: bool) -> None:
        self._long_in_a_row = (self._long_in_a_row + 1) * is_long
        if self._long_in_a_row >= _IN_A_ROW:
            self._step_times = deque(list(self._step_times)[1 - _IN_A_ROW :], maxlen=_BEFORE)
        if not (is_long and timed.step.has_evaluated) or self._long_in_a_row > 1:
            self._step_times.append(timed.step_time)
            self._inputs.append(timed.step.input / timed.step.count)


def host_metrics(attempt: int, queued: dict[WindowBuilder, float], now: float) -> Metrics | None:
    """Close the ranks' windows. `queued` has the share of time that each waited for a core."""
    windows = {builder: builder.close_window(share) for builder, share in queued.items()}
    best = [builder for builder in windows if builder.basis == UPDATES] or list(windows)
    # If several processes have the same rank, as in a sweep, the one with the most steps counts.
    by_rank = {t.rank: t for t in sorted(best, key=lambda t: t.steps) if t.is_training}
    if not by_rank:
        return None
    all_totals = [builder.totals(now) for builder in by_rank.values()]
    totals = replace(
        max(all_totals, key=lambda it: it.steps),
        input=max(it.input for it in all_totals),
        # Only the rank that evaluates may know that a step was a pause.
        excess=max(it.excess for it in all_totals),
        explained=max(it.explained for it in all_totals),
    )
    return Metrics(
        attempt, totals, tuple(windows[t] for t in by_rank.values() if windows[t].all_steps)
    )


def _lines(samples: Sequence[Sample]) -> dict[str, int]:
    counts = Counter[str]()
    for sample in samples:
        if sample.kind not in (WAIT, ""):
            counts[f"{sample.kind} {sample.place}"] += sample.weight
    commonest = dict(counts.most_common(_MOST_LINES))
    # Rarer lines lose their place, but still count toward their kind.
    for line, count in counts.most_common()[_MOST_LINES:]:
        rest = f"{line.partition(' ')[0]} "
        commonest[rest] = commonest.get(rest, 0) + count
    return commonest


def _gpu_load(readings: Sequence[Load]) -> GpuLoad | None:
    if not readings:
        return None
    return GpuLoad(
        readings[-1].index,
        len(readings),
        busy=fmean(load.utilization or 0 for load in readings),
        clock=fmean(load.clock or 0 for load in readings),
        used=max(load.used or 0 for load in readings),
        total=readings[-1].total or 0,
        slowdowns=dict(Counter(load.slowdown for load in readings if load.slowdown)),
    )
