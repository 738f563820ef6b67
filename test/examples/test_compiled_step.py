import json
import re

import pytest
import torch
from harness import examples

pytestmark = pytest.mark.needs_programs("g++")
STEPS = 30
# Runs the example as it is, and then keeps the compiler's own counts.
OBSERVER = """
    import json, marks, os, runpy
    from torch._dynamo.utils import counters

    runpy.run_path("train.py", run_name="__main__")
    with open(os.environ["SM_OUTPUT_DATA_DIR"] + "/counters.json", "w") as file:
        json.dump(counters, file)
"""
SPY = '#!/bin/sh\necho "$*" >> /opt/ml/tmp/calls\nexec /usr/bin/g++ "$@"\n'


def train_eagerly_in_one_process():
    example = examples.definitions("compiled_step")
    torch.manual_seed(0)
    model = example["build_model"]()
    optimizer = torch.optim.SGD(model.parameters(), lr=example["LEARNING_RATE"])
    losses = {}
    for step in range(STEPS):
        points, labels = example["global_batch"](step, 64)
        loss = torch.nn.functional.mse_loss(model(points), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses[step + 1] = loss.item()
    return losses, dict(model.state_dict())


def prepare(cluster):
    job = examples.prepare(
        cluster,
        "compiled_step",
        script=OBSERVER,
        program="observe.py",
        files={"bin/g++": SPY},
        settings={"compile_cache": "checkpoints"},
    )
    for host in job.hosts:
        host.env["PATH"] = f"/opt/ml/code/bin:{host.env['PATH']}"
    return job


def counters(host):
    return json.loads((host.base / "output/data/counters.json").read_text())


def compilations(host):
    """The calls of g++, less those that ask for its version or only preprocess."""
    calls = (host.base / "tmp/calls").read_text().splitlines()
    return [call for call in calls if " -o " in call and " -E " not in call]


@pytest.mark.full
@pytest.mark.timeout(600)
def test_one_graph_equals_eager_and_a_second_job_compiles_nothing(cluster):
    first = examples.finish(prepare(cluster).start())
    for host in first.hosts:
        counts = counters(host)
        assert not counts.get("graph_break")
        assert counts["stats"]["unique_graphs"] == 1
        assert compilations(host)
        (generated,) = (host.base / "compile-cache/inductor").glob("*/*.py")
        calls = re.findall(r"^ +torch\.ops\._c10d_functional\.(\w+)", generated.read_text(), re.M)
        assert calls == ["all_reduce_", "wait_tensor"]

    second = prepare(cluster)
    examples.sync_checkpoints(first, second)
    examples.finish(second.start())
    for host in second.hosts:
        assert counters(host)["inductor"]["fxgraph_cache_hit"] == 1
        assert compilations(host) == []
        assert "Stored the compile cache" not in host.log

    losses, weights = train_eagerly_in_one_process()
    assert losses[STEPS] < losses[1] / 2
    for job in (first, second):
        assert examples.losses(job) == pytest.approx(losses, abs=1e-5)
        torch.testing.assert_close(torch.load(job[0].base / "model/model.pt"), weights)
