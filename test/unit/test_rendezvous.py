"""The words for a rendezvous that cannot complete."""

import re
from dataclasses import replace

import pytest

from trainlaunch.diagnose.cause import Cause
from trainlaunch.diagnose.evidence import Call, RankState, Registration
from trainlaunch.diagnose.hang import behind_secondary, explain_hang
from trainlaunch.diagnose.rendezvous import Member, find_obstacles

LOCAL = "localhost:29500"


def member(host, rank, size=2, address="algo-1:7777", stage="waiting", **more):
    return Member(f"algo-{host}", Registration(rank, size, address, stage, **more))


def joined(*values, **more):
    return member(*values, stage="joined", **more)


def said(*members, overdue):
    text = " ".join(obstacle.text for obstacle in find_obstacles(members, overdue=overdue))
    # Users' metric patterns run over our lines too.
    assert not re.search(r"=\d|: \d", text)
    return text


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"launcher": "Lightning"}, "NODE_RANK SM_HOSTS SM_CURRENT_HOST num_nodes runner=torchrun"),
        ({"of_agent": True}, "--node-rank SM_HOSTS"),
        ({"launcher": "something new"}, "SM_HOSTS runner=torchrun"),
    ],
)
def test_two_hosts_that_claim_one_rank_are_told_at_once_what_to_set(more, words):
    text = said(member(1, 0, **more), member(2, 0, **more), overdue=False)
    assert re.match(r"2 hosts \(algo-1, algo-2\) claim (node )?rank 0 of 2 at algo-1:7777\.", text)
    assert [word for word in words.split() if word not in text] == []


def test_so_are_two_processes_and_ranks_with_other_sizes():
    assert said(member(1, 1), member(1, 1), overdue=False).startswith("2 processes on algo-1 claim")
    sizes = said(member(1, 0, 2), member(2, 1, 4), overdue=False)
    assert "It is 2 for rank 0 on algo-1; 4 for rank 1 on algo-2." in sizes


@pytest.mark.parametrize(
    "members",
    [
        [member(h, r, 2, LOCAL) for h in (1, 2) for r in (0, 1)],
        [member(1, 0, 1), member(2, 0, 1)],
        [joined(1, 0), joined(2, 1), member(1, 0), member(2, 1)],
        [joined(1, 0), joined(1, 1), member(1, 0, 3), member(1, 1, 3), member(2, 2, 3)],
        [member(1, 0, stage="assigned"), member(2, 0, stage="assigned")],
        [joined(1, 0, 2, "0.0.0.0:7777"), joined(2, 1)],
        [member(1, 0, of_agent=True), member(2, 1, of_agent=True), member(1, 0), member(1, 1)],
    ],
    ids=["a-world-each", "of-one", "again", "then-larger", "no-group", "two-names", "agents"],
)
def test_nothing_is_said_of_a_healthy_job(members):
    assert said(*members, overdue=False) == said(*members, overdue=True) == ""


@pytest.mark.parametrize(
    ("members", "words"),
    [
        (
            [member(1, 0)],
            "1 of 2 ranks came to the rendezvous at algo-1:7777. It lacks rank 1, and ",
        ),
        ([member(1, 0, 6), joined(2, 3, 6)], "lacks ranks 1-2, 4-5, and rank 0 on algo-1 waits."),
        ([member(1, 0, 10**12)], "It lacks ranks 1-999999999999,"),
        (
            [member(1, 0), member(2, 1, stage="assigned")],
            "init_process_group yet from rank 1 on algo-2",
        ),
        ([member(1, 0, launcher="Lightning")], "where LOCAL_RANK is set"),
        ([joined(1, 0, of_agent=True)], "1 of 2 torchrun nodes came"),
        ([member(1, 0, 3, "0.0.0.0:7777"), member(2, 1, 3)], "2 of 3 ranks came"),
        ([member(1, 0, 2, LOCAL), member(2, 0, 2, LOCAL)], "1 of 2 ranks came"),
        ([member(1, 0, 2, LOCAL), member(2, 1, 2, LOCAL)], "A loopback address leads each host to"),
        ([member(1, 0), member(2, 1, 2, "algo-2:7777")], "algo-2:7777 for rank 1 on algo-2."),
    ],
)
def test_what_a_late_rank_could_explain_is_said_only_after_a_wait(members, words):
    assert said(*members, overdue=False) == ""
    assert words in said(*members, overdue=True)


def standing(*members):
    inside = {"inside": "init_process_group", "place": "fit.py:3"}
    return [RankState(place.rank, host, registration=place, **inside) for host, place in members]


def test_a_hang_in_the_rendezvous_is_not_put_down_to_the_network():
    twice = explain_hang(standing(member(1, 0), member(2, 0)), "No progress")
    assert twice.headline.startswith("No progress: 2 hosts (algo-1, algo-2) claim rank 0 of 2")
    assert (twice.host, twice.place, twice.retry) == ("algo-2", "fit.py:3", False)
    assert "1 of 2 ranks came" in twice.advice
    alone = explain_hang(standing(member(1, 0)), "No progress")
    assert alone.headline.startswith("No progress: 1 of 2 ranks came")
    assert "network" not in twice.advice + alone.advice
    assert "network" in explain_hang(standing(member(1, 0), member(2, 1)), "No progress").advice


def test_a_missing_rank_that_is_running_is_shown_with_its_line():
    late = RankState(1, "algo-2", place="fit.py:2")
    cause = explain_hang([*standing(member(1, 0)), late], "No progress")
    assert (cause.rank, cause.place) == (1, "fit.py:2")
    assert cause.advice.startswith("1 of 2 ranks came")


def test_torchs_own_timeout_gets_the_same_explanation():
    lost = Cause("Connection closed", "algo-1", 0, is_secondary=True)
    states = standing(member(1, 0))
    assert "1 of 2 ranks came" in behind_secondary(replace(lost, timed_out=True), states).headline
    assert behind_secondary(lost, states) is None


def own_group(host, tensors, late=None, state="running"):
    """Two ranks on localhost. Both wait in an all-reduce, unless one is `late`."""
    call = Call("gloo 0", 15, "all_reduce", tensors, f"all_reduce {tensors}", True, "train.py:9")
    return [
        RankState(
            rank,
            f"algo-{host}",
            state,
            "train.py:8" if rank == late else "train.py:9",
            calls=() if rank == late or state == "exited" else (call,),
            reached={"gloo 0": 14 if rank == late else 15},
            registration=Registration(rank, 2, LOCAL, "joined"),
        )
        for rank in (0, 1)
    ]


@pytest.mark.parametrize(
    ("first", "blamed"),
    [
        (own_group(1, "float[2]", late=0), "algo-1"),
        (own_group(1, "float[1]", late=0), "algo-1"),
        (own_group(1, "float[2]", state="exited"), "algo-2"),
        ([RankState(0, "algo-1", "exited")], "algo-2"),
    ],
)
def test_hosts_with_groups_of_their_own_are_not_compared(first, blamed):
    cause = explain_hang([*first, *own_group(2, "float[1]", late=0)], "No progress")
    assert cause.headline.startswith("No progress: rank 0 did not arrive, and rank 1 waits")
    assert (cause.host, cause.place) == (blamed, "train.py:8")


def test_nor_when_torch_times_out_on_one_of_them():
    states = [*own_group(1, "float[2]", late=0), *own_group(2, "float[1]", late=1)]
    cause = behind_secondary(Cause("Timed out", "algo-2", 0, timed_out=True), states)
    assert (cause.host, cause.rank) == ("algo-2", 1)
