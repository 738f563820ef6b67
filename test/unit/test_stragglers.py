"""Who is named, and who is not, in generated jobs."""

import random
import re
from itertools import accumulate

import pytest
from harness.paces import PLACES, STEP, Job


def slow(rank, cause, share, onset=0, every=1, until=10**9):
    def extra(step, number):
        is_slow = number == rank and onset <= step < until and step % every == 0
        return {cause: share * every * STEP} if is_slow else {}

    return extra


def both(*extras):
    return lambda step, rank: {k: v for extra in extras for k, v in extra(step, rank).items()}


def chores(every, **seconds):
    return lambda step, rank: seconds if rank == 0 and step % every == every - 1 else {}


def said(job):
    return [line for _, line in job.lines]


@pytest.mark.parametrize("seed", range(40))
def test_a_slow_rank_is_named_once_with_its_cause_and_line(seed):
    choose = random.Random(seed)
    hosts, cause = choose.choice([2, 3, 4]), list(PLACES)[seed % 4]
    rank, share = choose.randrange(hosts), choose.choice([0.1, 0.15, 0.3, 1])
    onset, every = choose.choice([0, choose.randrange(20, 120)]), choose.choice([1, 1, 4, 7])
    job = Job(seed, hosts, nccl=seed % 5 == 0).launch()
    job.train(onset + 100, slow(rank, cause, share, onset, every))
    (found,) = job.training.stragglers
    assert (found.rank, found.host) == (rank, f"algo-{rank + 1}")
    assert (found.cause, found.place, found.now_and_then) == (cause, PLACES[cause], every > 1)
    assert found.slowdown == pytest.approx(share, rel=0.2, abs=0.03)
    assert [step - onset <= 50 for step, _ in job.lines] == [True]


@pytest.mark.parametrize("seed", range(20))
def test_jitter_evaluation_and_checkpoints_name_nobody(seed):
    choose = random.Random(seed)
    job = Job(seed, choose.choice([2, 3]), choose.choice([1, 2]), choose.choice([0.02, 0.1, 0.2]))
    pauses = both(
        chores(choose.randrange(5, 40), save=choose.uniform(0.01, 1)),
        chores(choose.randrange(5, 40), **{"unnamed chore": choose.uniform(0.05, 1)}),
        lambda step, rank: {"evaluate": 0.3 + rank / 10} if step % 17 == 0 else {},
        # All ranks alike: a new phase of the training, and the start of each epoch.
        lambda step, rank: {"forward": STEP * (step > 70), "input": 0.1 * (step % 30 == 0)},
    )
    assert said(job.launch().train(150, pauses)) == []


@pytest.mark.parametrize(
    ("gaps", "named"),
    [([5], []), ([5, 6], []), ([12, 30, 17], []), ([3, 7, 5, 2, 8], ["track.py:26 in upload"])],
)
def test_rank_0_may_do_io_between_steps_if_that_is_rare_or_keeps_a_schedule(gaps, named):
    steps = set(accumulate(gaps * 30))
    job = Job(0).launch()
    job.train(120, lambda step, rank: {"upload": 4 * STEP} if rank == 0 and step in steps else {})
    assert [it.place for it in job.training.stragglers] == named


@pytest.mark.parametrize("chore", ["collect to save", "evaluate inline"])
def test_a_chore_that_looks_like_a_part_of_the_step_is_a_pause(chore):
    job = Job(0, hosts=2).launch().train(120, chores(15, **{chore: 5 * STEP}))
    assert said(job) == []
    assert job.end().training.seconds.pauses == pytest.approx(8 * 5 * STEP, rel=0.05)


def test_steps_of_varied_length_are_no_pauses_and_checkpoints_among_them_are():
    lengths = random.Random(0).choices([0] * 7 + [1, 2, 3], k=200)
    longer = both(lambda step, _: {"forward": lengths[step] * STEP}, chores(50, save=1))
    job = Job(0, hosts=2).launch().train(200, longer).end()
    assert said(job) == []
    assert job.training.seconds.pauses == pytest.approx(4, abs=0.03 * job.now)


@pytest.mark.parametrize(
    ("work", "cause"), [("loss", "compute"), ("batch", "input"), ("future", "input")]
)
def test_input_without_a_loader_is_told_by_what_the_loop_calls(work, cause):
    job = Job(0, hosts=2).launch().train(40, slow(1, work, 0.5))
    assert [it.cause for it in job.training.stragglers] == [cause]


@pytest.mark.parametrize("seed", range(4))
def test_long_delays_stand_out_from_the_short_ones_that_all_ranks_have(seed):
    noise = random.Random(seed)
    hiccups = both(
        lambda *_: {"io": 0.4 * STEP * (noise.random() < 0.06)},
        slow(1, "compute", 0.3, onset=60, every=7),
    )
    job = Job(seed).launch().train(110, hiccups)
    assert [(it.rank, it.place) for it in job.training.stragglers] == [(1, PLACES["compute"])]


def test_the_sentence():
    job = Job(0, jitter=0).launch().train(40, slow(2, "input", 0.306))
    (line,) = said(job)
    assert re.fullmatch(
        "Rank 2 on algo-3 makes each step (28|29|30|31|32)% longer: "
        "it waits for input, at data.py:41 in decode.",
        line,
    )


def test_a_whole_slow_host_is_one_finding():
    job = Job(0, hosts=2, ranks=4).launch()
    job.train(60, lambda _, rank: {"forward": 0.3 * STEP * (rank >= 4)})
    (line,) = said(job)
    assert line.startswith("The whole of algo-2 (ranks 4-7) makes each step")
    assert job.training.stragglers[0].ranks == (4, 5, 6, 7)


def test_it_is_said_again_when_it_changes_and_when_it_is_over():
    phases = both(
        slow(1, "compute", 0.3, until=100),
        slow(2, "compute", 0.3, onset=100, until=200),
        slow(2, "input", 0.3, onset=200, until=300),
        slow(2, "input", 0.9, onset=300, until=400),
    )
    job = Job(1).launch().train(490, phases)
    found = [(it.rank, it.cause, round(it.slowdown, 1)) for it in job.training.stragglers]
    assert found == [(1, "compute", 0.3), (2, "compute", 0.3), (2, "input", 0.3), (2, "input", 0.9)]
    assert said(job)[-1] == "The other ranks no longer wait for rank 2 on algo-3."


def test_a_straggler_is_found_between_checkpoints_late_in_a_job():
    job = Job(0, hosts=2).launch()
    job.train(1560, both(chores(20, save=0.4), slow(1, "compute", 0.12, onset=1500)))
    assert [(it.rank, it.place) for it in job.training.stragglers] == [(1, PLACES["compute"])]
    # What bounds the cost inside a rank.
    assert job.ranks[0].samples / job.steps < 6


@pytest.mark.parametrize("hosts", [1, 3])
def test_when_all_are_starved_none_is_a_straggler(hosts):
    job = Job(0, hosts, jitter=0).launch().train(90, lambda *_: {"input": 1.02 * STEP})
    (line,) = said(job)
    assert line.startswith("All ranks wait for input, for 50% of the steps' time, at data.py:41 in")
    assert job.training.stragglers == ()


def test_hosts_that_train_apart_are_not_compared():
    quick, slower = Job(0, hosts=1).launch(), Job(1, hosts=1).launch()
    quick.train(60)
    slower.train(60, slow(0, "compute", 0.5))
    quick.overseer.hear("algo-2", slower.pace("algo-1"), quick.now)
    assert quick.overseer.review() == []
