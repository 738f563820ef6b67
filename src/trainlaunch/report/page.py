"""The report as one page: fills page.html."""

import jinja2

from trainlaunch.diagnose.wording import duration, name_hosts, name_ranks
from trainlaunch.job.text import readable_size
from trainlaunch.report.charts.categories import categories
from trainlaunch.report.charts.lateness import lateness_chart
from trainlaunch.report.charts.memory import memory_chart
from trainlaunch.report.charts.plot import time_axis
from trainlaunch.report.charts.steps import step_chart
from trainlaunch.report.collectives import compare
from trainlaunch.report.overview import TIME_COLUMNS, Overview
from trainlaunch.report.timeline import Timeline
from trainlaunch.report.words import counted, ending, percent, printable, signed_percent


def as_page(overview: Overview) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("trainlaunch.report", "."),
        autoescape=True,
        # What a macro gives is markup, and has been through this already.
        finalize=lambda value: value if hasattr(value, "__html__") else printable(str(value)),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    words = (counted, duration, ending, name_hosts, name_ranks, percent, signed_percent)
    templates.globals |= {one.__name__: one for one in (*words, compare, readable_size)}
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
    # One axis for both, so that a rise in memory can be found among the steps.
    time = time_axis(max(ends, default=0))
    return {
        "categories": training and categories(training.seconds),
        "steps": training and step_chart(training, overview.leader.phases, time),
        "lateness": training and lateness_chart(training),
        "memory": memory_chart(records, time),
    }
