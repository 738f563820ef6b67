"""Seeded jobs that run out of memory or disk, and clean ones that only look as if they might.

A limit on the address space stands in for a GPU's capacity, as both make an allocation fail.
"""

import random
import re
import textwrap
from contextlib import contextmanager
from dataclasses import dataclass, field

from harness.cgroup import memory_limit

MIB = 2**20
SCRIPT = """\
import collections, dataclasses, gzip, os, resource, sqlite3, subprocess, sys, time
import numpy as np
import torch, torch._dynamo
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.set_num_threads(1)
if {capacity}:
    in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + {capacity} * 2**20,) * 2)
{top}


class Samples(Dataset):
    def __init__(self):
        self.cache = {{}}

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        sample = torch.randn({features})
{sample}
        return sample


def train():
    model = {model}
    optimizer = torch.optim.{optimizer}(model.parameters(), lr=1e-4)
    loader = DataLoader(Samples(), batch_size={batch}, num_workers={workers})
{before}
    start = time.monotonic()
    for step, batch in enumerate(loader, 1):
        output = model(batch)
        loss = output.square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
{each_step}
        time.sleep(max(0, start + step * {pace} - time.monotonic()))
        if step == {steps}:
            break


train()
print("finished")
"""
DISK = "/mnt"


@dataclass
class Scenario:
    name: str
    # A right diagnosis matches both of these patterns.
    kind: str = ""
    owner: str = ""
    # These limits are in MiB: of the address space beyond the imports, and of the cgroup.
    capacity: int = 0
    cgroup: int = 0
    # These are the options of a tmpfs, by its mount point.
    mounts: dict = field(default_factory=dict)
    code: dict = field(default_factory=dict)

    @property
    def script(self):
        parts = {
            **dict.fromkeys(("top", "sample", "before", "each_step"), ""),
            "features": 64,
            "batch": 8,
            "workers": 0,
            "pace": 0,
            "steps": 10**5,
            "model": "nn.Linear(64, 64)",
            "optimizer": "AdamW",
            **self.code,
        }
        for name, depth in (("top", 0), ("sample", 8), ("before", 4), ("each_step", 8)):
            parts[name] = textwrap.indent(textwrap.dedent(parts[name]).strip("\n"), " " * depth)
        return SCRIPT.format(capacity=self.capacity, **parts)

    def is_explained_by(self, text):
        return bool(re.search(self.kind, text) and re.search(self.owner, text))

    @contextmanager
    def limiting(self, job):
        for host in job.hosts:
            host.setup += [f"mount -t tmpfs -o {how} tmpfs {at}" for at, how in self.mounts.items()]
        if not self.cgroup:
            yield job
            return
        with memory_limit(self.cgroup * MIB) as join:
            job[0].setup.append(join)
            try:
                yield job
            finally:
                job.close()


# Each is the variable's name, the code at the top and before the loop, and what keeps `wide`.
HOARDS = {
    "list": ("all_outputs", "", "all_outputs = []", "all_outputs.append(wide)"),
    "dict": ("history", "", "history = {}", "history[step] = {'step': step, 'out': wide}"),
    "global": ("SEEN", "SEEN = collections.deque()", "", "SEEN.append(wide.detach())"),
    "attribute": (
        "model.features",
        "",
        "model.features = []",
        "model.features.append(wide.detach())",
    ),
    "slots": (
        "meter.values",
        "@dataclasses.dataclass(slots=True)\nclass Meter:\n    values: list",
        "meter = Meter([])",
        "meter.values.append(wide)",
    ),
    "views": ("firsts", "", "firsts = []", "firsts.append(wide[0, :1])"),
    "arrays": ("predictions", "", "predictions = []", "predictions.append(wide.detach().numpy())"),
    "graphs": ("losses", "", "losses = []", "losses.append(wide.tanh().mean())"),
    "sum": ("total", "", "total = 0", "total += wide.tanh().mean()"),
}
LEAK = "looks like a leak"


def tensor_leak(dice, how=None):
    name, top, before, keep = HOARDS[how or dice.choice(sorted(HOARDS))]
    each_step = f"wide = model(batch).repeat(1, {dice.randint(200, 4000)})\n{keep}"
    code = {"top": top, "before": before, "each_step": each_step}
    return Scenario("tensor leak", LEAK, rf"`{name}`", dice.randint(300, 600), code=code)


def large_model(dice):
    width, layers = dice.choice([2048, 3072, 4096]), dice.randint(4, 16)
    model = f"nn.Sequential(nn.Linear(64, {width}), "
    model += f"*(nn.Linear({width}, {width}) for _ in range({layers})))"
    # It fails as it is built, in the backward pass, or when the optimizer makes its state.
    capacity = int(min(900, 4 * width**2 * layers / MIB * dice.choice([0.7, 1.5, 2.8])))
    kind = "model is too large"
    return Scenario("large model", kind, "weights|" + kind, capacity, code={"model": model})


def large_batch(dice):
    layers = dice.randint(2, 12)
    model = (
        "nn.Sequential(nn.Linear(64, 512), "
        f"*(nn.Sequential(nn.Linear(512, 512), nn.Tanh()) for _ in range({layers})))"
    )
    code = {"model": model}
    grown = f"model(torch.randn({dice.choice([60_000, 100_000, 400_000])}, 64)).sum().backward()"
    code["each_step"] = f"if step == {dice.randint(1, 20)}:\n    {grown}"
    kind = "One batch needs too much"
    return Scenario("large batch", kind, r"train\.py:\d+", dice.randint(200, 300), code=code)


def _per_step(room, seconds, pace=0.1):
    """The bytes that each step must take to use up `room` MiB in `seconds`."""
    return int(room * MIB * pace / seconds)


def worker_leak(dice, seconds=None):
    size = _per_step(500, seconds or dice.uniform(5, 20)) // 8
    code = {"workers": dice.randint(1, 3), "pace": 0.1}
    code["sample"] = f"self.cache[index] = np.ones({size}, np.uint8)"
    return Scenario("worker leak", LEAK, r"data-loader workers? of rank 0", cgroup=900, code=code)


def rank_leak(dice, seconds=None):
    size = _per_step(500, seconds or dice.uniform(5, 20))
    code = {"workers": dice.randint(0, 2), "pace": 0.1, "before": "kept = []"}
    code["each_step"] = f"kept.append(torch.ones({size // 4}))"
    return Scenario("rank leak", LEAK, r"Rank 0 grew", cgroup=900, code=code)


def child_leak(dice, seconds=None):
    size = _per_step(500, seconds or dice.uniform(8, 20))
    child = f"import time\nkept = []\nwhile not time.sleep(0.1): kept.append(b'x' * {size})"
    code = {
        "pace": 0.1,
        "before": f"uploader = subprocess.Popen([sys.executable, '-c', {child!r}])",
    }
    code["each_step"] = """
        if status := uploader.poll():
            raise subprocess.CalledProcessError(status, "uploader")
    """
    return Scenario("child leak", LEAK, r"child of rank 0", cgroup=900, code=code)


def shared_memory(dice, seconds=None):
    room = dice.choice([32, 64, 128])
    features = _per_step(room, seconds or dice.uniform(4, 10)) // 32
    code = {"workers": dice.randint(1, 2), "pace": 0.1, "features": features}
    code |= {"model": f"nn.Linear({features}, 2)", "before": "kept = []"}
    code["each_step"] = "kept.append(batch)"
    mounts = {"/dev/shm": f"size={room}m"}
    return Scenario("shared memory", "Shared memory", "by rank 0", mounts=mounts, code=code)


# Each saves `data`, a tensor, to `path`.
WRITERS = {
    "torch": "torch.save({'weights': data}, path)",
    "file": "with open(path, 'wb') as file:\n    torch.save(data, file)",
    "numpy": "np.save(open(path, 'wb'), data.numpy())",
    "gzip": "with gzip.open(path, 'wb', 1) as file:\n    file.write(data.numpy().tobytes())",
    "sqlite": "db = sqlite3.connect(path)\ndb.execute('create table t as select ?', "
    "[data.numpy().tobytes()])\ndb.close()",
    "tidy": "try:\n    torch.save(data, path)\n"
    "except Exception as error:\n    sys.exit(str(error))",
}


def full_disk(dice, seconds=None, how=None):
    room = dice.choice([8, 32, 100])
    every = dice.choice([2, 10, 30]) if seconds else 2
    size = _per_step(room, seconds or 2) * every
    save = WRITERS[how or dice.choice(sorted(WRITERS))]
    save = f"path, data = f'{DISK}/step-{{step}}.pt', torch.randn({size // 4})\n{save}"
    code = {"pace": 0.1, "each_step": f"if step % {every} == 0:\n{textwrap.indent(save, '    ')}"}
    kind = rf"(?i)disk at {DISK} (is|was) full|No space left|disk is full"
    return Scenario("disk", kind, rf"{DISK}/step-\d+", mounts={DISK: f"size={room}m"}, code=code)


def no_inodes(dice, seconds=None):
    each = dice.randint(2, 10)
    inodes = int(each * 10 * (seconds or 2))
    save = WRITERS[dice.choice(["torch", "file", "sqlite"])]
    save = f"path, data = f'{DISK}/sample-{{step}}-{{n}}', output[0].detach()\n{save}"
    code = {"pace": 0.1, "each_step": f"for n in range({each}):\n{textwrap.indent(save, '    ')}"}
    mounts = {DISK: f"size=500m,nr_inodes={inodes}"}
    return Scenario("inodes", "inodes", rf"{DISK}/sample-\d+", mounts=mounts, code=code)


FAILURES = (
    *(tensor_leak, large_model, large_batch, worker_leak, rank_leak),
    *(tensor_leak, child_leak, shared_memory, full_disk, no_inodes),
)
STEADY = (worker_leak, rank_leak, child_leak, shared_memory, full_disk, no_inodes)


def failure(seed):
    return FAILURES[seed % len(FAILURES)](random.Random(seed))


def steady(seed):
    dice = random.Random(seed)
    return STEADY[seed % len(STEADY)](dice, seconds=dice.uniform(60, 100))


def clean(seed, seconds=40):
    """It warms up, fills a cache, rotates its checkpoints, and overflows under a `GradScaler`."""
    dice, steps = random.Random(seed), seconds * 10
    loaded, cached = dice.randint(0, 150), dice.randint(20, 150)
    entries = int(8 * steps * dice.uniform(0.2, 0.8))
    # A cache fills evenly if it is read in order, and ever more slowly if it is read at random.
    key = dice.choice([f"index % {entries}", f"np.random.randint({entries // 3})"])
    size = cached * MIB // (entries // 3 if "random" in key else entries)
    keep, every, save = dice.randint(1, 4), dice.choice([10, 25, 50]), dice.randint(2, 8)
    room = int(save * (keep + 1) * dice.uniform(1.2, 3))
    code = {"workers": dice.randint(0, 1), "pace": 0.1, "steps": steps}
    code["sample"] = f"self.cache.setdefault({key}, np.ones({size}, np.uint8))"
    code["before"] = f"""
        table = [time.sleep(0.02) or torch.ones(2**18) for _ in range({loaded})]
        head, saved = nn.Linear(64, 1), []
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40, growth_interval=20)
        scaled = torch.optim.Adam(head.parameters())
    """
    code["each_step"] = f"""
        with torch.autocast("cpu", torch.float16):
            error = head(batch).square().mean()
        scaled.zero_grad()
        scaler.scale(error).backward()
        scaler.step(scaled)
        scaler.update()
        if step % 100 == 0:
            torch.ones({dice.randint(1, 100)} * 2**18).sum()
        if step % {every} == 0:
            saved.append(f"{DISK}/step-{{step}}.pt")
            torch.save(torch.ones({save} * 2**18), saved[-1])
            if len(saved) > {keep}:
                os.remove(saved.pop(0))
    """
    return Scenario("clean", cgroup=900, mounts={DISK: f"size={room}m"}, code=code)
