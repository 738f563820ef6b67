"""Weights that stop being finite."""

import json
import re

import pytest
from harness.cases import in_full
from harness.cluster import ANY_LAUNCHER

FOUND = r"The weights became NaN or infinite between steps (\d+) and (\d+)\."


def training(bad_step, wrap="", steps=200, pace=0.0):
    return f"""
        import os, time, torch, torch.distributed as dist, marks
        from torch.distributed.fsdp import fully_shard
        from torch.nn.parallel import DistributedDataParallel

        def main():
            torch.manual_seed(0)
            model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 1))
            if {bool(wrap)}:
                dist.init_process_group("gloo")
                model = {wrap or None}(model)
            optimizer = torch.optim.AdamW(model.parameters())
            is_first = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"
            for step in range(1, {steps} + 1):
                with torch.autocast("cpu", torch.bfloat16):
                    loss = model(torch.randn(4, 8)).square().mean()
                if step == {bad_step} and is_first:
                    loss = loss * float("nan")
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                time.sleep({pace} * is_first)
            marks.mark("loss", [loss.item(), torch.rand(1).item()])

        main()
    """


def steps_in(text):
    return [(int(finite), int(broken)) for finite, broken in re.findall(FOUND, text)]


@pytest.mark.parametrize(
    "wrap",
    [
        "DistributedDataParallel",
        in_full("fully_shard"),
        in_full("(lambda it: torch.compile(fully_shard(it), backend='aot_eager'))"),
    ],
)
def test_nan_is_told_once_with_its_steps_and_again_at_the_end(cluster, wrap):
    job = cluster.run(training(51, wrap, pace=0.01), hosts=2, runner=ANY_LAUNCHER).expect(0)
    (finite, broken), again = steps_in(job[0].log)
    assert finite < 51 <= broken
    assert again == (finite, broken)
    assert steps_in(job[0].log.partition("in all")[2])
    record = json.loads((job[0].base / "output/data/trainlaunch/algo-1.json").read_text())
    assert [(it["kind"], it["rank"]) for it in record["findings"]] == [("nan", None)]


def test_nan_at_the_last_step_fails_the_job_if_asked(cluster):
    host = cluster.run(training(200), settings={"on_nan": "fail"}).expect(1)[0]
    assert re.match(FOUND, host.reason)[2] == "200"


def test_a_restart_after_nan_can_succeed(cluster):
    settings = {"on_nan": "fail", "max_restarts": 1}
    job = cluster.run(training(5, steps=500, pace=1), settings=settings).expect(0)
    assert steps_in(job[0].log)[0][1] <= 15
    assert not steps_in(job[0].log.partition("in all")[2].partition("Attempt 1")[0])


def test_looking_changes_no_number_and_can_be_turned_off(cluster):
    watched, plain = (cluster.start(training(0), settings={"probe": it}) for it in (True, False))
    ignored = cluster.start(training(5), settings={"on_nan": "ignore"})
    assert watched.expect(0).marks("loss") == plain.expect(0).marks("loss")
    assert "NaN" not in watched[0].log + ignored.expect(0)[0].log


def test_large_half_weights_a_mask_and_a_freed_model_are_fine(cluster):
    script = """
        import weakref, torch
        large = torch.nn.Parameter(torch.full((1000,), 6e4, dtype=torch.float16))
        mask = torch.nn.Parameter(torch.tensor([0, float("-inf")]))
        optimizer = torch.optim.SGD([large, mask], lr=0)
        for _ in range(20):
            optimizer.step()
        alive = weakref.ref(large)
        del optimizer, large
        assert alive() is None
    """
    assert "NaN" not in cluster.run(script).expect(0)[0].log


@pytest.mark.parametrize("diverges_again", [False, in_full(True)])
def test_weights_that_are_restored_are_said_to_be_finite_again(cluster, diverges_again):
    script = f"""
        import time, torch
        weight = torch.nn.Parameter(torch.ones(4))
        optimizer = torch.optim.SGD([weight])
        for value in [1, float("nan"), 1] + [float("nan")] * {diverges_again}:
            weight.data.fill_(value)
            for _ in range(8):
                time.sleep(1.01)
                optimizer.step()
    """
    log = cluster.run(script).expect(0)[0].log
    assert len(steps_in(log.partition("in all")[0])) == 1 + diverges_again
    assert ("finite again" in log.partition("in all")[2]) != diverges_again


def test_one_of_many_weights_is_noticed_in_time_and_no_mode_sees_the_look(cluster):
    script = """
        import time, torch
        from torch.utils._python_dispatch import TorchDispatchMode

        class Printing(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, arguments=(), options=None):
                print(function)
                return function(*arguments, **options or {})

        weights = [torch.nn.Parameter(torch.ones(4 + n)) for n in range(600)]
        optimizer = torch.optim.SGD(weights)
        with Printing():
            for step in range(1, 1000):
                weights[-1].data.fill_(float("nan") if step >= 20 else 1)
                optimizer.step()
                time.sleep(0.1)
    """
    host = cluster.run(script, settings={"on_nan": "fail"}).expect(1)[0]
    assert steps_in(host.reason)[0][1] <= 20 + 100
    assert "aten.fill_" in host.log
    assert "aminmax" not in host.log
