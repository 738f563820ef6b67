"""Step time over the job, with its restarts, pauses and stragglers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

from trainlaunch.diagnose.training import Stretch, Training
from trainlaunch.record.format import Phase
from trainlaunch.report.answer import culprit, worst_stragglers
from trainlaunch.report.charts.plot import Axis, Plot, time_axis

# Of the plot's width: what two labels need between them on a phone.
_LABEL_GAP = 0.4
_LEAST_PAUSE = 0.005


@dataclass(frozen=True)
class Mark:
    at: float
    # Empty if there is no room for it.
    label: str


@dataclass(frozen=True)
class StepChart:
    plot: Plot
    # SVG paths.
    line: str
    area: str
    input: str
    pauses: str
    # The share of a stretch that the tallest pause stands for.
    most_paused: float
    # The longest step time, if the plot cuts it off.
    cut_off: float | None
    restarts: list[Mark]
    stragglers: list[Mark]


def step_chart(training: Training, phases: Sequence[Phase], time: Axis) -> StepChart | None:
    stretches = sorted(training.stretches, key=lambda stretch: stretch.start)
    paces = sorted(stretch.stepping / stretch.steps for stretch in stretches if stretch.steps)
    if not paces:
        return None
    # A first step that compiles for minutes would flatten all the others.
    usual = paces[(len(paces) - 1) * 9 // 10]
    plot = Plot(time, time_axis(1.15 * min(paces[-1], 3 * usual)))
    line = area = waiting = ""
    # The line breaks where no step was made.
    for (_, stepped), group in groupby(stretches, lambda one: (one.attempt, one.steps > 0)):
        if stepped:
            run = [(at, one) for one in group for at in (one.start, one.end)]
            floor = [(run[-1][0], 0.0), (run[0][0], 0.0)]
            whole = [(at, one.stepping / one.steps) for at, one in run]
            line += plot.line(whole)
            area += plot.line(whole + floor)
            if any(one.input > 0 for _, one in run):
                waiting += plot.line([(at, one.input / one.steps) for at, one in run] + floor)
    paused = [(one, share) for one in stretches if (share := _paused(one)) >= _LEAST_PAUSE]
    most = max((share for _, share in paused), default=1)
    strip = Plot(time, Axis(0, most))
    restarts = (phase for phase in phases if phase.name == "train" and phase.attempt > 1)
    named = (one for one in worst_stragglers(training) if one.named_at)
    return StepChart(
        plot,
        line,
        area,
        waiting,
        "".join(strip.box(one.start, one.end, 0, max(share, most / 8)) for one, share in paused),
        most,
        paces[-1] if paces[-1] > plot.y.high else None,
        _marks((time.at(phase.start), f"attempt {phase.attempt}") for phase in restarts),
        _marks((time.at(_time_of(one.named_at, stretches)), culprit(one)) for one in named),
    )


def _paused(stretch: Stretch) -> float:
    return min(1, stretch.paused / max(stretch.end - stretch.start, 1e-3))


def _time_of(step: int, stretches: Sequence[Stretch]) -> float:
    for stretch in stretches:
        if step <= stretch.steps:
            return stretch.start + (stretch.end - stretch.start) * step / stretch.steps
        step -= stretch.steps
    return stretches[-1].end


def _marks(places: Iterable[tuple[float, str]]) -> list[Mark]:
    marks, free = [], 0.0
    for at, label in sorted(places):
        marks.append(Mark(at, label if at >= free else ""))
        if at >= free:
            free = at + _LABEL_GAP
    return marks
