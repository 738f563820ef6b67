"""Adds up one rank's steps, as totals and as windows, and tells its pauses from its other steps.

A step is a pause if it takes over 3 times the median, unless a third of all steps come near it.
So is a step that is a quarter longer than the median if it has evaluated, or if fewer than one step
in seven comes near it. What the rank's own input and garbage collection add does not make a pause.
"""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median_low

from trainlaunch.diagnose.training import UPDATES
from trainlaunch.hardware.load import Load
from trainlaunch.metrics.feed import ReportedStep, Sample
from trainlaunch.metrics.reports import PAIRED_RANKS, GpuLoad, Metrics, Totals, Window
from trainlaunch.metrics.samples import WAIT

_FAR_LONGER, _LONGER, _RARE, _COMMON = 3.0, 1.25, 1 / 7, 1 / 3
# A step is compared with this many before it, and with a few after it that have ended already.
_BEFORE, _AFTER = 42, 4
# This many long steps in a row are a new pace.
_IN_A_ROW = 4
# Fewer batches than this are no training.
_FEWEST_BATCHES = 8
# In quicker steps, the ranks' samples are too far apart to show the same moment.
_SHORTEST_PAIRED = 0.02
_MOST_LINES, _LATEST_READINGS = 12, 10


@dataclass(frozen=True)
class _Timed:
    step: ReportedStep
    seconds: float
    readings: Sequence[Load]
    is_stalled: bool

    @property
    def pace(self) -> float:
        return self.seconds / self.step.count


class WindowBuilder:
    def __init__(self, rank: int, basis: str) -> None:
        self.rank = rank
        self.basis = basis
        self.steps = 0
        # The leader has found a stall since the last step.
        self.is_stalled = False
        self._ended = 0.0
        # Steps whose beginning is unknown are taken to be of the usual length.
        self._untimed = 0
        self._totals = Totals()
        self._new: list[_Timed] = []
        # Seconds a step, and of those for input.
        self._paces: deque[float] = deque(maxlen=_BEFORE)
        self._inputs: deque[float] = deque(maxlen=_BEFORE)
        self._long_in_a_row = 0
        self._worker_samples: list[Sample] = []
        # Of its GPU: since the last step, and the load in the latest steps that were no pauses.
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
        """As of the last window."""
        usual, waited = (median_low(it or [0.0]) for it in (self._paces, self._inputs))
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
        is_paired = self.rank < PAIRED_RANKS and median_low(self._paces or [0]) >= _SHORTEST_PAIRED
        if len(kept) < len(new):  # Workers idle in a pause, and their samples have no step.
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
        """The share of the time in which its GPU has nothing to do. Without a GPU, all of it."""
        return 1 - fmean(self._loads) if self._loads else 1.0

    def _judge(self, timed: _Timed, later: Sequence[_Timed]) -> tuple[float, float] | None:
        """Add a step to the totals. Give its wait for input and its excess, or None for a pause."""
        step, count = timed.step, timed.step.count
        paces = sorted([*self._paces, timed.pace, *(it.pace for it in later)])
        usual = median_low(paces) * count
        rare, common = (paces[int((len(paces) - 1) * (1 - it))] * count for it in (_RARE, _COMMON))
        limit = min(max(_FAR_LONGER * usual, _LONGER * common), _LONGER * rare)
        limit = _LONGER * usual if step.has_evaluated else limit
        excess = timed.seconds - usual if timed.seconds > limit else 0.0
        more_input = max(0, step.input - median_low(self._inputs or [0.0]) * count)
        explained = min(excess, more_input + step.collection)
        is_pause = timed.is_stalled or timed.seconds - explained > limit
        self._note_pace(timed, is_long=bool(excess))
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

    def _note_pace(self, timed: _Timed, *, is_long: bool) -> None:
        self._long_in_a_row = (self._long_in_a_row + 1) * is_long
        if self._long_in_a_row >= _IN_A_ROW:
            self._paces = deque(list(self._paces)[1 - _IN_A_ROW :], maxlen=_BEFORE)
        if not (is_long and timed.step.has_evaluated) or self._long_in_a_row > 1:
            self._paces.append(timed.pace)
            self._inputs.append(timed.step.input / timed.step.count)


def host_metrics(attempt: int, queued: dict[WindowBuilder, float], now: float) -> Metrics | None:
    """Close the windows of a host's ranks. Each comes with its share of waiting for a core."""
    windows = {builder: builder.close_window(share) for builder, share in queued.items()}
    best = [builder for builder in windows if builder.basis == UPDATES] or list(windows)
    # Of processes with one number, such as those of a sweep, the one that has come furthest.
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
    # The others stay in the sum, without their places.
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
