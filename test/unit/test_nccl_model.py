"""The recorder and the verdict, on seeded jobs of a model of NCCL.

NCCL_MODEL_SEEDS=2000 runs that many of each property.
"""

import os
from dataclasses import replace
from operator import le
from random import Random

import pytest
from harness.nccl_model import Job, Op
from harness.nccl_programs import Shape

from trainlaunch.diagnose.hang import explain_hang, find_misorder
from trainlaunch.report.collectives import compare
from trainlaunch.supervisor.record_writer import stored_rank

SEEDS = range(int(os.environ.get("NCCL_MODEL_SEEDS", "6")))
VERSIONS = ("2.9.0", "2.13.0")
SLEEP = Op("sleep", 99)


def job_of(random, shape, programs, env=None, **options):
    # The smaller recorder wraps around.
    env = {"TORCH_FR_BUFFER_SIZE": random.choice(("40", "2000")), **(env or {})}
    version, depth = random.choice(VERSIONS), random.choice((4, 12))
    return Job(random, shape.groups, programs, version, env, depth, **options)


def seeded(seed, **options):
    random = Random(seed)
    shape = Shape.seeded(random)
    return random, shape, shape.programs(**options)


def verdict(job):
    job.run()
    return explain_hang(job.states(with_lines=job.random.random() < 0.5), "No progress")


def put_to_sleep(random, programs, places=None):
    culprit = random.randrange(len(programs))
    program = programs[culprit]
    places = [i for i, op in enumerate(program[:-1]) if not places or op.name in places]
    program.insert(random.choice(places), SLEEP)
    return culprit


@pytest.mark.parametrize("seed", SEEDS)
def test_the_absent_rank_is_blamed(seed):
    random, shape, programs = seeded(seed)
    culprit = put_to_sleep(random, programs)
    job = job_of(random, shape, programs)
    job.ranks[culprit].asleep_as = random.choice(("running", "running", "holds the GIL", "exited"))
    cause = verdict(job)
    assert cause.rank == culprit
    assert cause.headline.startswith(f"No progress: rank {culprit} did not arrive, and ")


@pytest.mark.parametrize("seed", SEEDS)
def test_the_absent_rank_is_blamed_where_waits_go_unrecorded(seed):
    way = ("graph", "blocking")[seed % 2]
    random, shape, programs = seeded(seed, in_graph=way == "graph")
    culprit = put_to_sleep(random, programs, places=["load"])
    env = {"TORCH_NCCL_BLOCKING_WAIT": "1"} if way == "blocking" else {}
    job = job_of(random, shape, programs, env)
    assert verdict(job).rank == culprit


@pytest.mark.parametrize("seed", SEEDS)
def test_a_healthy_job_never_disagrees(seed):
    random, shape, programs = seeded(seed, in_graph=seed % 4 == 0)
    job = job_of(random, shape, programs)
    while job.run(turns=random.randint(10, 80)):
        states = job.states()
        assert find_misorder(states) is None
        comparisons = compare([stored_rank(state) for state in states])
        assert not any(comparison.disagree for comparison in comparisons)
    assert not any(rank.program for rank in job.ranks)


@pytest.mark.parametrize("seed", SEEDS)
def test_progress_is_seen_and_an_idle_rank_is_not_pending(seed):
    random, shape, programs = seeded(seed, steps=2)
    job = job_of(random, shape, programs)
    has_sends = any(op.transfers for program in programs for op in program)
    before, is_running = [(0, 0)] * len(programs), True
    while is_running:
        is_running = job.run(turns=random.randint(5, 50))
        for rank in job.ranks:
            rank.watch()
        pulses = job.pulse()
        now = [(rank.retired, p["completed"]) for rank, p in zip(job.ranks, pulses, strict=True)]
        for rank, pulse, old, new in zip(job.ranks, pulses, before, now, strict=True):
            assert rank.recorder.nccl_is_pending() == bool(pulse["pending"])
            seen, true = (
                (bool(pulse["pending"]), new[1] > old[1]),
                (bool(rank.watched), new[0] > old[0]),
            )
            # A send shares its group's counters with the collectives, and may hide one of them.
            assert all(map(le, seen, true)) if has_sends else seen == true
        before = now


@pytest.mark.parametrize("seed", SEEDS)
def test_a_captured_call_is_not_pending(seed):
    random, shape, programs = seeded(seed, in_graph=True)
    job = job_of(random, shape, programs)
    while job.run(turns=random.randint(20, 100)):
        for rank, pulse in zip(job.ranks, job.pulse(), strict=True):
            assert rank.watched or not pulse["pending"]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_real_misorder_is_found(seed):
    random, shape, programs = seeded(seed)
    culprit = random.randrange(len(programs))
    program = programs[culprit]
    at = random.choice([i for i, op in enumerate(program) if op.name.startswith("all_reduce")])
    change = random.choice(({"name": "_reduce_scatter_base"}, {"size": 777}))
    program[at] = replace(program[at], **change)
    cause = verdict(job_of(random, shape, programs))
    assert cause.headline.startswith("Ranks disagree on collective #")
    # Of two ranks, neither is the odd one.
    assert cause.rank == culprit or len(shape.groups[program[at].group]) == 2


@pytest.mark.parametrize("seed", SEEDS)
def test_nobody_is_called_absent_when_the_network_fails(seed):
    random, shape, programs = seeded(seed)
    job = job_of(random, shape, programs, cut=["set-up"])
    cause = verdict(job)
    assert "every rank is waiting" in cause.headline
    assert "NCCL_DEBUG=INFO" in cause.advice
    assert ("security group" in cause.advice) == (len(programs) > 2)
