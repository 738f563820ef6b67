"""The demo's model is right, however it was trained and whatever happened on the way."""

import runpy
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch
from harness import wait_until
from harness.cluster import ANY_LAUNCHER, BIN

pytestmark = pytest.mark.full  # In the default run, the Compose job trains the demo.
DEMO = Path(__file__).parents[2] / "examples/digits/train.py"


def train_in_one_process(epochs):
    demo = runpy.run_path(str(DEMO))
    images, labels = demo["load_data"]()
    torch.manual_seed(0)
    model = demo["build_model"]()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in range(epochs * demo["STEPS_PER_EPOCH"]):
        batch = demo["global_batch"](step)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
    return model.state_dict()


def test_2_hosts_x_2_ranks_give_the_weights_of_one_process(tmp_path):
    shape = ["--hosts", "2", "--processes-per-host", "2", "--output", tmp_path]
    command = [BIN / "trainlaunch", "run", DEMO, *shape, "--", "--epochs", "3"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.partition("algo-1 | accuracy=")[2]) > 0.9
    assert 'distribution={"torch_distributed": {"enabled": True}}' in done.stderr
    assert f"model:       {tmp_path}/model" in done.stderr
    weights = torch.load(tmp_path / "model/model.pt")
    torch.testing.assert_close(weights, train_in_one_process(3), atol=1e-4, rtol=0)


def training_rank(host):
    """A ready rank may wait beside it, but has none of Gloo's threads."""
    in_code = [it for it in host.processes() if it.cwd() == f"{host.seen_base}/code"]
    return max(in_code, key=lambda process: process.num_threads())


def test_a_kill_a_hang_and_a_stop_change_no_weight(cluster):
    def prepare(epochs, runner=ANY_LAUNCHER, **settings):
        options = {"hosts": 2, "settings": settings, "hyperparameters": {"epochs": epochs}}
        env = {"OMP_NUM_THREADS": "1"}
        return cluster.prepare(DEMO.read_text(), runner=runner, env=env, **options)

    def await_an_epoch(restarts):
        job[0].wait_for_log("step=")
        wait_until(lambda: job[0].log.count("Restarting") == restarts, job.logs)
        seen = job[0].stdout.count(b"step=")
        wait_until(lambda: job[0].stdout.count(b"step=") > seen, job.logs)

    job = prepare(10**6, "torchrun", max_restarts=2, hang_timeout=3, warm_start=True).start()
    for restarts, number in enumerate((signal.SIGKILL, signal.SIGSTOP)):
        await_an_epoch(restarts)
        training_rank(job[1]).send_signal(number)
    await_an_epoch(2)
    job.signal()
    assert "Its process is stopped" in job.expect(0)[0].log

    epochs = torch.load(job.shared / "digits.pt")["step"] // 30 + 2
    resumed, undisturbed = prepare(epochs), prepare(epochs)
    shutil.copy(job.shared / "digits.pt", resumed.shared)
    ends = [j.start().expect(0)[0].base / "model/model.pt" for j in (resumed, undisturbed)]
    torch.testing.assert_close(*map(torch.load, ends), atol=0, rtol=0)
