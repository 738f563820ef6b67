"""Diagnosis on evidence that a machine without GPUs cannot produce."""

from dataclasses import replace

import pytest

from trainlaunch.diagnose.cause import Cause
from trainlaunch.diagnose.evidence import RankState, Recorded, Registration, Snapshot, rank_state
from trainlaunch.diagnose.hang import behind_secondary, explain_hang, find_misorder, where_late
from trainlaunch.diagnose.tracebacks import Frame, awaited_function
from trainlaunch.diagnose.verdict import Verdict, reason


def state(rank, *calls, line=1):
    reached = {f"{call.backend} {call.group}": call.number for call in calls if not call.p2p}
    snapshot = Snapshot((Frame("/code/train.py", line, "step"),), calls, reached, ("0", "1", "2"))
    return rank_state(RankState(rank, f"algo-{rank // 8 + 1}"), snapshot, None, "/code", str)


def nccl(number, operation="all_reduce", shape=(4,), group="0", **fields):
    fields = {"outputs": (shape,), "dtype": "Float", **fields}
    return Recorded("nccl", group, number, operation, (shape,), **fields)


def test_a_hang_reads_well_at_1000_ranks():
    waiting = (nccl(6), nccl(7, pending=True), nccl(8, pending=True))
    states = [state(n, *waiting) if n != 777 else state(n, nccl(6), line=50) for n in range(1000)]
    assert reason(Verdict(1, explain_hang(states, "No progress"))) == (
        "No progress: rank 777 did not arrive, and ranks 0-776, 778-999 wait in all_reduce #7 at "
        "train.py:1 in step.\n  rank 777 on algo-98, train.py:50 in step\n\n"
        "Rank 777 on algo-98\n    train.py:50 in step\n"
        "Ranks 0-776, 778-999 on algo-1, algo-2, algo-3 and 122 more (waiting)\n"
        "    train.py:1 in step\n"
    )


def test_groups_entered_in_opposite_orders():
    states = [
        state(0, nccl(1, group="1", pending=True)),
        state(1, nccl(1, group="2", pending=True)),
    ]
    cause = explain_hang(states, "No progress")
    assert "rank 1 did not arrive, and rank 0 waits in all_reduce #1 of group 1" in cause.headline
    assert cause.advice == "Rank 1 is in all_reduce #1 of group 2."


def test_when_all_have_arrived_nobody_is_said_to_be_absent():
    cause = explain_hang([state(n, nccl(1, pending=True)) for n in range(2)], "No progress")
    assert "every rank is waiting" in cause.headline
    assert "network" in cause.advice


def test_a_rank_that_hangs_after_its_peers_have_finished():
    states = [RankState(0, "algo-1", "exited"), RankState(1, "algo-1", "holds the GIL")]
    cause = explain_hang(states, "No progress")
    assert cause.headline.startswith("No progress: rank 0 finished, and no other rank is in a")
    assert cause.rank == 1


def test_ranks_that_a_stop_has_parted_are_not_told_to_save_faster():
    advice = where_late([state(0, nccl(1, "broadcast")), state(1, nccl(1))])
    assert ("only set a flag" in advice, "save faster" in advice) == (True, False)
    assert where_late([state(0)]).endswith("in step. If it was saving, save faster or less.")


def standing(rank, file, function, **fields):
    frames = (
        Frame("/code/train.py", 5, "main"),
        Frame(f"/site-packages/torch/{file}", 1, function),
    )
    snapshot = Snapshot(frames if file else (Frame("/code/train.py", 9, function),), **fields)
    return rank_state(RankState(rank, f"algo-{rank + 1}"), snapshot, None, "/code", str)


SET_UPS = {
    "a first collective": ("distributed/distributed_c10d.py", "barrier", {"backends": ("nccl",)}),
    "DDP": (
        "distributed/utils.py",
        "_verify_param_shape_across_processes",
        {"backends": ("nccl",)},
    ),
    "eager": (
        "distributed/distributed_c10d.py",
        "init_process_group",
        {"source": "backend.eager_connect_single_device(device)"},
    ),
}


@pytest.mark.parametrize(("file", "function", "fields"), SET_UPS.values(), ids=SET_UPS)
def test_ranks_that_stand_in_the_set_up_of_nccl(file, function, fields):
    assert awaited_function([Frame(f"/site-packages/torch/{file}", 1, function)])
    states = [standing(rank, file, function, **fields) for rank in range(3)]
    states = [
        replace(s, registration=Registration(s.rank, 3, "algo-1:7777", "waiting")) for s in states
    ]
    cause = explain_hang(states, "No progress")
    assert "every rank is waiting, ranks 0-2 wait in" in cause.headline
    assert all(words in cause.advice for words in ("security group", "EFA", "NCCL_DEBUG=INFO"))
    states[1] = standing(1, "", "download")
    assert "rank 1 did not arrive" in explain_hang(states, "No progress").headline


def test_different_first_calls_meet_in_one_set_up():
    calls = (SET_UPS["DDP"], SET_UPS["a first collective"])
    states = [standing(rank, *call[:2], **call[2]) for rank, call in enumerate(calls)]
    assert "still connecting" in explain_hang(states, "No progress").advice


@pytest.mark.parametrize(
    ("file", "function", "source"),
    [
        ("autograd/graph.py", "_engine_run_backward", ""),
        ("cuda/__init__.py", "synchronize", ""),
        ("", "main", "print(loss.item())"),
    ],
)
@pytest.mark.parametrize("culprit", [0, 1])
def test_with_nothing_recorded_a_rank_that_synchronizes_is_not_blamed(
    culprit, file, function, source
):
    states = [standing(rank, file, function, source=source) for rank in range(2)]
    states[culprit] = standing(culprit, "", "read_batch")
    cause = explain_hang(states, "No progress")
    assert cause.rank == culprit
    assert cause.advice.startswith(f"Rank {1 - culprit} may be waiting for one that it does not")


@pytest.mark.parametrize(
    ("numbers", "finding"),
    [
        ((1, 1, 1), "rank 1 is stopped, and ranks 0, 2 wait in all_reduce #1 at"),
        ((1, 1, 2), "rank 1 is stopped, and rank 0 waits in all_reduce #1 at"),
        ((1, 2, 1), "rank 1 is stopped, and ranks 0, 2 wait in all_reduce #1 at"),
        ((2, 1, 2), "rank 1 is stopped, and ranks 0, 2 wait in all_reduce #2 at"),
        ((0, 0, 0), "rank 1 is stopped."),
    ],
    ids=["all in one call", "one got through", "it ran on when asked", "it is behind", "no calls"],
)
def test_a_stopped_rank_is_at_fault_wherever_it_stands(numbers, finding):
    states = [state(r, *[nccl(n, pending=True)] * bool(n)) for r, n in enumerate(numbers)]
    states[1] = replace(states[1], state="stopped")
    timeout = Cause("RuntimeError: Timed out waiting 1000ms for recv", "algo-1", 0, timed_out=True)
    for cause in (explain_hang(states, "No progress"), behind_secondary(timeout, states)):
        assert cause.rank == 1
        assert f": {finding}" in cause.headline
        assert cause.advice.startswith("Its process is stopped")


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (nccl(1, "all_to_all", (3,)), nccl(1, "all_to_all", (9,))),
        (
            nccl(1, "all_gather", (1,), outputs=((4,),)),
            nccl(1, "all_gather", (3,), outputs=((4,),)),
        ),
        (nccl(1, shape=(2, 3)), nccl(1, shape=(6,))),
        (nccl(1, "send 0->1", p2p=True), nccl(1, "recv 1<-0", p2p=True)),
        (nccl(1, group="1"), nccl(1, "broadcast", group="2")),
        (nccl(1), Recorded("gloo", "0", 1, "barrier")),
    ],
)
def test_legal_differences(one, other):
    assert find_misorder([state(0, one), state(1, other)]) is None


def test_the_first_difference_is_named_and_the_minority_blamed():
    rest = (nccl(1), nccl(2), nccl(3))
    odd = (nccl(1), nccl(2, dtype="Half"), nccl(3, "broadcast"))
    cause = find_misorder([state(0, *odd), state(1, *rest), state(2, *rest)])
    assert cause.headline.startswith(
        "Ranks disagree on collective #2: rank 0 called all_reduce(half"
    )


def test_of_two_ranks_outside_any_collective_neither_is_blamed():
    places = ("train.py:9 in download", "train.py:27 in wait_for_file")
    states = [RankState(n, "algo-1", place=at, stack=(at,)) for n, at in enumerate(places)]
    cause = explain_hang(states, "Stuck")
    assert cause.rank is None
    assert cause.headline.endswith(f"rank 0 is at {places[0]}, and rank 1 is at {places[1]}.")


def test_without_any_probe_no_rank_is_blamed_for_a_hang():
    cause = explain_hang([RankState(n, "algo-1", "unknown") for n in range(2)], "Stuck")
    assert (cause.rank, cause.headline) == (None, "Stuck.")
