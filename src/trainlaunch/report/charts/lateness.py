"""Lateness by rank: a plot of all ranks, and a row for each of the worst."""

from dataclasses import dataclass

from trainlaunch.diagnose.training import Training
from trainlaunch.report.answer import worst_stragglers
from trainlaunch.report.charts.plot import Axis, Plot, axis
from trainlaunch.report.words import counted, signed_percent

_WORST = 4
_COLUMNS = 125
# Of a step. A smaller scale would make jitter look like a finding.
_LEAST_SCALE = 0.1


@dataclass(frozen=True)
class Row:
    name: str
    host: str
    # Of the ranks that the row stands for, which is usually one.
    least: float
    most: float
    named: bool = False


@dataclass(frozen=True)
class LatenessChart:
    plot: Plot
    # SVG paths of all ranks, and of the stragglers.
    columns: str
    named: str
    rows: list[Row]


def lateness_chart(training: Training) -> LatenessChart | None:
    named = {rank for one in training.stragglers for rank in (one.rank, *one.ranks)}
    rows = {
        rank: Row(f"rank {rank}", host.host, share, share, rank in named)
        for host in training.lateness
        for rank, share in zip(host.ranks, host.shares, strict=True)
    }
    if len(rows) < 2:
        return None
    shares = [row.most for row in rows.values()]
    scale = axis(min(0, *shares), 1.1 * max(_LEAST_SCALE, *shares), signed_percent)
    ranks = axis(-0.5, max(rows) + 0.5, lambda n: f"{n:.0f}" if n else "rank 0")
    whole = tuple(tick for tick in ranks.ticks if tick[0] % 1 == 0)
    plot = Plot(Axis(ranks.low, ranks.high, whole), scale)
    # One that has recovered need not be among the latest.
    first = {one.rank for one in worst_stragglers(training)}
    shown = [rows[n] for n in sorted(rows, key=lambda n: (n not in first, -rows[n].most))]
    if len(rest := [row.most for row in shown[_WORST:]]) > 1:
        shown[_WORST:] = [Row(counted(len(rest), "other"), "", min(rest), max(rest))]
    stragglers = {rank: row for rank, row in rows.items() if row.named}
    return LatenessChart(plot, _columns(plot, rows), _columns(plot, stragglers), shown)


def _columns(plot: Plot, rows: dict[int, Row]) -> str:
    """Neighbours share a column, which reaches as far as any of them."""
    width = -(-(plot.x.high - plot.x.low) // _COLUMNS)
    reach: dict[float, tuple[float, float]] = {}
    for rank, row in rows.items():
        left = rank - rank % width - 0.5
        least, most = reach.get(left, (0, 0))
        reach[left] = min(least, row.most), max(most, row.most)
    return "".join(plot.box(x + 0.1 * width, x + 0.9 * width, *ends) for x, ends in reach.items())
