"""Steps, stragglers and time, in real jobs. How often they are right is for the benchmarks."""

import json
import re
import signal

import pytest
from harness.cases import in_full
from harness.cluster import ANY_LAUNCHER
from harness.gpus import COMPUTING, HW_THERMAL, StandInGpus
from harness.waiting import wait_until

# A rank's work is a sleep, so that a busy machine makes no stragglers of its own.
PRELUDE = """
import gc, itertools, os, threading, time
import backend, marks
import torch, torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

dist.init_process_group(backend.NAME)
rank = dist.get_rank()
torch.manual_seed(0)

def is_over():
    over = torch.tensor(int(any(marks.SHARED.glob("enough.*"))), device=backend.DEVICE)
    dist.all_reduce(over)
    return bool(over)
"""


def record(job, host=0):
    return json.loads(
        (job[host].base / f"output/data/trainlaunch/algo-{host + 1}.json").read_text()
    )


def line_of(script, text):
    (number,) = (n for n, line in enumerate(script.lstrip().splitlines(), 1) if text in line)
    return f"train.py:{number}"


@pytest.mark.parametrize("cause", ["input", *map(in_full, ("compute", "gc", "io"))])
@pytest.mark.any_backend
def test_each_cause_is_named_with_its_line_while_the_job_runs(cluster, cause):
    script = f"""{PRELUDE}
def is_slow(cause):
    return rank == 1 and cause == {cause!r}

class Samples(Dataset):
    def __len__(self):
        return 10**6
    def __getitem__(self, index):
        if is_slow("input"):
            time.sleep(0.4)  # decode
        return torch.ones(4, device="cpu")

class Net(torch.nn.Linear):
    def forward(self, inputs):
        time.sleep(0.05)
        if is_slow("compute"):
            time.sleep(0.1)  # layer
        if is_slow("io"):
            threading.Timer(0.05, os.write, (pipe[1], b"x")).start()
            os.read(pipe[0], 1)
        if is_slow("gc"):
            until = time.monotonic() + 0.15
            while time.monotonic() < until:
                gc.collect()
        return super().forward(inputs)

pipe = os.pipe()
net = torch.nn.parallel.DistributedDataParallel(Net(4, 4, device=backend.DEVICE))
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
# On a busy machine, one collection of all of torch's objects would take more than a second.
gc.freeze()
ballast = [[] for _ in range(300_000)]
for step, batch in enumerate(DataLoader(Samples(), num_workers=2), 1):
    net(batch.to(backend.DEVICE)).sum().backward()
    optimizer.step()
    if is_over():
        break
marks.mark("steps", step)
"""
    job = cluster.prepare(script, runner=ANY_LAUNCHER, hosts=2, settings={"progress": 1})
    job[1].set_clock_ahead(86400)
    job.start()
    words = {
        "input": f"waits for input, at {line_of(script, '# decode')} in __getitem__ (in a data",
        "compute": f"computes for longer, at {line_of(script, '# layer')} in forward.",
        "gc": f"collects garbage, at {line_of(script, 'gc.collect')} in forward.",
        "io": f"waits for I/O, at {line_of(script, 'os.read')} in forward.",
    }[cause]
    job[0].wait_for_log(words)
    assert re.search(f"Rank 1 on algo-2 .*% longer.*: it {re.escape(words)}", job[0].log)
    wait_until(lambda: record(job)["training"]["stragglers"], job.logs)
    assert record(job)["training"]["stragglers"][-1]["cause"] == cause
    assert record(job)["verdict"] is None
    job.mark("enough")
    job.expect(0)

    training, steps = record(job)["training"], job.marks("steps")[0]
    assert training["steps"] == steps
    assert {(it["rank"], it["host"]) for it in training["stragglers"]} == {(1, "algo-2")}
    assert sum(training["seconds"].values()) == pytest.approx(record(job)["phases"][-1]["end"])
    assert re.search(r"Trained \d+ steps so far, lately at [\d.]+ s a step, with \d+%", job[0].log)
    assert job[0].log.count(f"Trained {steps} steps in all") == 1
    assert "Trained" not in job[1].log
    assert record(job, 1)["training"] is None
    assert 0 < max(record(job, 1)["memory"]["used"]) < record(job, 1)["memory"]["total"]


@pytest.mark.full
@pytest.mark.any_backend
def test_wrappers_of_models_and_optimizers_count_exactly(cluster):
    script = f"""{PRELUDE}
from torch.distributed.fsdp import fully_shard
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer

def train(net, optimizer, steps):
    for index in range(2 * steps):
        net(backend.ones(4)).sum().backward()
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()

layers = [torch.nn.Linear(4, 4, device=backend.DEVICE) for _ in range(4)]
nets = [torch.nn.Sequential(*layers[:2]), torch.nn.Sequential(*layers[2:])]
replicated = torch.nn.parallel.DistributedDataParallel(nets[0])
train(replicated, ZeroRedundancyOptimizer(nets[0].parameters(), torch.optim.Adam), 7)
sharded = fully_shard(nets[1], mesh=init_device_mesh(backend.DEVICE.type, (2,)))
train(sharded, torch.optim.AdamW(sharded.parameters()), 300)
backend.finish()
dist.destroy_process_group()
"""
    job = cluster.run(script, runner="torchrun", ranks=2).expect(0)
    assert record(job)["training"]["steps"] == 307


def test_steps_count_though_the_rank_has_died_before_its_supervisor_looked(cluster):
    script = """
        import os, marks, torch
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
        marks.mark("up")
        marks.await_marks("go")
        for _ in range(20):
            optimizer.step()
        os._exit(3)
    """
    job = cluster.start(script).wait_for_marks("up")
    supervisor, rank = job[0].processes()[0], job[0].only_rank()
    supervisor.suspend()
    job.mark("go")
    wait_until(lambda: not rank.is_running())
    supervisor.resume()
    assert record(job.expect(3))["training"]["steps"] == 20


def test_steps_count_across_a_kill_a_hang_and_a_stop(cluster):
    script = """
        import os, signal, time, marks, torch
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
        for _ in range(20):
            time.sleep(0.01)
            optimizer.step()
        if attempt == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        while attempt == 2:
            marks.mark("ready")
            time.sleep(0.1)
        marks.forever()
    """
    job = cluster.start(script, settings={"max_restarts": 2, "hang_timeout": 3})
    job.wait_for_marks("ready").signal(signal.SIGTERM)
    training = record(job.wait())["training"]
    assert training["steps"] == 60
    assert {stretch["attempt"] for stretch in training["stretches"]} == {1, 2, 3}
    seconds = training["seconds"]
    assert min(seconds["stalled"] / 3, seconds["steps"] / 0.55) >= 1
    assert min(seconds[name] for name in ("prepare", "startup", "restart", "finish")) > 0
    assert sum(seconds.values()) == pytest.approx(record(job)["phases"][-1]["end"])


UNTIL_ENOUGH = """
optimizer = torch.optim.SGD([backend.ones(1, requires_grad=True)], lr=1)
for step, batch in enumerate(batches):
    work(step)
    optimizer.step()
    if is_over():
        break
dist.destroy_process_group()
"""


def test_uneven_work_is_a_finding_and_names_nobody(cluster):
    script = f"""{PRELUDE}
batches = itertools.count()
def work(step):
    time.sleep(0.2 if step % 2 == rank else 0.04)
{UNTIL_ENOUGH}"""
    job = cluster.start(script, runner=ANY_LAUNCHER, hosts=2)
    job[0].wait_for_log("The ranks keep waiting for each other, each in turn")
    job.mark("enough")
    (finding,) = record(job.expect(0))["findings"]
    assert (finding["kind"], finding["rank"]) == ("uneven_work", None)
    assert job[0].log.count(finding["message"]) == 1
    assert record(job)["training"]["stragglers"] == []


def test_equally_slow_loaders_starve_all_ranks_though_one_takes_the_whole_wait(cluster):
    script = f"""{PRELUDE}
class Samples(Dataset):
    def __len__(self):
        return 10**6
    def __getitem__(self, index):
        time.sleep(0.105 if rank else 0.1)  # decode
        return 0
batches = DataLoader(Samples(), num_workers=1, prefetch_factor=4)
def work(step):
    time.sleep(0.02)
    if step == 250:
        marks.mark("enough")
{UNTIL_ENOUGH}"""
    job = cluster.run(script, runner=ANY_LAUNCHER, ranks=2).expect(0)
    place = f"{line_of(script, '# decode')} in __getitem__ (in a data-loader worker)"
    assert re.search(f"All ranks wait for input, .* at {re.escape(place)}", job[0].log)
    assert (record(job)["training"]["stragglers"], record(job)["findings"]) == ([], [])


def test_gpus_are_read_from_outside_and_an_idle_and_a_hot_one_are_found(cluster, tmp_path):
    script = f"""{PRELUDE}
batches = itertools.count()
def work(step):
    time.sleep(0.1)  # tokenize
{UNTIL_ENOUGH}"""
    gpus = StandInGpus(tmp_path / "driver", COMPUTING, COMPUTING)
    gpus.set(0, utilization=30)
    gpus.set(1, clock=900, reasons=HW_THERMAL)
    job = cluster.start(
        script, runner=ANY_LAUNCHER, ranks=2, env=gpus.environ, settings={"progress": 5}
    )
    job[0].wait_for_log("GPU 1 on algo-1, of rank 1, runs at 900 MHz where its peers run at 1980")
    job[0].wait_for_log("The GPU of rank 0 on algo-1 is idle for 70% of each step.")
    job.mark("enough")
    kept = record(job.expect(0))
    found = {it["kind"]: it for it in kept["findings"]}
    assert {kind: it["rank"] for kind, it in found.items()} == {"gpu_idle": 0, "gpu_throttled": 1}
    assert f"{line_of(script, '# tokenize')} in work" in found["gpu_idle"]["message"]
    assert "Its GPUs are 65% busy, and the fullest has 19.4 of 79.6 GiB in use." in job[0].log
    figures = [(it["index"], set(it["load"]), max(it["used"]) >> 20) for it in kept["gpus"]]
    assert figures == [(0, {0.3}, 19818), (1, {1.0}, 19818)]


@pytest.mark.full
def test_input_that_a_busy_gpu_hides_is_not_held_against_the_job(cluster, tmp_path):
    script = """
        import time, torch
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
        for _ in torch.utils.data.DataLoader(range(100), collate_fn=lambda _: time.sleep(0.1)):
            optimizer.step()
    """
    job = cluster.run(script, env=StandInGpus(tmp_path / "driver", COMPUTING).environ).expect(0)
    assert "wait for input" not in job[0].log
    seconds = record(job)["training"]["seconds"]
    assert seconds["input"] < seconds["steps"] / 4


@pytest.mark.parametrize(
    ("update", "words"),
    [
        ("weight.data -= 1", "No steps have been counted, as the script has so far neither"),
        in_full("step()", "Steps are not counted, as the optimizer is compiled"),
    ],
)
def test_one_line_says_why_no_steps_are_counted(cluster, update, words):
    script = f"""
        import time, marks, torch
        weight = torch.zeros(1, requires_grad=True)
        weight.grad = torch.ones(1)
        if "step" in {update!r}:
            class Descent(torch.optim.Optimizer):
                def step(self):
                    weight.data.sub_(weight.grad)
            optimizer = Descent([weight], {{}})
            step = torch.compile(lambda: optimizer.step(), backend="eager", fullgraph=True)
        while not any(marks.SHARED.glob("enough.*")):
            {update}
            time.sleep(0.05)
    """
    job = cluster.start(script, settings={"progress": 0.2})
    job[0].wait_for_log(words)
    job.mark("enough")
    assert job.expect(0)[0].log.count(words) == 1


@pytest.mark.full
@pytest.mark.any_backend
def test_each_epoch_may_have_a_thread_of_its_own(cluster):
    script = f"""{PRELUDE}
optimizer = torch.optim.SGD([backend.ones(1, requires_grad=True)], lr=1)

def epoch(number):
    for _ in range(10):
        time.sleep(0.03)
        if rank == 1 and number > 2:
            time.sleep(0.1)  # slow
        dist.barrier()
        optimizer.step()

for number in itertools.count():
    thread = threading.Thread(target=epoch, args=(number,))
    thread.start()
    thread.join()
    if is_over():
        break
dist.destroy_process_group()
"""
    job = cluster.start(script, runner="torchrun", ranks=2)
    job[0].wait_for_log(f"it computes for longer, at {line_of(script, '# slow')} in epoch.")
    job.mark("enough")
    assert "Rank 1 on algo-1 makes each step" in job.expect(0)[0].log


@pytest.mark.parametrize("progress", [0.1, in_full(False)])
def test_a_job_without_steps_or_without_progress_is_quiet(cluster, progress):
    script = """
        import gc, marks, sys, torch
        from torch.optim.optimizer import _global_optimizer_post_hooks as hooks
        with torch.no_grad():
            list(torch.utils.data.DataLoader(range(50)))
        marks.mark("seen", [len(hooks), len(gc.callbacks), len(sys._current_frames())])
    """
    job = cluster.run(script, settings={"progress": progress}).expect(0)
    assert not re.search("Trained|step", job[0].log)
    # The second thread is the probe.
    assert job.marks("seen") == {0: [bool(progress), 0, 2]}
    training = record(job)["training"]
    assert (training and training["steps"]) == (0 if progress else None)
