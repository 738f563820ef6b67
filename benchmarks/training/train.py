"""An ordinary DDP script that acts out a scenario, and notes where its time really went.

It knows nothing of what watches it. A comment `slow: KIND` marks the lines that deserve the blame.
"""

import gc
import json
import multiprocessing
import os
import random
import signal
import socket
import statistics
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

# isort: split
# After torch, so that the ranks are forked.
import marks

# With loading and torch's own work, the sleep in the forward pass makes about one STEP.
STEP, FORWARD = 0.05, 0.043
RANK, ATTEMPT = marks.RANK, int(os.environ["TORCHELASTIC_RESTART_COUNT"])
SCENARIOS = json.loads(Path(__file__).with_name("scenarios.json").read_text())
S = SimpleNamespace(**SCENARIOS[ATTEMPT])
FAULT = S.fault if S.rank == RANK else ""
DELAY = S.size * S.period * STEP
END = min(S.steps, S.onset + S.length)

draw = random.Random(f"{S.seed} {RANK}")
slow_steps = {start + draw.randrange(S.period) for start in range(S.onset, END, S.period)}
# When the rank will want each batch. A slow worker is late for that, or prefetching would hide it.
wanted = multiprocessing.RawArray("d", S.steps + 1)


def delay(fault, step):
    return DELAY if fault == FAULT and step in slow_steps else 0


class Samples(Dataset):
    def __init__(self, count, training):
        self.count, self.training = count, training

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        step = index if self.training else None
        end = time.thread_time() + S.computing
        while time.thread_time() < end:
            pass
        time.sleep(S.loading + delay("input", step))  # slow: input
        if step and delay("worker", step):
            while not wanted[step]:
                time.sleep(STEP / 4)  # slow: worker
            time.sleep(max(0, wanted[step] + DELAY - time.monotonic()))  # slow: worker
        return torch.ones(8)


class Model(torch.nn.Linear):
    def forward(self, batch, step=None):
        seconds = FORWARD * draw.gauss(1, S.jitter) + delay("sleep", step)
        time.sleep(seconds)  # slow: sleep
        if seconds := delay("busy", step):
            end = time.monotonic() + seconds
            while time.monotonic() < end:  # slow: busy
                pass  # slow: busy
        return super().forward(batch)


def collect():
    """Also fits the graph to DELAY, as a collection's speed depends on the state of the caches."""
    start = time.thread_time()
    gc.collect()  # slow: gc
    size = max(1000, int(len(graph) * (DELAY / (time.thread_time() - start)) ** 0.5))
    del graph[size:]
    graph.extend([] for _ in range(size - len(graph)))


def set_priority(niceness):
    with suppress(OSError):
        for thread in os.listdir("/proc/self/task"):
            os.setpriority(os.PRIO_PROCESS, int(thread), niceness)


def upload(seconds):
    store.sendall(f"{seconds}\n".encode())
    store.recv(1)  # slow: io


def hooks(step):
    if delay("gc", step):
        collect()
    if seconds := delay("io", step):
        upload(seconds)


def update(batch, step):
    optimizer.zero_grad()
    loss = model(batch, step).square().mean()
    if not S.after_update:
        hooks(step)
    loss.backward()
    optimizer.step()
    if S.after_update:
        hooks(step)


def evaluate():
    model.eval()
    with torch.no_grad():
        batches = DataLoader(Samples(S.evaluation_batches, training=False))
        loss = sum(model.module(batch).square().mean() for batch in batches)
    if S.all_evaluate:
        dist.all_reduce(loss)
    model.train()


def save():
    torch.save(model.state_dict(), marks.BASE / "model/model.pt")
    upload(S.saving)


def pause(done):
    evaluates, saves = (n > 0 and done % n == 0 for n in (S.evaluate_every, S.save_every))
    if evaluates and (S.all_evaluate or RANK == 0):
        evaluate()
    if saves and RANK == 0:
        save()
    if (evaluates or saves) and S.barrier_after_pause:
        dist.barrier()


def is_over(step, seconds):
    """The ranks agree on it now and then."""
    over = torch.tensor(int(seconds > S.seconds))
    if step % 20 == 19 and S.seconds < 1e9:
        dist.all_reduce(over)
        return bool(over)
    return False


def train():
    waited, paused, works, ends = 0, 0, [STEP], []
    began = asked = time.monotonic()
    for step, batch in enumerate(DataLoader(Samples(S.steps, True), num_workers=S.workers)):
        got = time.monotonic()
        wanted[step + 1] = got + statistics.median(works[-9:])
        update(batch, step)
        ended = time.monotonic()
        waited += got - asked
        works.append(ended - got)
        ends.append(ended)
        if is_over(step, ended - (began if step < S.onset or not S.onset else ends[S.onset - 1])):
            break
        if step + 1 < S.steps:
            pause(step + 1)
        asked = time.monotonic()
        paused += asked - ended
    return {"began": began, "ended": ended, "ends": ends, "input": waited, "pauses": paused}


def fail(*_):
    marks.mark(f"failed-{ATTEMPT}", time.monotonic())
    sys.exit(1)


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(Model(8, 8))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
store = socket.socket(socket.AF_UNIX)
store.connect(str(marks.SHARED / "store"))
# torch's own objects would make the shortest collection longer than a step.
gc.freeze()
gc.set_threshold(700)  # Python's default, which marks has changed.
graph = [[] for _ in range(int(DELAY * 1e7) if FAULT == "gc" else 0)]
for _ in range(5 if graph else 0):
    time.sleep(0.02)
    collect()
marks.mark("ready")
marks.await_marks("go")
time.sleep(S.setting_up)
dist.barrier()

# Else the restarts of the jobs beside this one would make stragglers of their own.
set_priority(-10)
marks.mark(f"truth-{ATTEMPT}", train())
set_priority(0)

if S.ending != "exit" and dist.get_world_size() == RANK + 1:
    if S.ending == "hang":
        signal.signal(signal.SIGTERM, fail)  # It follows the verdict.
        marks.forever()
    fail()
dist.barrier()
time.sleep(S.finishing)
dist.destroy_process_group()
# A failure brings the next scenario.
sys.exit(int(len(SCENARIOS) > ATTEMPT + 1))
