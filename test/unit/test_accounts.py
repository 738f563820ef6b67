"""Where the time of generated jobs goes, and how that is said."""

import json
import re
from pathlib import Path

import pytest
from harness.generated import STEP, Job, gpu

from trainlaunch.errors import JobError
from trainlaunch.job.settings import parse_setting
from trainlaunch.metrics.aggregator import Aggregator
from trainlaunch.metrics.reports import Metrics, Totals
from trainlaunch.metrics.wording import (
    closing_line,
    gpu_sentence,
    progress_line,
    recovery_line,
    straggler_line,
)
from trainlaunch.record.format import Seconds, Training
from trainlaunch.serial import dump
from trainlaunch.supervisor.resources import Series

WHOLE_STEP = 1.02 * STEP


def assert_time(job, **expected):
    seconds = job.training.seconds
    assert seconds.total == pytest.approx(job.now, abs=0.002)
    assert vars(seconds) == pytest.approx(vars(Seconds(**expected)), abs=0.005 * job.now)


def idle(job, seconds):
    job.now += seconds
    return job


def test_every_second_has_one_category_across_attempts():
    def work(step, rank):
        return {"input": 0.01, "save": 2.0 * (rank == 0 and step % 50 == 25)}

    job = idle(idle(Job(0, jitter=0), 4).launch(), 3).train(100, work)
    idle(idle(job, 0.5).end(hung=False), 1).launch()  # A crash.
    idle(job, 2).train(100, work)
    idle(idle(job, 31).end(hung=True), 1).launch()
    idle(idle(job, 2).train(100, work), 1.5).end()
    assert job.training.steps == 300
    steps = 300 * WHOLE_STEP
    assert_time(
        idle(job, 1), prepare=4, startup=3, steps=steps, input=3, pauses=12, stalled=31,
        restart=6.5, finish=2.5,
    )  # fmt: skip


def attempts(*ranges):
    job = Job(0, jitter=0)
    for first, steps in ranges:
        job.launch(first).train(steps, lambda *_: {"input": 0.01}).end(hung=False)
    return job


def test_steps_that_are_done_again_are_lost_time_and_no_training():
    job, step = attempts((0, 70), (40, 60)), WHOLE_STEP + 0.01
    assert_time(job, steps=100 * WHOLE_STEP, input=1, lost=30 * step)
    assert dump(job.training.attempts) == [
        {"first_step": 0, "lost_steps": 30},
        {"first_step": 40, "lost_steps": 0},
    ]
    assert job.training.step_time == pytest.approx(step, rel=0.01)
    assert job.said == [
        "Attempt 2 resumed at step 40. 30 steps (1.8 s) were lost.",
        "With a failure in every 4.3 s of training, the job should save every 4 steps (0.2 s), if "
        "a save takes a small part of that.",
    ]
    assert re.search("23% lost.* Restarts lost 30 of those steps.$", closing_line(job.training))
    assert "spent 64% of its time training" in progress_line(job.training, Training())


@pytest.mark.parametrize(
    ("ranges", "lost", "last_line"),
    [
        ([(0, 100), (99, 5)], [1, 0], "Attempt 2 resumed at step 99. 1 step (0.1 s) was lost."),
        ([(0, 100), (100, 1)], [0, 0], "Attempt 2 resumed at step 100. No steps were lost."),
        ([(0, 100), (None, 0), (98, 5)], [2, 0, 0], "Attempt 3 resumed at step 98. 2 steps"),
        ([(0, 100), (98, 2), (96, 5)], [4, 2, 0], "Attempt 3 resumed at step 96. 4 steps"),
        ([(0, 50), (48, 10), (0, 5)], [50, 10, 0], "Attempt 3 started over. 58 steps"),
        ([(0, 9), (0, 9), (0, 5)], [9, 9, 0], "Attempt 3 started over. 9 steps"),
        ([(500, 20), (0, 5)], [20, 0], "Attempt 2 started over. 20 steps"),
        ([(None, 0), (0, 5)], [0, 0], "Attempt 2 resumed at step 0. No steps were lost."),
        ([(None, 50), (None, 5)], [0, 0], "It is not known whether attempt 2 resumed"),
    ],
)
def test_what_each_restart_has_lost(ranges, lost, last_line):
    job = attempts(*ranges)
    assert [attempt.lost_steps for attempt in job.training.attempts] == lost
    assert job.said[-1].startswith(last_line)
    kinds = [finding.kind for finding in job.aggregator.findings]
    assert kinds == ["started_over"] * ("started over" in last_line)


def test_a_lasting_change_of_pace_is_soon_no_pause():
    job = Job(0, jitter=0).launch().train(90, lambda step, _: {"forward": 0.1 * (30 <= step < 60)})
    seconds = job.end().training.seconds
    # Its first three steps may come at the end of a window, with no later ones to judge them by.
    assert seconds.pauses <= 3 * 0.1
    assert seconds.steps + seconds.pauses == pytest.approx(90 * WHOLE_STEP + 3, abs=0.01)


@pytest.mark.parametrize(("cause", "category"), [("input", "input"), ("gc", "steps")])
def test_what_input_and_collections_cost_now_and_then_is_no_pause(cause, category):
    job = Job(0, jitter=0).launch()
    job.train(300, lambda step, rank: {cause: 0.1 * (rank == 2 and step % 6 == 5)})
    expected = {"steps": 300 * WHOLE_STEP, "input": 0}
    expected[category] += 5
    assert_time(job.end(), **expected)


@pytest.mark.parametrize(("hosts", "ranks", "who"), [(2, 1, 0), (2, 1, 1), (1, 2, 0), (1, 2, 1)])
def test_a_frequent_evaluation_on_one_rank_is_a_pause_of_the_job(hosts, ranks, who):
    def evaluate(step, rank):
        return {"evaluate": 0.08} if rank == who and step % 5 == 4 else {}

    job = Job(0, hosts, ranks, jitter=0).launch().train(200, evaluate)
    assert_time(job.end(), steps=200 * WHOLE_STEP, pauses=40 * 0.08)


def test_long_steps_are_no_pauses_if_they_are_common():
    job = Job(0, jitter=0).launch().train(300, lambda step, _: {"forward": 0.3 * (step % 5 < 2)})
    assert job.end().training.seconds.pauses < 0.03 * job.now


def test_a_stall_that_passes_and_work_before_a_hang():
    job = Job(0, jitter=0).launch().train(50)
    for rank in job.ranks:
        rank.builder.is_stalled = True
    idle(job, 40).report()
    assert_time(job, steps=50 * WHOLE_STEP, stalled=40)
    job.now -= 40
    job.train(50, lambda step, _: {"hook": 45 * (step == 50)})
    assert_time(idle(job, 100).end(hung=True), steps=100 * WHOLE_STEP, stalled=45 + 30, pauses=70)


def test_a_job_without_steps_never_leaves_its_startup():
    job = idle(idle(Job(0), 2).launch(), 30).end()
    assert job.training.steps == 0
    assert_time(idle(job, 1), prepare=2, startup=30, finish=1)


def test_the_record_does_not_grow_with_the_job():
    job, sizes = Job(0, hosts=1).launch(), []
    for _ in range(2):
        job.train(3000, lambda step, _: {"save": 60 * (step % 100 == 50)}).report()
        training = job.training
        sizes.append(len(json.dumps(dump(training))))
        assert sum(stretch.steps for stretch in training.stretches) == job.steps
        paused = sum(stretch.paused for stretch in training.stretches)
        assert paused == pytest.approx(job.steps * 0.6, rel=0.01)
    assert max(sizes) < 60_000


def test_a_series_keeps_its_peaks_and_its_means_in_few_points():
    series = Series()
    for second in range(20_000):
        series.add(float(second), 900 if second == 777 else second // 100 * (second % 2))
    assert 100 <= len(series.times) == len(series.peaks) == len(series.means) <= 200
    assert (max(series.peaks), series.peaks[-1], series.times[-1]) == (900, 199, 19_999)
    assert series.means[-1] == 99.5


@pytest.mark.parametrize("step", [0.00002, 0.05, 12.5])
def test_the_docs_patterns_read_our_lines_and_those_of_users_do_not(step):
    training = Training(1200, Seconds(startup=200 * step, steps=900 * step, input=300 * step))
    page = (Path(__file__).parents[2] / "docs/progress.md").read_text()
    patterns = dict(re.findall(r'"Name": "(.+)", "Regex": r"(.+)"', page))
    line = progress_line(training, Training())
    read = {name: float(re.search(pattern, line)[1]) for name, pattern in patterns.items()}
    assert list(read.values()) == [1200, step, 25, 64]

    job = Job(0, step=1).launch()
    job.ranks[0].gpu = gpu(0.2)
    (straggler,) = job.train(30, lambda _, rank: {"gc": 0.4 * (rank == 1)}).training.stragglers
    others = progress_line(training, training), closing_line(training), *job.said
    others += gpu_sentence([0.5], 1, 2), gpu_sentence([0.5, 1], 1, 2)
    for text in (line, *others, straggler_line(straggler), recovery_line(straggler)):
        assert not re.search(r"\w\s*=\s*[-.\d]|\w:\s+[-.\d]", f"trainlaunch: {text}")


def test_input_does_not_lag_behind_when_the_slow_host_reports_later():
    leader = Aggregator()
    leader.begin_attempt(1, 0)
    leader.hear("algo-2", Metrics(1, Totals(100, "optimizer", span=10, input=3)), 10)
    leader.hear("algo-1", Metrics(1, Totals(400, "optimizer", span=40)), 40)
    assert leader.training(40).seconds == Seconds(steps=28, input=12)


def test_the_pace_is_right_when_updates_follow_a_pass_over_the_data():
    earlier = Training(200, Seconds(steps=4), basis="batches")
    line = progress_line(Training(35, Seconds(startup=4, steps=1.75)), earlier)
    assert line.startswith("Trained 35 steps so far, lately at 0.05 s a step")


@pytest.mark.parametrize(
    ("value", "seconds"),
    [("30", 30), (" 5 min", 300), (1, 1), (True, 60), ("False", 0), (False, 0), ("off", 0), (0, 0)],
)
def test_progress_is_a_time_or_a_switch(value, seconds):
    assert parse_setting("progress", value, "a test") == seconds


def test_a_bad_progress_names_what_is_wanted():
    with pytest.raises(JobError, match="Set progress to a time such as 30s or 5m, or false"):
        parse_setting("progress", "often", "a test")
