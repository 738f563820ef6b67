"""Shows the report as one page: lays out the timeline, and fills in page.html."""

from dataclasses import dataclass

import jinja2

from trainlaunch.diagnose.wording import (
    counted,
    duration,
    name_hosts,
    name_ranks,
    percent,
    step_time,
)
from trainlaunch.job.text import readable_size
from trainlaunch.metrics.wording import what_a_line_does
from trainlaunch.record.reading import printable
from trainlaunch.report.charts import (
    categories,
    gpu_chart,
    lateness_chart,
    memory_chart,
    step_chart,
    time_axis,
)
from trainlaunch.report.collectives import compare
from trainlaunch.report.overview import (
    TIME_COLUMNS,
    Overview,
    Span,
    ending,
    signed_percent,
    worst_stragglers,
)
from trainlaunch.report.ranks import rank_table

_KINDS = (
    *("join", "prepare", "succeeded", "slowed", "failed", "hung", "stopped", "linger"),
    *("running", "stalled", "unknown"),
)
_MOST_LANES = 16


@dataclass(frozen=True)
class Bar:
    """A phase on the timeline. `left` and `width` are shares of the timeline's width."""

    span: Span
    kind: str
    left: float
    width: float


class Timeline:
    def __init__(self, overview: Overview) -> None:
        self._overview = overview
        closed = all(span.closed or span.is_live for row in overview.spans.values() for span in row)
        # Leave room for a phase that has no end.
        self.seconds = (overview.seconds or 1) * (1 if closed else 1.15)
        self.lanes = {
            host: [self._bar(span) for span in overview.spans.get(host, ())]
            for host in _telling_hosts(overview)
        }
        kinds = {bar.kind for lane in self.lanes.values() for bar in lane}
        self.kinds = sorted(kinds, key=_KINDS.index)

    def _bar(self, span: Span) -> Bar:
        end = span.end if span.closed or span.is_live else self.seconds
        left, width = span.start / self.seconds, (end - span.start) / self.seconds
        return Bar(span, self._kind(span), left, width)

    def _kind(self, span: Span) -> str:
        if span.phase.attempt or not span.closed or (span.verdict and span.verdict.cause):
            kind, trained = ending(span.verdict, is_live=span.is_live), self._overview.training
            if kind == "running" and self._overview.stall:
                return "stalled"
            slowed = span.phase.name == "train" and trained and trained.stragglers
            return "slowed" if slowed and kind == "succeeded" else kind
        return span.phase.name if span.phase.name in _KINDS else "prepare"


def as_page(overview: Overview) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("trainlaunch.report", "."),
        autoescape=True,
        # A macro's result is markup, whose text has been made printable already.
        finalize=lambda value: value if hasattr(value, "__html__") else printable(str(value)),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    words = (counted, duration, name_hosts, name_ranks, percent, signed_percent)
    layouts = (compare, rank_table, readable_size, step_time, what_a_line_does)
    templates.globals |= {one.__name__: one for one in (*words, *layouts)}
    return templates.get_template("page.html").render(
        overview=overview,
        timeline=Timeline(overview),
        time_columns=TIME_COLUMNS,
        place="{:.2%}".format,
        **_charts(overview),
    )


def _charts(overview: Overview) -> dict[str, object]:
    training, records = overview.training, overview.records
    ends = [at for record in records if record.memory for at in record.memory.times]
    ends += [phase.end for phase in overview.leader.phases]
    if training:
        ends += [training.seconds.total, *(stretch.end for stretch in training.stretches)]
    # Steps and memory share one axis, so that a rise in memory can be found among the steps.
    time = time_axis(max(ends, default=0))
    return {
        "categories": training and categories(training.seconds),
        "steps": training and step_chart(training, overview.leader, time),
        "lateness": training and lateness_chart(training),
        "memory": memory_chart(records, time),
        "gpu_memory": gpu_chart(records, time),
    }


def _telling_hosts(overview: Overview) -> list[str]:
    """Choose the hosts to show: the first, those at fault or slowest, then the unfinished."""
    verdicts = [overview.verdict, *(attempt.verdict for attempt in overview.attempts)]
    rows = overview.spans
    wanted = [
        overview.hosts[0],
        *(verdict.cause.host for verdict in verdicts if verdict and verdict.cause),
        *(one.host for one in (worst_stragglers(overview.training) if overview.training else ())),
        *(longest_on for *_, longest_on in overview.times),
        *(host for host in overview.hosts if not (rows.get(host) and rows[host][-1].closed)),
        *overview.hosts,
    ]
    known = set(overview.hosts)
    kept = [host for host in dict.fromkeys(wanted) if host in known][:_MOST_LANES]
    return sorted(kept, key=overview.hosts.index)
