import shutil

import pytest
import torch
from harness import examples


def train_in_one_process(steps):
    example = examples.definitions("fsdp")
    torch.manual_seed(0)
    model = example["LanguageModel"]()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    losses = {}
    for step in range(steps):
        loss = model(example["global_batch"](step, 16))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses[step + 1] = loss.item()
    return losses, model.state_dict()


def test_a_stopped_and_resumed_job_equals_one_process(cluster):
    endless = {"steps": 10**6, "save-every": 10**6}
    first = examples.prepare(cluster, "fsdp", hyperparameters=endless).start()
    first[0].wait_for_log("step=2 ")
    first.signal()
    stopped_at = max(examples.losses(examples.finish(first)))
    assert not (first[0].base / "model/model.pt").exists()

    steps = stopped_at + 5
    second = examples.prepare(cluster, "fsdp", hyperparameters={"steps": steps})
    # A later checkpoint of which only rank 0's files reached S3.
    saved = first[0].base / "checkpoints/fsdp-2-ranks"
    shutil.copytree(saved / str(stopped_at), saved / str(stopped_at + 1))
    examples.sync_checkpoints(first, second)
    # After a restart inside a job, a host has only what it wrote itself.
    for other in list((second[1].base / "checkpoints").rglob("__0*")):
        other.unlink()
    examples.finish(second.start())

    losses, weights = train_in_one_process(steps)
    assert min(examples.losses(second)) == stopped_at + 1
    assert examples.losses(first) | examples.losses(second) == pytest.approx(losses, abs=1e-4)
    assert losses[steps] < losses[1] - 1
    trained = torch.load(second[0].base / "model/model.pt")
    torch.testing.assert_close(trained, dict(weights), rtol=0, atol=1e-3)
    assert "Traceback" not in second.logs()
