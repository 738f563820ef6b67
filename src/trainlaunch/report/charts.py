"""Lays out the page's charts, which charts.html draws.

Positions are shares of a plot's width and height, so that shapes stretch with the window. The
fields that hold a shape are SVG paths.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

from trainlaunch.diagnose.wording import counted
from trainlaunch.record.format import Record, Seconds, Stretch, Training
from trainlaunch.report.overview import (
    culprit,
    ending,
    signed_percent,
    stragglers_of,
    worst_stragglers,
)

# With more intervals, an axis's labels would overlap on a phone.
_MOST_INTERVALS = 5
# Each row has the seconds from which a unit is used, the unit's seconds, and its name.
_TIME_UNITS = ((4 * 86400, 86400, "d"), (3 * 3600, 3600, "h"), (180, 60, "min"), (1, 1, "s"))

Point = tuple[float, float]
# A name, a limit in bytes, some times, and the bytes in use at those.
_Series = tuple[str, int, Sequence[float], Sequence[int]]

_MEANINGS = {
    "prepare": "join, download, install",
    "startup": "until the first step",
    "steps": "training",
    "input": "waiting for batches",
    "pauses": "evaluation, checkpoints",
    "stalled": "no progress",
    "restart": "between attempts",
    "finish": "after the last step",
    "lost": "steps that were done again",
}

# On a phone, two flags need this share of the plot's width between their labels.
_LABEL_GAP = 0.4
_LEAST_PAUSE = 0.005

# The chart of lateness gives this many ranks a row of their own.
_WORST = 4
_COLUMNS = 125
# The scale reaches at least this share of a step, or jitter would look like a finding.
_LEAST_SCALE = 0.1

# charts.css has this many kinds of line.
_MOST_LINES = 4
_BAND_PARTS = 100
_QUARTERS = tuple((n / 4, f"{n / 4:.0%}") for n in range(5))


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    # Each tick is a value and its label.
    ticks: tuple[tuple[float, str], ...] = ()

    def at(self, value: float) -> float:
        """Give a value's position from 0 to 1. A value beyond an end is put at that end."""
        return min(1.0, max(0.0, (value - self.low) / (self.high - self.low)))


@dataclass(frozen=True)
class Plot:
    x: Axis
    y: Axis

    def line(self, points: Iterable[Point]) -> str:
        """Give an SVG path in a square of 1,000 units."""
        places = (f"{self.x.at(x) * 1000:.0f} {1000 - self.y.at(y) * 1000:.0f}" for x, y in points)
        return "M" + " ".join(places)

    def box(self, left: float, right: float, bottom: float, top: float) -> str:
        """Give a box at least one unit wide, so that a moment in a long job still shows."""
        right = max(right, left + (self.x.high - self.x.low) / 1000)
        return self.line(((left, bottom), (left, top), (right, top), (right, bottom))) + "z"


@dataclass(frozen=True)
class Category:
    name: str
    meaning: str
    seconds: float
    share: float


@dataclass(frozen=True)
class Flag:
    """A restart or a straggler on the chart of steps. Its label is empty if there is no room."""

    at: float
    label: str


@dataclass(frozen=True)
class StepChart:
    plot: Plot
    line: str
    area: str
    input: str
    pauses: str
    # These boxes cover the steps that were done again, and the stalls that no step has ended.
    lost: str
    stalls: str
    # This is the longest step time, if the plot cuts it off.
    cut_off: float | None
    restarts: list[Flag]
    stragglers: list[Flag]


@dataclass(frozen=True)
class LatenessRow:
    name: str
    host: str
    # These differ only in the last row, which stands for all remaining ranks.
    least: float
    most: float
    named: bool = False


@dataclass(frozen=True)
class LatenessChart:
    plot: Plot
    # `columns` draws all ranks, and `named` draws the stragglers over them.
    columns: str
    named: str
    rows: list[LatenessRow]


@dataclass(frozen=True)
class HostMemory:
    name: str
    total: int
    peak: int
    times: tuple[float, ...]
    shares: tuple[float, ...]


@dataclass(frozen=True)
class MemoryChart:
    plot: Plot
    # The fullest hosts get a line each, and one band covers the others.
    lines: list[tuple[HostMemory, str]]
    others: list[HostMemory]
    band: str


def axis(low: float, high: float, label: Callable[[float], str], unit: float = 1) -> Axis:
    """Make an axis with ticks at round multiples of `unit`. `label` is given the multiple."""
    least = (high - low) / unit / _MOST_INTERVALS
    power = 10.0 ** math.floor(math.log10(least))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= least)
    numbers = range(math.ceil(low / unit / step), math.floor(high / unit / step + 1e-9) + 1)
    return Axis(low, high, tuple((n * step * unit, label(n * step)) for n in numbers))


def time_axis(seconds: float) -> Axis:
    seconds = max(seconds, 1e-5)
    unit, name = next(((u, n) for least, u, n in _TIME_UNITS if seconds >= least), (1e-3, "ms"))
    return axis(0, seconds, lambda value: f"{value:g} {name}" if value else "0", unit)


def categories(seconds: Seconds) -> list[Category]:
    return [
        Category(name, _MEANINGS.get(name, ""), getattr(seconds, name), share)
        for name, share in seconds.shares().items()
    ]


def step_chart(training: Training, leader: Record, time: Axis) -> StepChart | None:
    stretches = sorted(training.stretches, key=lambda stretch: stretch.start)
    step_times = sorted(stretch.stepping / stretch.steps for stretch in stretches if stretch.steps)
    if not step_times:
        return None
    # A first step that compiles for minutes would flatten all the others.
    usual = step_times[(len(step_times) - 1) * 9 // 10]
    plot = Plot(time, time_axis(1.15 * min(step_times[-1], 3 * usual)))
    line = area = waiting = ""
    # The line breaks where no step was made.
    for (_, stepped), group in groupby(stretches, lambda one: (one.attempt, _is_timed(one))):
        if stepped:
            run = [(at, one) for one in group for at in (one.start, one.end)]
            floor = [(run[-1][0], 0.0), (run[0][0], 0.0)]
            whole = [(at, one.stepping / one.steps) for at, one in run]
            line += plot.line(whole)
            area += plot.line(whole + floor)
            if any(one.input > 0 for _, one in run):
                waiting += plot.line([(at, one.input / one.steps) for at, one in run] + floor)
    paused = [(one, share) for one in stretches if (share := _paused(one)) >= _LEAST_PAUSE]
    strip = Plot(time, Axis(0, 1))
    restarts = (phase for phase in leader.phases if phase.name == "train" and phase.attempt > 1)
    named = (one for one in worst_stragglers(training) if one.named_at)
    return StepChart(
        plot,
        line,
        area,
        waiting,
        "".join(strip.box(one.start, one.end, 0, max(share, 1 / 8)) for one, share in paused),
        "".join(strip.box(*span, 0, 1) for span in _lost(training, stretches)),
        "".join(strip.box(*span, 0, 1) for span in _stalls(training, leader, stretches)),
        step_times[-1] if step_times[-1] > plot.y.high else None,
        _flags((time.at(phase.start), f"attempt {phase.attempt}") for phase in restarts),
        _flags((time.at(_time_of(one.named_at, stretches)), culprit(one)) for one in named),
    )


def lateness_chart(training: Training) -> LatenessChart | None:
    # A straggler keeps the figure that the page's sentence about it has.
    slowest_last = reversed(stragglers_of(training))
    named = {rank: one.slowdown for one in slowest_last for rank in (one.rank, *one.ranks)}
    rows = {
        rank: LatenessRow(f"rank {rank}", host.host, share, share, rank in named)
        for host in training.lateness
        for rank, share in zip(host.ranks, map(named.get, host.ranks, host.shares), strict=True)
    }
    if len(rows) < 2:
        return None
    shares = [row.most for row in rows.values()]
    scale = axis(min(0, *shares), 1.1 * max(_LEAST_SCALE, *shares), signed_percent)
    ranks = axis(-0.5, max(rows) + 0.5, lambda n: f"{n:.0f}" if n else "rank 0")
    whole = tuple(tick for tick in ranks.ticks if tick[0] % 1 == 0)
    plot = Plot(Axis(ranks.low, ranks.high, whole), scale)
    # Named stragglers come first, as one that has recovered may have little lateness overall.
    first = {one.rank for one in worst_stragglers(training)}
    shown = [rows[n] for n in sorted(rows, key=lambda n: (n not in first, -rows[n].most))]
    if len(rest := [row.most for row in shown[_WORST:]]) > 1:
        shown[_WORST:] = [LatenessRow(counted(len(rest), "other"), "", min(rest), max(rest))]
    stragglers = {rank: row for rank, row in rows.items() if row.named}
    return LatenessChart(plot, _columns(plot, rows), _columns(plot, stragglers), shown)


def memory_chart(records: Sequence[Record], time: Axis) -> MemoryChart | None:
    """Older records have only the whole machine's memory, and not the job's own."""
    memories = [(record.host, record.memory) for record in records if record.memory]
    return _memory_chart(
        [(host, it.limit or it.total, it.times, it.own or it.used) for host, it in memories], time
    )


def gpu_chart(records: Sequence[Record], time: Axis) -> MemoryChart | None:
    gpus = [(record.host, gpu) for record in records for gpu in record.gpus]
    return _memory_chart(
        [(f"GPU {it.index} on {host}", it.total, it.times, it.used) for host, it in gpus], time
    )


def _memory_chart(series: Sequence[_Series], time: Axis) -> MemoryChart | None:
    hosts = []
    for name, total, *readings in series:
        if total and (points := sorted(zip(*readings, strict=True))):
            times, used = zip(*points, strict=True)
            shares = tuple(amount / total for amount in used)
            hosts.append(HostMemory(name, total, max(used), times, shares))
    if not hosts:
        return None
    hosts.sort(key=lambda host: -host.peak / host.total)
    count = _MOST_LINES - (len(hosts) > _MOST_LINES)
    plot = Plot(time, Axis(0, 1, _QUARTERS))
    lines = [
        (host, plot.line([(0, host.shares[0]), *zip(host.times, host.shares, strict=True)]))
        for host in hosts[:count]
    ]
    others = hosts[count:]
    return MemoryChart(plot, lines, others, plot.line(_band(others)) + "z" if others else "")


def _lost(training: Training, stretches: Sequence[Stretch]) -> Iterator[Point]:
    """Give the start and the end of the steps that each attempt has lost."""
    for number, attempt in enumerate(training.attempts, 1):
        own = [one for one in stretches if one.attempt == number and one.steps]
        if attempt.lost_steps and own:
            kept = max(0, sum(one.steps for one in own) - attempt.lost_steps)
            yield _time_of(kept, own), own[-1].end


def _stalls(training: Training, leader: Record, stretches: Sequence[Stretch]) -> Iterator[Point]:
    if leader.stall:
        yield leader.stall.since, leader.seconds
    for phase in leader.phases:
        if phase.name == "train" and ending(phase.verdict) == "hung":
            ends = (one.end for one in stretches if one.attempt == phase.attempt)
            # While a rank was still busy after the last step, the time counts as a pause.
            yield max([*ends, phase.start, phase.end - training.seconds.stalled]), phase.end


def _is_timed(stretch: Stretch) -> bool:
    """An attempt's first step counts as its start, so a stretch of that step alone has no time."""
    return stretch.steps > 0 and stretch.stepping > 0


def _paused(stretch: Stretch) -> float:
    return min(1, stretch.paused / max(stretch.end - stretch.start, 1e-3))


def _time_of(step: int, stretches: Sequence[Stretch]) -> float:
    for stretch in stretches:
        if stretch.steps and step <= stretch.steps:
            return stretch.start + (stretch.end - stretch.start) * step / stretch.steps
        step -= stretch.steps
    return stretches[-1].end


def _flags(places: Iterable[tuple[float, str]]) -> list[Flag]:
    flags, free = [], 0.0
    for at, label in sorted(places):
        flags.append(Flag(at, label if at >= free else ""))
        if at >= free:
            free = at + _LABEL_GAP
    return flags


def _columns(plot: Plot, rows: dict[int, LatenessRow]) -> str:
    """Draw a column for each rank. In a large job, a column covers several adjacent ranks."""
    width = -(-(plot.x.high - plot.x.low) // _COLUMNS)
    reach: dict[float, tuple[float, float]] = {}
    for rank, row in rows.items():
        left = rank - rank % width - 0.5
        least, most = reach.get(left, (0, 0))
        reach[left] = min(least, row.most), max(most, row.most)
    return "".join(plot.box(x + 0.1 * width, x + 0.9 * width, *ends) for x, ends in reach.items())


def _band(hosts: Sequence[HostMemory]) -> list[Point]:
    """Outline the least and the most memory that any of the hosts used."""
    last = max(0, *(host.times[-1] for host in hosts))
    top, bottom = [], []
    for start, end in pairwise(last * n / _BAND_PARTS for n in range(_BAND_PARTS + 1)):
        shares: list[float] = []
        for host in hosts:
            # A reading is the peak of the time before it.
            shares += host.shares[bisect_left(host.times, start) : bisect_left(host.times, end) + 1]
        if shares:
            top += [(start, max(shares)), (end, max(shares))]
            bottom += [(start, min(shares)), (end, min(shares))]
    return top + bottom[::-1]
