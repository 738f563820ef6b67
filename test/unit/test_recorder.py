"""Single cases of NCCL's recorder, on the model of it, and what each torch is told and lacks."""

from dataclasses import replace
from random import Random

import pytest
from harness.nccl_model import Job, Op

from trainlaunch.diagnose.hang import explain_hang, find_misorder
from trainlaunch.probe.recorder import SIZE_VARIABLES
from trainlaunch.runners.environment import Environment, keep_recorder

NEW, OLD = SIZE_VARIABLES
BARRIER, ITEM, SLEEP = Op("all_reduce_barrier", 1, size=1), Op("item", 8), Op("sleep", 9)


def ran(*programs, groups=(), version="2.13.0", **options):
    groups = {"0": list(range(len(programs))), **dict(groups)}
    job = Job(Random(0), groups, programs, version, **options)
    job.run()
    return job


def batch(*transfers, **options):
    return Op("batch", 2, size=4096, transfers=transfers, **options)


def single(kind, peer, **options):
    return Op("p2p", 3, size=4096, transfers=((kind, peer),), **options)


def hang(job):
    return explain_hang(job.states(with_lines=True), "Stuck")


def test_the_end_of_a_pipeline_is_blamed_and_not_its_head():
    def stage(rank):
        receive = [batch(("recv", rank + 1), group="1")] * (rank < 4)
        return [*receive, *[batch(("send", rank - 1), group="1")] * (rank > 1), ITEM]

    start = [BARRIER, replace(BARRIER, group="1")]
    stages = [[*start, *stage(rank), *stage(rank)] for rank in (1, 2, 3)]
    job = ran([BARRIER], *stages, [*start, *stage(4), SLEEP], groups={"1": [1, 2, 3, 4]})
    assert hang(job).headline == (
        "Stuck: rank 4 did not arrive, and rank 3 waits in recv from rank 4 at train.py:2 in train."
    )


def test_a_batch_that_is_still_connecting_names_its_peer():
    job = ran([BARRIER, batch(("recv", 2))], [BARRIER, SLEEP], [BARRIER, SLEEP])
    assert "rank 2 did not arrive, and rank 0 waits in recv from rank 2" in hang(job).headline


def test_a_receive_that_was_overtaken_is_found_once_the_stall_is_explained():
    start = [BARRIER, single("recv", 1), single("send", 2)]
    job = ran(
        [*start, single("recv", 1, is_async=True), single("send", 2), Op("wait", 4), ITEM],
        [BARRIER, single("send", 0), SLEEP],
        [BARRIER, single("recv", 0), single("recv", 0), SLEEP],
    )
    assert "rank 1 did not arrive, and rank 0 waits in recv from rank 1" in hang(job).headline


def test_only_counters_are_read_until_a_stall_is_to_be_explained():
    job = Job(
        Random(0), {"0": [0, 1]}, [[BARRIER, ITEM] * 20, [*[BARRIER, ITEM] * 15, SLEEP]], "2.13.0"
    )
    while job.run(turns=30):
        job.pulse()
    for _ in range(100):
        assert [pulse["pending"] for pulse in job.pulse()] == ["nccl", ""]
        assert [rank.recorder.nccl_is_pending() for rank in job.ranks] == [1, 0]
    assert all(rank.recorder.follows_nccl() for rank in job.ranks)
    assert [rank.entry_dumps for rank in job.ranks] == [0, 0]


def test_a_gpu_that_lags_behind_a_finished_collective():
    program = [BARRIER, BARRIER, Op("all_reduce", 2), ITEM]
    job = Job(Random(0), {"0": [0, 1, 2]}, [program] * 3, "2.13.0")
    job.ranks[1].is_gpu_dead = True
    job.run()
    cause = hang(job)
    assert cause.rank == 1
    assert "rank 1 did not finish a collective that the other ranks in it" in cause.headline


def test_a_broken_link_is_found_behind_those_that_wait_for_its_ranks():
    pair = [BARRIER, Op("all_reduce", 2, "1"), ITEM, BARRIER]
    rest = [BARRIER, BARRIER, ITEM]
    cause = hang(ran(rest, pair, pair, rest, rest, groups={"1": [1, 2]}, cut=["1"]))
    assert "every rank is waiting, ranks 1-2 wait in all_reduce #1 of group 1" in cause.headline
    assert cause.rank == 1


def test_opposite_orders_are_found_though_both_calls_were_issued():
    one, two = Op("all_reduce", 2, "1"), Op("all_reduce", 3, "2")
    job = ran(
        [BARRIER, BARRIER, ITEM],
        [BARRIER, one, two, one, two, BARRIER, ITEM],
        [BARRIER, one, two, two, one, BARRIER, ITEM],
        groups={"1": [1, 2], "2": [1, 2]},
    )
    cause = hang(job)
    assert cause.rank in (1, 2)
    assert cause.advice.startswith(f"Rank {cause.rank} is in all_reduce #2 of group")


def test_a_rank_without_answer_is_not_missed_in_a_group_that_lacks_it():
    start, call = [BARRIER, Op("all_reduce", 2, "1")], [Op("all_reduce", 2, "1"), ITEM]
    job = ran([BARRIER, SLEEP], start + call, [*start, SLEEP], groups={"1": [1, 2]})
    job.ranks[0].asleep_as = "holds the GIL"
    assert hang(job).headline.startswith("Stuck: rank 2 did not arrive")


def test_the_parts_of_a_captured_uneven_gather_are_not_compared():
    gather = Op("uneven_gather", 2, graph="capture")
    job = ran([BARRIER, gather, BARRIER, ITEM], [BARRIER, gather, SLEEP])
    assert find_misorder(job.states()) is None
    for rank in job.ranks:
        calls = rank.recorder.history(False)["calls"]
        assert {call["operation"] for call in calls} == {BARRIER.name}


@pytest.mark.parametrize("version", ["2.1.2", "2.5.1", "2.8.0+cu128"])
def test_an_older_torch_is_told_that_it_gets_stacks_only(version):
    job = ran([BARRIER, BARRIER, ITEM], [BARRIER, SLEEP], version=version)
    told = f"reading it takes torch 2.9, and this is {version}"
    assert job.pulse() == [{"completed": 0, "pending": "", "blind": told}] * 2
    reader = job.ranks[0].recorder
    assert reader.history(True)["blind"] == told
    assert reader.history(True)["calls"] == reader.collective_times() == []
    assert not reader.follows_nccl()
    assert hang(job).rank == 1


@pytest.mark.parametrize(
    ("version", "env", "gap"),
    [
        ("2.13.0", {}, {}),
        ("2.9.1", {OLD: "9"}, {}),
        ("2.9.0a0+50eac81", {NEW: "9"}, {}),
        ("2.10.0a0+b558c98", {}, {"blind": f"is switched off, so set {NEW}=2000"}),
        ("2.9.0", {}, {"blind": f"is switched off, so set {NEW}=2000"}),
        ("2.13.0", {OLD: "0"}, {"blind": f"is switched off, so set {OLD}=2000"}),
        ("2.13.0", {"TORCH_NCCL_BLOCKING_WAIT": "1"}, {"blind": "under TORCH_NCCL_BLOCKING_WAIT"}),
    ],
)
def test_what_a_torch_lacks_is_said(version, env, gap):
    pulse = ran([BARRIER], [BARRIER], version=version, env=env).pulse()[0]
    assert pulse.keys() - {"completed", "pending"} == gap.keys()
    assert all(words in pulse[kind] for kind, words in gap.items())


@pytest.mark.parametrize(
    ("given", "added"), [({}, {NEW: "2000"}), ({OLD: "0"}, {}), ({NEW: "50"}, {})]
)
def test_the_recorder_is_switched_on_unless_the_user_has_set_its_size(given, added):
    env = Environment(given)
    keep_recorder(env)
    assert {name: variable.value for name, variable in env.variables.items()} == added
