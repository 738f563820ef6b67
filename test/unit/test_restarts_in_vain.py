"""When the leader stops restarting, and which attempt's cause leads the reason."""

from dataclasses import replace

import pytest

from trainlaunch.diagnose.cause import Cause, StepRange
from trainlaunch.diagnose.restarts import given_up, with_leading_cause
from trainlaunch.diagnose.verdict import Verdict

CAUSE = Cause("ValueError: bad batch", "algo-1", 0, "train.py:9 in step", retry=True)
NONE = StepRange()


def steps(first, count, **more):
    return StepRange(count, first, None if first is None else first + count, **more)


def failed(step_range, **cause):
    return Verdict(1, replace(CAUSE, **cause), step_range=step_range)


@pytest.mark.parametrize(
    ("ranges", "stops"),
    [
        ([steps(0, 437), steps(400, 37), steps(400, 37)], True),
        ([steps(0, 437), steps(400, 20), steps(400, 30)], True),
        ([steps(0, 437), steps(400, 37)], False),
        ([steps(0, 437), steps(400, 37), steps(400, 38)], False),
        ([steps(0, 437), steps(400, 50), steps(400, 20), steps(400, 30)], True),
        # It has not come as far as at first, but it has saved.
        ([steps(0, 100), steps(50, 40), steps(80, 15)], False),
        ([steps(0, 900), StepRange(500, 800, 300), StepRange(500, 200, 100)], False),
        ([steps(0, 437), NONE, NONE], True),
        ([steps(0, 41), steps(0, 41), steps(0, 41)], True),
        # It may restore the weights alone.
        ([steps(0, 41), steps(0, 30), steps(0, 20)], False),
        ([steps(0, 41, has_written=True, checksum=it) for it in ("", "[1.5]", "[1.2]")], False),
        ([steps(0, 41, has_written=True, checksum=it) for it in ("", "[1.5]", "[1.5]")], True),
        ([steps(None, 13, has_written=True), steps(None, 3), steps(None, 3)], True),
        ([steps(None, 13, has_written=True)] * 3, False),
        ([NONE] * 3, True),
        ([StepRange(seconds=3600)] * 3, False),
        # Steps are not counted.
        ([None] * 3, False),
    ],
)
def test_three_attempts_that_get_no_further_are_the_last(ranges, stops):
    assert bool(given_up([failed(it) for it in ranges])) == stops


@pytest.mark.parametrize(
    ("other", "stops"),
    [
        ({"rank": 3, "host": "algo-2"}, True),
        ({"headline": "ValueError: bad batch 17 at 0x7f3a"}, True),
        ({"headline": "OSError: connection reset"}, False),
        ({"place": "train.py:20 in step"}, False),
    ],
)
def test_which_failures_are_alike(other, stops):
    same = failed(steps(400, 37), headline="ValueError: bad batch 1 at 0x1")
    last = replace(same, cause=replace(same.cause, **other))
    assert bool(given_up([same, same, last])) == stops


def test_with_no_steps_to_go_by_a_number_in_the_message_may_be_progress():
    assert not given_up([failed(NONE, headline=f"Crashed in round {n}") for n in (5, 10, 15)])


@pytest.mark.parametrize(
    ("later", "leading"),
    [
        ([failed(NONE)], 1),
        ([failed(NONE), failed(steps(10, 5))], 3),
        ([failed(steps(10, 5), headline="Hung"), failed(NONE)], 2),
        ([failed(NONE, broken="GPU 3")], 2),
        ([failed(NONE, rank=None)], 2),
        ([failed(None)], 2),
    ],
)
def test_the_last_attempt_that_trained_leads(later, leading):
    assert with_leading_cause([failed(steps(0, 15), headline="Killed"), *later])[0] == leading


def test_the_checkpoint_is_suspected_only_of_a_new_failure_that_it_could_cause():
    trained = failed(steps(0, 15))
    assert with_leading_cause([trained, failed(NONE)]) == (2, failed(NONE))
    refused = failed(NONE, headline="unrecognized arguments: --resum", retry=False)
    aftermath = with_leading_cause([trained, refused], has_args=True)[1].aftermath
    assert (aftermath.endswith("Check restart_args."), "checkpoint" in aftermath) == (True, False)
    missing = failed(NONE, headline="FileNotFoundError: ckpt.pt")
    aftermath = with_leading_cause([trained, missing], has_args=True)[1].aftermath
    assert "Check restart_args. The last checkpoint may be unfinished, or none had" in aftermath


def test_a_rank_that_has_made_only_the_checkpointers_own_step_does_not_give_the_first():
    assert (steps(0, 1) | steps(20, 3)).first_step == (steps(20, 3) | steps(0, 1)).first_step == 20
