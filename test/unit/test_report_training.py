"""What the report says and draws of a job's training."""

import json
import random
import re
import time
from dataclasses import replace

import pytest
from pages.jobs import GIB, stored, trained

from trainlaunch.metrics.wording import closing_line, starvation_line, straggler_line
from trainlaunch.record.format import (
    Gpu,
    Lateness,
    Memory,
    Seconds,
    Starvation,
    StoredCause,
    StoredPhase,
    StoredVerdict,
    Straggler,
    Stretch,
    Training,
)
from trainlaunch.record.reading import read_records
from trainlaunch.report.charts import Flag, lateness_chart, memory_chart, step_chart, time_axis
from trainlaunch.report.overview import Overview
from trainlaunch.report.page import Timeline, as_page
from trainlaunch.report.text import as_text
from trainlaunch.serial import dump

TIME = time_axis(100)


def shown(records):
    overview = Overview(records, [], time.time())
    return as_text(overview), as_page(overview).replace("&#39;", "'").partition("<body>")[2]


def test_the_answer_follows_the_outcome_and_its_cause():
    failure = StoredVerdict(1, StoredCause("Out of memory", "algo-2"))
    records = [replace(one, verdict=failure) for one in trained(starvation=Starvation(0.4))]
    training = records[0].training
    parts = [
        "job: failed (exit code 1)",
        "Out of memory",
        straggler_line(training.stragglers[0]),
        f"last seen to be slow at step {training.steps}.",
        starvation_line(training.starvation),
        closing_line(training),
        "Longest on",
    ]
    text, page = shown(records)
    assert text.startswith("job: failed (exit code 1)\n2 hosts (ml.c5.9xlarge), from ")
    assert sorted(parts, key=text.index) == sorted(parts, key=page.index) == parts


def test_a_slowed_job_is_not_all_green():
    slowed, clean = shown(trained())[1], shown(trained(slow=None))[1]
    assert "slowed by rank 1</span></h1>" in slowed
    assert "bar succeeded" not in slowed
    assert "slowed" not in clean
    assert "bar succeeded" in clean
    assert "starved of input" in shown(trained(slow=None, starvation=Starvation(0.5)))[1]


@pytest.mark.parametrize(
    ("job", "cleared"),
    [({"slow": None}, True), ({"slow": None, "hosts": 1}, False), ({"slow": 1}, False)],
)
def test_ranks_are_cleared_only_if_they_were_compared(job, cleared):
    assert ("No rank was found" in shown(trained(**job))[0]) == cleared


@pytest.mark.parametrize("training", [None, Training(0, Seconds(prepare=3))])
def test_without_steps_only_memory_is_shown(training):
    text, page = shown([replace(record, training=training) for record in trained()])
    assert "Train" not in text + page
    assert re.findall('<figure id="(.*?)"', page) == ["memory"]


def test_of_many_stragglers_the_worst_are_named():
    many = tuple(Straggler(n, "algo-1", "moon", "", n / 100) for n in range(50))
    text, _ = shown(trained(stragglers=many))
    assert re.findall(r"Rank (\d+) on .* stacks do not show", text) == ["49", "48", "47", "46"]
    assert "46 lesser stragglers" in text


@pytest.mark.parametrize(
    ("seconds", "labels"),
    [
        (0, "0,0.002 ms,0.004 ms,0.006 ms,0.008 ms,0.01 ms"),
        (0.07, "0,20 ms,40 ms,60 ms"),
        (5, "0,1 s,2 s,3 s,4 s,5 s"),
        (3700, "0,20 min,40 min,60 min"),
        (432_000, "0,1 d,2 d,3 d,4 d,5 d"),
    ],
)
def test_times_have_round_ticks(seconds, labels):
    assert ",".join(label for _, label in time_axis(seconds).ticks) == labels


def test_step_time_breaks_at_pauses_and_marks_restarts_and_stragglers():
    stretches = (
        Stretch(10, 20, 1, 10, 10, 0, 0),
        Stretch(20, 30, 1, 0, 0, 0, 10),
        Stretch(60, 80, 2, 10, 20, 5, 0),
    )
    straggler = Straggler(3, "algo-1", "gc", "", 1, named_at=15)
    phases = [StoredPhase("preflight", 2, 3, 2), StoredPhase("train", 5, 40, 1)]
    phases += [StoredPhase("train", 50, 51, 2), StoredPhase("train", 52, 100, 3)]
    leader = replace(trained()[0], phases=tuple(phases))
    chart = step_chart(Training(20, stragglers=(straggler,), stretches=stretches), leader, TIME)
    assert chart.line == "M100 565 200 565M600 130 800 130"
    assert chart.input == "M600 783 800 783 800 1000 600 1000"
    assert chart.pauses == "M200 1000 200 0 300 0 300 1000z"
    assert chart.restarts == [Flag(0.5, "attempt 2"), Flag(0.52, "")]
    assert chart.stragglers == [Flag(0.7, "rank 3")]
    assert chart.cut_off is None


def test_one_very_long_step_does_not_flatten_the_rest():
    stretches = (Stretch(0, 90, 1, 1, 90, 0, 0), Stretch(90, 100, 1, 100, 10, 0, 0))
    assert step_chart(Training(101, stretches=stretches), trained()[0], TIME).plot.y.high < 0.4
    assert "steps of up to 1 min 30 s" in shown(trained(stretches=stretches))[1]


def test_a_straggler_that_recovered_keeps_its_row():
    lateness = Lateness("algo-1", tuple(range(10)), tuple((n - 2) / 100 for n in range(10)))
    stragglers = (Straggler(1, "algo-1", "io", "", 0.2),)
    chart = lateness_chart(Training(1, stragglers=stragglers, lateness=(lateness,)))
    assert [row.name for row in chart.rows] == ["rank 1", "rank 9", "rank 8", "rank 7", "6 others"]
    assert [row.named for row in chart.rows] == [True, False, False, False, False]
    assert (chart.rows[-1].least, chart.rows[-1].most) == (-0.02, 0.04)


def test_memory_singles_out_the_fullest_hosts_and_keeps_the_others_peaks():
    times = tuple(n / 2 for n in range(1, 201))
    records = [
        replace(record, memory=Memory(100 * GIB, times, (10 * GIB,) * 199 + (n * 10 * GIB,)))
        for n, record in enumerate(trained(6), start=1)
    ]
    records[0] = replace(records[0], memory=Memory(GIB, (100.0,), (GIB,)))
    chart = memory_chart(records, TIME)
    assert [host.name for host, _ in chart.lines] == ["algo-1", "algo-6", "algo-5"]
    assert "990 900 990 600 1000 600 1000 900" in chart.band


def test_memory_is_the_jobs_own_against_its_limit_with_gpus_beside_it():
    (record,) = trained(1, slow=None)
    memory = Memory(1000 * GIB, (50.0,), (500 * GIB,), own=(9 * GIB,), limit=10 * GIB)
    gpu = Gpu(3, 80 * GIB, (50.0,), (1.0,), (60 * GIB,))
    page = as_page(Overview([replace(record, memory=memory, gpus=(gpu,))], [], time.time()))
    assert "algo-1, peak 9 GiB of 10 GiB" in page
    assert "GPU 3 on algo-1, peak 60 GiB of 80 GiB" in page


def test_8000_ranks_make_a_small_page_that_shows_the_odd_hosts():
    records = trained(1000, 8, slow=4617)
    del records[700]
    overview = Overview(records, [], time.time())
    assert {"algo-1", "algo-578", "algo-701", "algo-1000"} < Timeline(overview).lanes.keys()
    page = as_page(overview)
    assert len(page) < 100_000
    for summary in ("7,996 others", "996 other hosts", "Not shown: 984 more hosts."):
        assert summary in page


@pytest.mark.parametrize(
    "changes",
    [
        {"training": Training(-1)},
        {"training": Training(10**400)},
        {"training": Training(1, Seconds(steps=1e308, input=1e308))},
        {"training": Training(1, lateness=(Lateness("algo-2", (0, 1), (0.1,)),))},
        {"memory": Memory(8, (1.0,), ())},
        {"memory": Memory(8, (1.0,), (-1,))},
    ],
)
def test_impossible_figures_are_damage(tmp_path, changes):
    first, second = trained()
    records, (problem,) = read_records(stored(tmp_path, [first, replace(second, **changes)]))
    assert records == [first]
    assert (
        problem == f"algo-2.json is damaged: its figures of {next(iter(changes))} are impossible."
    )


def test_any_odd_value_gives_a_sound_page_or_is_damage(tmp_path):
    def places(node):
        for key, value in node.items() if isinstance(node, dict) else enumerate(node):
            yield node, key
            if isinstance(value, dict | list):
                yield from places(value)

    leader, other = trained(2, 3, starvation=Starvation(0.3))
    training = replace(leader.training, stretches=leader.training.stretches[16:20])
    leader = replace(leader, training=training, memory=Memory(8, (1.0, 2.0), (3, 4)))
    stored(tmp_path, [leader, replace(other, memory=None)])
    odd = [0, 0, 1, -1, -0.5, 5e-324, 1e-9, 2**32, 2**62, -(2**32), 1e308, 10**400, [], "?"]
    chance, opened = random.Random(0), 0
    for _ in range(150):
        data = dump(leader)
        spots = [*places(data["training"]), *places(data["memory"])]
        for node, key in chance.sample(spots, 2):
            node[key] = chance.choice(odd)
        (tmp_path / "algo-1.json").write_text(json.dumps(data))
        records, problems = read_records(tmp_path)
        assert all("is damaged" in problem for problem in problems)
        if not problems:
            opened += 1
            text, page = shown(records)
            assert not re.search(r"\b(nan|inf)\b", text + page)
            assert all(0 <= float(n) <= 100 for n in re.findall(r"[tmh]:(-?[\d.]+)%", page))
    assert opened > 10
