"""What the ranks' claims show, and the words for a rendezvous that cannot complete."""

import re
from dataclasses import replace

import pytest

from trainlaunch.diagnose.cause import Cause
from trainlaunch.diagnose.evidence import RankState, Registration
from trainlaunch.diagnose.hang import behind_secondary, explain_hang
from trainlaunch.diagnose.rendezvous import Seat, find_obstacles, is_one_world, reaches_beyond

LOCAL = "localhost:29500"


def seat(host, rank, size=2, address="algo-1:7777", stage="waiting", **more):
    return Seat(f"algo-{host}", Registration(rank, size, address, stage, **more))


def joined(*values, **more):
    return seat(*values, stage="joined", **more)


def said(*seats, overdue):
    text = " ".join(obstacle.text for obstacle in find_obstacles(seats, overdue=overdue))
    # Users' metric patterns run over our lines too.
    assert not re.search(r"=\d|: \d", text)
    return text


@pytest.mark.parametrize(
    ("seats", "at_once", "when_overdue"),
    [
        ([seat(1, 0), seat(2, 1)], True, True),
        ([seat(1, 0, 4, stage="assigned"), seat(2, 2, 4, stage="assigned")], True, True),
        ([seat(1, 0, of_agent=True), seat(2, 1, of_agent=True)], True, True),
        ([seat(1, 0), seat(2, 0)], True, True),
        ([joined(1, 0, 2, "0.0.0.0:7777"), seat(2, 1)], True, True),
        ([joined(1, 0, 2, ""), joined(2, 1, 2, "")], True, True),
        ([seat(1, 0, 2, LOCAL), seat(2, 1, 2, LOCAL)], False, True),
        ([joined(1, 0, 1), joined(2, 0, 1)], False, False),
        ([joined(h, r, 2, LOCAL) for h in (1, 2) for r in (0, 1)], False, False),
        ([joined(h, r, 2, "") for h in (1, 2) for r in (0, 1)], False, False),
        ([joined(h, r, 2, f"algo-{h}:1") for h in (1, 2) for r in (0, 1)], False, False),
        ([seat(1, 0, 2), seat(2, 1, 3)], False, False),
        ([seat(1, 0), seat(1, 1)], False, False),
    ],
)
def test_one_world(seats, at_once, when_overdue):
    assert is_one_world(seats, 2, overdue=False) == at_once
    assert is_one_world(seats, 2, overdue=True) == when_overdue


def test_a_world_that_a_host_fills_does_not_reach_beyond_it():
    assert reaches_beyond("a", [Registration(0, 4), Registration(1, 4)])
    assert not reaches_beyond("a", [Registration(0, 2), Registration(1, 2), Registration(0, 1)])


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"launcher": "Lightning"}, "NODE_RANK SM_HOSTS SM_CURRENT_HOST num_nodes runner=torchrun"),
        ({"of_agent": True}, "--node-rank SM_HOSTS"),
        ({"launcher": "something new"}, "SM_HOSTS runner=torchrun"),
    ],
)
def test_two_hosts_that_claim_one_rank_are_told_at_once_what_to_set(more, words):
    text = said(seat(1, 0, **more), seat(2, 0, **more), overdue=False)
    assert re.match(r"2 hosts \(algo-1, algo-2\) claim (node )?rank 0 of 2 at algo-1:7777\.", text)
    assert [word for word in words.split() if word not in text] == []


def test_so_are_two_processes_and_ranks_with_other_sizes():
    assert said(seat(1, 1), seat(1, 1), overdue=False).startswith("2 processes on algo-1 claim")
    sizes = said(seat(1, 0, 2), seat(2, 1, 4), overdue=False)
    assert "It is 2 for rank 0 on algo-1; 4 for rank 1 on algo-2." in sizes


@pytest.mark.parametrize(
    "seats",
    [
        [seat(h, r, 2, LOCAL) for h in (1, 2) for r in (0, 1)],
        [seat(1, 0, 1), seat(2, 0, 1)],
        [joined(1, 0), joined(2, 1), seat(1, 0), seat(2, 1)],
        [joined(1, 0), joined(1, 1), seat(1, 0, 3), seat(1, 1, 3), seat(2, 2, 3)],
        [seat(1, 0, stage="assigned"), seat(2, 0, stage="assigned")],
        [joined(1, 0, 2, "0.0.0.0:7777"), joined(2, 1)],
        [seat(1, 0, of_agent=True), seat(2, 1, of_agent=True), seat(1, 0), seat(1, 1)],
    ],
    ids=["a-world-each", "of-one", "again", "then-larger", "no-group", "two-names", "agents"],
)
def test_nothing_is_said_of_a_healthy_job(seats):
    assert said(*seats, overdue=False) == said(*seats, overdue=True) == ""


@pytest.mark.parametrize(
    ("seats", "words"),
    [
        ([seat(1, 0)], "1 of 2 ranks came to the rendezvous at algo-1:7777. It lacks rank 1, and "),
        ([seat(1, 0, 6), joined(2, 3, 6)], "lacks ranks 1-2, 4-5, and rank 0 on algo-1 waits."),
        ([seat(1, 0, 10**12)], "It lacks ranks 1-999999999999,"),
        (
            [seat(1, 0), seat(2, 1, stage="assigned")],
            "init_process_group yet from rank 1 on algo-2",
        ),
        ([seat(1, 0, launcher="Lightning")], "where LOCAL_RANK is set"),
        ([joined(1, 0, of_agent=True)], "1 of 2 torchrun nodes came"),
        ([seat(1, 0, 3, "0.0.0.0:7777"), seat(2, 1, 3)], "2 of 3 ranks came"),
        ([seat(1, 0, 2, LOCAL), seat(2, 0, 2, LOCAL)], "1 of 2 ranks came"),
        ([seat(1, 0, 2, LOCAL), seat(2, 1, 2, LOCAL)], "A loopback address leads each host to"),
        ([seat(1, 0), seat(2, 1, 2, "algo-2:7777")], "algo-2:7777 for rank 1 on algo-2."),
    ],
)
def test_what_a_late_rank_could_explain_is_said_only_after_a_wait(seats, words):
    assert said(*seats, overdue=False) == ""
    assert words in said(*seats, overdue=True)


def standing(*seats):
    inside = {"inside": "init_process_group", "place": "fit.py:3"}
    return [RankState(claim.rank, host, claim=claim, **inside) for host, claim in seats]


def test_a_hang_in_the_rendezvous_is_not_put_down_to_the_network():
    twice = explain_hang(standing(seat(1, 0), seat(2, 0)), "No progress")
    assert twice.headline.startswith("No progress: 2 hosts (algo-1, algo-2) claim rank 0 of 2")
    assert (twice.host, twice.place, twice.retry) == ("algo-2", "fit.py:3", False)
    assert "1 of 2 ranks came" in twice.advice
    alone = explain_hang(standing(seat(1, 0)), "No progress")
    assert alone.headline.startswith("No progress: 1 of 2 ranks came")
    assert "network" not in twice.advice + alone.advice
    assert "network" in explain_hang(standing(seat(1, 0), seat(2, 1)), "No progress").advice


def test_a_missing_rank_that_is_running_is_shown_with_its_line():
    late = RankState(1, "algo-2", place="fit.py:2")
    cause = explain_hang([*standing(seat(1, 0)), late], "No progress")
    assert (cause.rank, cause.place) == (1, "fit.py:2")
    assert cause.advice.startswith("1 of 2 ranks came")


def test_torchs_own_timeout_gets_the_same_explanation():
    lost = Cause("Connection closed", "algo-1", 0, is_secondary=True)
    states = standing(seat(1, 0))
    assert "1 of 2 ranks came" in behind_secondary(replace(lost, timed_out=True), states).headline
    assert behind_secondary(lost, states) is None
