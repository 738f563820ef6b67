"""Who is named, and who is not, in generated jobs. 400 of their usual steps take about 20 s."""

import random
import re

import pytest
from harness.generated import PLACES, STEP, Job, gpu

from trainlaunch.metrics.stragglers import _worst_place


def slow(rank, cause, share, onset=0, every=1, until=10**9, step=STEP):
    def extra(number, own):
        is_slow = own == rank and onset <= number < until and number % every == 0
        return {cause: share * every * step} if is_slow else {}

    return extra


def both(*extras):
    return lambda step, rank: {k: v for extra in extras for k, v in extra(step, rank).items()}


def hooks(every, **seconds):
    return lambda step, rank: seconds if rank == 0 and step % every == every - 1 else {}


def named(job):
    return [(it.rank, it.cause) for it in job.training.stragglers]


@pytest.mark.parametrize("seed", range(16))
def test_a_slow_rank_is_named_once_with_its_cause_and_line(seed):
    choose = random.Random(seed)
    hosts, cause = choose.choice([2, 3, 4]), list(PLACES)[seed % 4]
    rank, share = choose.randrange(hosts), choose.choice([0.12, 0.15, 0.3, 1])
    step, onset = choose.choice([0.05, 0.2, 1]), choose.choice([0, choose.randrange(20, 120)])
    job = Job(seed, hosts, step=step, collective=choose.choice([0.02, 0.1])).launch().train(onset)
    steps = max(50, round(30 / step / (1 + share)))
    (found,) = job.train(steps, slow(rank, cause, share, step=step)).training.stragglers
    assert (found.rank, found.host, found.now_and_then) == (rank, f"algo-{rank + 1}", False)
    assert (found.cause, found.place) == (cause, PLACES[cause])
    assert found.slowdown == pytest.approx(share, rel=0.25, abs=0.03)
    assert len(job.said) == 1


@pytest.mark.parametrize(("cause", "every"), [("gc", 4), ("gc", 30), ("input", 12)])
def test_rare_collections_and_waits_for_input_add_up_to_a_straggler(cause, every):
    job = Job(0).launch().train(900, slow(1, cause, 0.2, every=every))
    assert named(job) == [(1, cause)]
    assert job.training.stragglers[0].now_and_then


@pytest.mark.parametrize("seed", range(8))
def test_jitter_evaluation_and_checkpoints_name_nobody(seed):
    choose = random.Random(seed)
    job = Job(seed, choose.choice([2, 3]), choose.choice([1, 2]), choose.choice([0.02, 0.05]))
    pauses = both(
        hooks(choose.randrange(10, 40), save=choose.choice([0.03, 0.08, 1])),
        hooks(choose.randrange(5, 40), evaluate=choose.choice([0.03, 0.08, 1])),
        # All ranks alike: a new phase of the training, and the start of each epoch.
        lambda step, rank: {"forward": STEP * (step > 270), "input": 0.1 * (step % 30 == 0)},
    )
    assert job.launch().train(700, pauses).said == []


@pytest.mark.parametrize(("step", "steps", "share"), [(0.05, 5, 1.8), (0.05, 80, 1), (5, 5, 1.8)])
def test_a_blip_names_nobody(step, steps, share):
    blip = slow(1, "compute", share, onset=40, until=40 + steps, step=step)
    assert Job(0, step=step).launch().train(round(40 + steps + 30 / step + 20), blip).said == []


def test_chance_names_nobody_in_an_hour_and_a_real_straggler_is_still_named_then():
    job = Job(7, hosts=2, jitter=0.1, step=2).launch().train(1500)
    assert named(job) == []
    assert named(job.train(50, slow(1, "compute", 0.25, step=2))) == [(1, "compute")]


def test_the_sentence():
    (line,) = Job(0, jitter=0).launch().train(400, slow(2, "input", 0.306)).said
    assert re.fullmatch(
        "Rank 2 on algo-3 makes each step (28|29|30|31|32)% longer: "
        "it waits for input, at data.py:41 in decode.",
        line,
    )


def test_all_that_a_rank_does_at_one_line_counts_for_that_line():
    lines = {"compute train.py:8": 0.06, "sync train.py:8": 0.01, "compute train.py:9": 0.02}
    others = {"compute train.py:8": 0.02, "sync train.py:8": 0.01, "compute train.py:9": 0.01}
    assert _worst_place(lines, others, "") == ("train.py:8", pytest.approx(0.04))


def test_a_whole_slow_host_is_one_straggler():
    job = Job(0, hosts=2, ranks=4, step=0.2).launch()
    (line,) = job.train(100, lambda _, rank: {"forward": 0.06 * (rank >= 4)}).said
    assert line.startswith("The whole of algo-2 (ranks 4-7) makes each step")


def test_to_mend_one_of_two_equally_slow_ranks_would_gain_nothing():
    job = Job(0, hosts=4, step=0.2).launch()
    assert job.train(200, lambda _, rank: {"compute": 0.06 * (rank % 2)}).said == []


def test_it_is_said_again_when_it_changes_and_when_it_is_over():
    phases = both(
        slow(1, "compute", 0.3, until=100, step=0.5),
        slow(2, "compute", 0.3, onset=100, until=200, step=0.5),
        slow(2, "input", 0.3, onset=200, until=300, step=0.5),
    )
    job = Job(1, step=0.5).launch().train(380, phases)
    assert named(job) == [(1, "compute"), (2, "compute"), (2, "input")]
    assert job.said[-1] == "The other ranks no longer wait for rank 2 on algo-3."


def test_a_straggler_is_found_between_checkpoints_late_in_a_job():
    job = Job(0, hosts=2, step=0.2).launch()
    job.train(700, both(hooks(20, save=2), slow(1, "compute", 0.15, onset=550, step=0.2)))
    assert [(it.rank, it.place) for it in job.training.stragglers] == [(1, PLACES["compute"])]


@pytest.mark.parametrize("hosts", [1, 3])
def test_when_all_are_starved_none_is_a_straggler(hosts):
    (line,) = Job(0, hosts, jitter=0).launch().train(300, lambda *_: {"input": 1.02 * STEP}).said
    assert line.startswith("All ranks wait for input, for 50% of the steps' time, at data.py:41 in")


@pytest.mark.parametrize(
    ("peers_loader", "words"),
    [(0.97, "All ranks wait for input, for 50%"), (0.3, "Rank 0 on algo-1 makes each step")],
)
def test_a_rank_that_takes_the_whole_wait_is_named_only_if_its_peers_loader_keeps_up(
    peers_loader, words
):
    job = Job(0, hosts=2, jitter=0).launch()
    job.ranks[0].loader, job.ranks[1].loader = 1.0, peers_loader
    (line,) = job.train(300, slow(0, "input", 1.02)).said
    assert line.startswith(words)
    assert "at data.py:41 in decode (in a data-loader worker)" in line


@pytest.mark.parametrize(("peers_share", "expected"), [(0.1, []), (0.0, [(0, "compute")])])
def test_a_rank_that_waits_for_a_core_is_named_only_if_its_peers_do_not(peers_share, expected):
    job = Job(0, hosts=2, step=0.2).launch()
    job.ranks[0].queued, job.ranks[1].queued = peers_share + 0.17, peers_share
    assert named(job.train(150, slow(0, "forward", 0.2, step=0.2))) == expected


@pytest.mark.parametrize(("load", "expected"), [(0.99, []), (0.7, [(1, "input")])])
def test_a_slow_cpu_is_named_only_if_its_gpu_is_idle(load, expected):
    job = Job(0, hosts=2, step=0.2).launch()
    job.ranks[0].gpu, job.ranks[1].gpu = gpu(0.99), gpu(load)
    assert named(job.train(150, slow(1, "input", 0.3, step=0.2))) == expected


def test_hosts_that_train_apart_are_not_compared():
    quick, slower = Job(0, hosts=1).launch(), Job(1, hosts=1).launch()
    slower.ranks[0].builder.rank = 1
    slower.report = lambda *_: None
    for _ in range(40):
        quick.train(20)
        slower.train(13, slow(0, "compute", 0.5))
        assert quick.aggregator.hear("algo-2", slower.metrics("algo-1"), quick.now) == []
    assert quick.said == []
