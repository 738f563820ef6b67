"""Memory by host: a line for each of the fullest, and one band for the rest."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from trainlaunch.record.format import Record
from trainlaunch.report.charts.plot import Axis, Plot, Point

# charts.css has this many kinds of line.
_MOST_LINES = 4
_BAND_PARTS = 100
_SHARES = Axis(0, 1, tuple((n / 4, f"{n / 4:.0%}") for n in range(5)))


@dataclass(frozen=True)
class Host:
    name: str
    total: int
    peak: int
    times: tuple[float, ...]
    shares: tuple[float, ...]


@dataclass(frozen=True)
class MemoryChart:
    plot: Plot
    # The fullest first, each with its SVG path.
    lines: list[tuple[Host, str]]
    others: list[Host]
    band: str


def memory_chart(records: Sequence[Record], time: Axis) -> MemoryChart | None:
    hosts = []
    for record in records:
        if (memory := record.memory) and memory.times and memory.total:
            times, used = zip(*sorted(zip(memory.times, memory.used, strict=True)), strict=True)
            shares = tuple(amount / memory.total for amount in used)
            hosts.append(Host(record.host, memory.total, max(used), times, shares))
    if not hosts:
        return None
    hosts.sort(key=lambda host: -host.peak / host.total)
    count = _MOST_LINES - (len(hosts) > _MOST_LINES)
    plot = Plot(time, _SHARES)
    lines = [
        (host, plot.line([(0, host.shares[0]), *zip(host.times, host.shares, strict=True)]))
        for host in hosts[:count]
    ]
    others = hosts[count:]
    return MemoryChart(plot, lines, others, plot.line(_band(others)) + "z" if others else "")


def _band(hosts: Sequence[Host]) -> list[Point]:
    """The outline of the least and the most that any of them used."""
    last = max(0, *(host.times[-1] for host in hosts))
    top, bottom = [], []
    for start, end in pairwise(last * n / _BAND_PARTS for n in range(_BAND_PARTS + 1)):
        shares: list[float] = []
        for host in hosts:
            # A sample speaks for the time before it.
            shares += host.shares[bisect_left(host.times, start) : bisect_left(host.times, end) + 1]
        if shares:
            top += [(start, max(shares)), (end, max(shares))]
            bottom += [(start, min(shares)), (end, min(shares))]
    return top + bottom[::-1]
