"""When a lack of progress is a stall."""

import random

import pytest

from trainlaunch.coordinator.controller import Controller
from trainlaunch.coordinator.events import HostConfig
from trainlaunch.coordinator.messages import Evidence, Stalled
from trainlaunch.diagnose.evidence import RankState
from trainlaunch.diagnose.stall import Cadence, Stall, StallTimer
from trainlaunch.errors import JobError
from trainlaunch.hardware.load import Load
from trainlaunch.job.settings import Limits, Settings, parse_setting
from trainlaunch.ranks.watch import Activity

WORKS, WAITS, IDLE = Load(True, True, 1), Load(True, False, 1), Load(False, False, 1)


@pytest.mark.parametrize(
    ("loads", "waiters", "is_busy"),
    [
        ([], 0, False),
        ([IDLE, IDLE], 0, False),
        ([WAITS, IDLE], 1, False),
        ([WAITS, WAITS], 1, True),
        ([WAITS, WORKS], 2, True),
        ([Load(True, None, 1)], 0, True),
    ],
)
def test_a_device_that_waits_is_told_from_one_that_works(loads, waiters, is_busy):
    activity = Activity([])
    activity.waiters = waiters
    assert activity.uses_a_device(loads) == is_busy


def test_the_limits_follow_the_longest_gap():
    plain, auto, given = Settings(), Settings(hang_timeout="auto"), Settings(hang_timeout=60.0)
    assert [plain.limits(gap) for gap in (None, 0.1, 20, 100)] == [
        Limits(*seconds, None) for seconds in ((300, 300), (30, 300), (100, 300), (500, 500))
    ]
    assert [auto.limits(gap).end for gap in (None, 0.1, 20, 600)] == [1800, 300, 300, 3000]
    assert [given.limits(gap) for gap in (None, 1)] == [Limits(60, 300, 60), Limits(30, 300, 60)]


def test_hang_timeout_takes_a_time_or_auto():
    given = (" Auto ", '"auto"', "5m", "none")
    assert [parse_setting("hang_timeout", it, "x") for it in given] == ["auto", "auto", 300, None]
    for bad in ("automatic", "0"):
        with pytest.raises(JobError, match=", or auto"):
            parse_setting("hang_timeout", bad, "x")


def test_gaps_count_from_the_20th_step_of_each_attempt_and_are_remembered():
    def stepped(cadence, ends, first=1):
        for steps, end in enumerate(ends, first):
            cadence.add(0, steps, end)
        return cadence.longest_gap

    first = Cadence()
    assert stepped(first, range(500, 519)) is None
    assert stepped(first, [558], first=20) == 40
    second = Cadence(first)
    assert stepped(second, range(1000, 1019)) is None
    assert stepped(second, [1019], first=20) == 40


def news(limits, busy=(), progress=(), seconds=700):
    """When the timer had news, and which. `busy` and `progress` hold seconds."""
    timer, found = StallTimer(0), []
    for now in range(1, seconds):
        if now in progress:
            timer.note_progress(now)
        elif now in busy:
            timer.note_busy(now)
        if timer.judge(now, limits):
            found.append((now, timer.level, timer.seconds))
    return found


AUTO, UNSET = Limits(30, 300, 300), Limits(30, 300, None)


def test_a_hang_is_explained_first_and_ended_later():
    assert news(AUTO) == [(30, Stall.STILL, 30), (300, Stall.STUCK, 300)]


def test_a_short_timeout_gives_no_warning_before_its_verdict():
    assert news(Limits(3, 300, 3)) == [(3, Stall.STUCK, 3)]


def test_a_busy_rank_is_explained_after_5_minutes_and_never_ended():
    assert news(Limits(3, 300, 3), busy=range(700)) == [(300, Stall.BUSY, 300)]


def test_a_hang_soon_after_the_start_is_not_first_called_busy():
    assert news(Limits(300, 300, None), busy=range(10)) == [(309, Stall.STUCK, 300)]


def test_only_progress_is_a_recovery():
    assert news(UNSET, busy=range(40, 100), progress=[100], seconds=140) == [
        (30, Stall.STUCK, 30),
        (40, Stall.MOVING, 0),
        (100, Stall.MOVING, 100),
        (130, Stall.STUCK, 30),
    ]


@pytest.mark.parametrize("seed", range(10))
def test_nothing_is_ended_within_the_timeout_of_progress_or_of_a_busy_rank(seed):
    draw = random.Random(seed)
    busy, progress = (set(draw.sample(range(700), 8)) for _ in range(2))
    ends = [now for now, level, _ in news(Limits(30, 300, 50), busy, progress) if level == 3]
    assert ends
    assert all(now - max(it for it in {0, *busy, *progress} if it <= now) == 50 for now in ends)


def test_a_host_may_change_its_level_while_another_has_yet_to_answer():
    config = HostConfig("algo-1", ("algo-1", "algo-2"), Settings(hang_timeout=600.0))
    controller = Controller(config, size=2)
    reports = [
        ("algo-1", Stalled(0, Stall.BUSY, 300)),
        ("algo-2", Stalled(0, Stall.STUCK, 600)),
        ("algo-1", Evidence(0, Stall.BUSY, (RankState(0, "algo-1"),), 300)),
        ("algo-1", Stalled(0, Stall.STILL, 30)),
        ("algo-2", Evidence(0, Stall.STUCK, (RankState(1, "algo-2"),), 600)),
    ]
    orders = [order for report in reports for order in controller.hear(*report)]
    assert orders[-1].cause.headline.startswith("No progress for 300 s")
