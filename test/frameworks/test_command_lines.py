"""The manual's `trainlaunch torchrun` lines give the job of `accelerate launch` and `deepspeed`."""

import re
import shlex

import pytest
from harness import dropin
from harness.cases import in_full
from harness.manual import ROOT

ACCELERATE = """
    import sys, torch, marks
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    torch.manual_seed(0)
    net = torch.nn.Linear(4, 1)
    model, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters(), lr=0.1))
    for step in range(8):
        with accelerator.accumulate(model):
            accelerator.backward(model(torch.full((2, 4), step / 3 + marks.RANK)).square().mean())
            optimizer.step()
            optimizer.zero_grad()
    seen = accelerator.num_processes, accelerator.mixed_precision, sys.argv[1:]
    marks.mark("job", [*seen, net.weight.tolist()])
    accelerator.end_training()
"""
DEEPSPEED = """
    import sys, deepspeed, torch, marks

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would compile for a minute.
    torch.manual_seed(0)
    net = torch.nn.Linear(4, 1)
    adam = {"type": "Adam", "params": {"lr": 0.1, "torch_adam": True}}
    config = {"train_micro_batch_size_per_gpu": 2, "optimizer": adam}
    engine, *_ = deepspeed.initialize(model=net, model_parameters=net.parameters(), config=config)
    for step in range(8):
        engine.backward(engine(torch.full((2, 4), step / 3 + marks.RANK)).square().mean())
        engine.step()
    marks.mark("job", [engine.world_size, sys.argv[1:], net.weight.tolist()])
    torch.distributed.destroy_process_group()
"""


def lines_in_the_manual(launcher):
    """Give the launcher's line and ours, for two ranks."""
    page = (ROOT / "docs/torchrun.md").read_text().replace("\\\n", "")
    return [
        it.replace(" 8 ", " 2 ") for it in re.search(rf"# ({launcher} .*)\n\$ (.*)", page).groups()
    ]


@pytest.mark.parametrize(
    ("launcher", "script"),
    [("accelerate launch", ACCELERATE), in_full("deepspeed", DEEPSPEED)],
    ids=["accelerate", "deepspeed"],
)
def test_the_job_is_the_same(cluster, launcher, script):
    jobs = []
    for line in lines_in_the_manual(launcher):
        job = dropin.prepare(cluster, script, env={"OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu"})
        job[0].command = ["env", *shlex.split(line)]
        jobs.append(job.start().expect(0).marks("job"))
    theirs, ours = jobs
    assert len(ours) == ours[0][0] == 2
    assert ours == theirs
