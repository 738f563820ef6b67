"""The script of `stalls.py`: it trains, and one rank then works slowly or hangs."""

import faulthandler
import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

import marks
import stall_kinds as kinds
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

ATTEMPT = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
S = SimpleNamespace(**json.loads(Path("scenarios.json").read_text())[ATTEMPT])


class Shard(list):
    def __getitem__(self, index):
        super().__getitem__(index)()
        return torch.ones(8)


@kinds.kind(kinds.WORKS)
def compile_graphs(seconds):
    for size, _ in enumerate(kinds.beats(seconds, 0)):
        torch.compiler.reset()
        torch.compile(torch.nn.Linear(size + 1, 2), backend="eager")(torch.ones(size + 1))


@kinds.kind(kinds.WORKS)
@torch.no_grad()
def evaluate(seconds):
    for batch in DataLoader(Shard([lambda: time.sleep(0.25)] * int(4 * seconds))):
        model.module(batch)


@kinds.kind(kinds.WORKS)
def save_to_slow_storage(seconds):
    class SlowFile:
        def write(self, data):
            kinds.save(seconds if len(data) > 1000 else 0)
            return len(data)

        def flush(self):
            pass

    torch.save(torch.ones(1000), SlowFile())


@kinds.kind(kinds.WORKS)
def load_from_slow_storage(seconds):
    list(DataLoader(Shard([lambda: kinds.download(seconds)]), num_workers=2))


@kinds.kind(kinds.HANGS)
def stuck_loader():
    list(DataLoader(Shard([kinds.sleep]), num_workers=2))  # here


def train(steps):
    for _ in range(steps):
        model(torch.ones(8)).sum().backward()
        optimizer.step()


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for name in S.tickers:
    kinds.TICKERS[name]()
train(S.steps)
if S.kind not in kinds.WORKS:  # Unlike a thread, it needs no GIL.
    faulthandler.dump_traceback_later(2 * S.seconds, exit=True)
if dist.get_rank() == S.rank:
    if S.kind in kinds.WORKS:
        kinds.WORKS[S.kind](S.seconds)
    else:
        {**kinds.HANGS, **kinds.SPINS}[S.kind]()
train(2)
marks.mark(f"finished-{ATTEMPT}")
dist.barrier()
os._exit(1)  # A failure brings the next scenario.
