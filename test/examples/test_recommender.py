import json

import pytest
from harness import examples
from harness.cluster import SCALAR_INDUCTOR

pytestmark = pytest.mark.needs_programs("g++")
# Runs the example as it is, and then keeps Gloo's flight recorder and the compiler's counts.
OBSERVER = """
    import json, marks, os, runpy, torch
    from torch._dynamo.utils import counters

    runpy.run_path("train.py", run_name="__main__")
    recorded = json.loads(torch._C._distributed_c10d._dump_fr_trace_json(True, False))
    with open(os.environ["SM_OUTPUT_DATA_DIR"] + "/seen.json", "w") as file:
        json.dump({"collectives": recorded["entries"], "counters": counters}, file)
"""


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    """All hosts and tests share Inductor's default folder, so that they compile once."""
    return {**SCALAR_INDUCTOR, "TMPDIR": str(tmp_path_factory.mktemp("inductor"))}


def test_sharded_tables_learn_with_collectives_in_one_order(cluster, env):
    job = examples.prepare(
        cluster,
        "recommender",
        script=OBSERVER,
        program="observe.py",
        env={**env, "TORCH_FR_BUFFER_SIZE": "10000"},
    )
    losses = examples.losses(examples.finish(job.start()))
    assert losses[40] < losses[1] / 2
    assert "ranks=[0]" in job[0].log
    assert "ranks=[1]" in job[0].log

    orders = []
    for host in job.hosts:
        seen = json.loads((host.base / "output/data/seen.json").read_text())
        assert seen["counters"]["stats"]["unique_graphs"] == 1
        assert not seen["counters"].get("graph_break")
        keys = ("process_group", "collective_seq_id", "profiling_name")
        orders.append([[entry[key] for key in keys] for entry in seen["collectives"]])
    assert orders[0] == orders[1]
    names = [name for *_, name in orders[0]]
    # In each step: ids, embeddings and their gradients; the dense gradients and the loss.
    assert names.count("gloo:all_to_all") >= 3 * 40
    assert names.count("gloo:all_reduce") >= 2 * 40


def line_of(text):
    lines = examples.script("recommender").read_text().splitlines()
    (number,) = (number for number, line in enumerate(lines, 1) if text in line)
    return f"train.py:{number}"


@pytest.mark.full
def test_evaluating_on_one_rank_alone_is_diagnosed(cluster, env):
    job = examples.prepare(
        cluster, "recommender", env=env, settings={"hang_timeout": 10, "args": ["--bug"]}
    )
    examples.finish(job.start(), code=1)
    assert max(examples.losses(job)) == 9
    named = ("rank 0", "rank 1", "all_to_all", "all_reduce")
    lines = line_of("self.tables(features)"), line_of("dist.all_reduce(total)")
    for host in job.hosts:
        assert [part for part in (*named, *lines) if part not in host.reason.lower()] == []
