"""Each row of the table of findings, in generated jobs."""

import random
import re
from dataclasses import replace

import pytest
from harness.generated import Job, gpu

STEP = 0.2


def found(job):
    assert [it.message for it in job.aggregator.findings] == job.said[
        -len(job.aggregator.findings) :
    ]
    return {it.kind: it for it in job.aggregator.findings}


def cost(job):
    return int(re.search(r"costs (\d+)% of each step", found(job)["uneven_work"].message)[1])


@pytest.mark.parametrize(("hosts", "ranks"), [(2, 1), (1, 4), (3, 4)])
def test_ranks_that_are_slow_in_turn_have_uneven_work(hosts, ranks):
    size = hosts * ranks
    job = Job(0, hosts, ranks, step=STEP, collective=0.3).launch()
    job.train(150, lambda step, rank: {"forward": STEP * (step % min(size, 4) == rank % 4)})
    # With even work, each rank would have its share of the one long part.
    assert cost(job) == pytest.approx(100 * (1 - 1 / min(size, 4)) / 2.3, abs=4)
    assert (len(job.said), job.training.stragglers) == (1, ())
    assert (found(job)["uneven_work"].rank, found(job)["uneven_work"].host) == (None, None)


@pytest.mark.parametrize("seed", range(4))
def test_batches_of_random_sizes_are_uneven_work_and_name_nobody(seed):
    draw, job = random.Random(seed), Job(seed, hosts=3, step=STEP).launch()
    job.train(200, lambda *_: {"forward": 2 * STEP * draw.random()})
    assert cost(job) == pytest.approx(20, abs=6)
    assert job.training.stragglers == ()


@pytest.mark.parametrize("step", [0.005, 0.05, 1])
def test_slow_collectives_are_no_uneven_work(step):
    job = Job(0, hosts=2, ranks=1 + (step > 0.01), step=step, collective=1).launch()
    assert job.train(round(12 / step) + 30).said == []


def test_too_few_cores_are_no_uneven_work():
    job = Job(0, hosts=2, jitter=0.4, step=STEP).launch()
    job.ranks[0].queued = job.ranks[1].queued = 0.2
    assert job.train(200).said == []


def test_an_idle_gpu_is_found_with_the_lines_that_keep_it_waiting():
    job = Job(0, hosts=1, jitter=0, step=0.02).launch()
    job.ranks[0].gpu = gpu(0.35)
    job.train(150, lambda *_: {"compute": 0.12, "item": 0.06})
    (line,) = job.said
    assert re.match(
        r"The GPU of rank 0 on algo-1 is idle for 65% of each step\. "
        r"The rank spends (59|60|61)% of the time at net.py:22 in forward",
        line,
    )
    assert "train.py:13" not in line
    assert (found(job)["gpu_idle"].rank, found(job)["gpu_idle"].host) == (0, "algo-1")


def test_a_gpu_that_holds_nothing_is_not_used():
    job = Job(0, hosts=1, step=STEP).launch()
    job.ranks[0].gpu = replace(gpu(0.0), used=0)
    (line,) = job.train(120).said
    assert (
        line == "The GPU of rank 0 on algo-1 is not used at all, so the script trains on the CPU."
    )


def test_input_that_a_busy_gpu_hides_costs_nothing():
    job = Job(0, hosts=2, jitter=0, step=STEP).launch()
    job.ranks[0].gpu = job.ranks[1].gpu = gpu(0.98)
    assert job.train(100, lambda *_: {"input": STEP}).end().said == []
    assert job.training.seconds.input < 0.04 * job.now


def test_a_gpu_that_is_idle_in_pauses_alone_is_not_found():
    job = Job(0, hosts=1, step=STEP).launch()
    for _ in range(8):
        job.ranks[0].gpu = gpu(0.95)
        job.train(20)
        job.ranks[0].gpu = gpu(0.0)
        job.train(1, lambda *_: {"save": 30})
    assert job.said == []


@pytest.mark.parametrize(
    ("clock", "slowdown", "words"),
    [(1200, "heat", "too hot"), (600, "hardware", "hardware"), (1950, "heat", ""), (1200, "", "")],
)
def test_a_gpu_that_runs_slower_than_its_peers_for_a_bad_reason(clock, slowdown, words):
    job = Job(0, hosts=2, ranks=2, step=STEP).launch()
    for rank in job.ranks:
        rank.gpu = gpu(1.0)
    job.ranks[2].gpu = gpu(1.0, clock, slowdown)
    assert len(job.train(250).said) == bool(words)
    if words:
        finding = found(job)["gpu_throttled"]
        assert (finding.rank, finding.host) == (2, "algo-2")
        assert f"runs at {clock} MHz where its peers run at 1980 MHz" in finding.message
        assert words in finding.message
