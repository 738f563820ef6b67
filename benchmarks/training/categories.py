"""Where the record says that a job's time went, against what its script noted."""

import random
import time
from dataclasses import replace

from harness import wait_until

from training import scenarios
from training.jobs import Jobs, record, truth

# How each attempt but the last ends.
FAILURES = (("crash", "hang"), (), ("hang",), ("crash",))


def _attempts(seed):
    draw = random.Random(f"categories {seed}")
    base = replace(
        scenarios.plain(seed),
        loading=draw.choice([0.002, draw.uniform(0.01, 0.08)]),
        saving=draw.uniform(0.1, 1),
        setting_up=draw.uniform(0, 3),
        finishing=draw.uniform(0, 5),
    )
    if draw.random() < 0.5:
        base = replace(base, fault="input", rank=draw.randrange(2), size=draw.uniform(0.1, 1))
    endings = (*FAILURES[seed % len(FAILURES)], "exit")
    return [replace(base, steps=draw.randint(60, 150), ending=ending) for ending in endings]


def _true_seconds(job, attempts, names, began, launched, ended):
    seconds = dict.fromkeys(names, 0.0) | {"prepare": launched - began}
    since = launched
    for attempt, scenario in enumerate(attempts):
        ranks = truth(job, attempt)
        first, last = (max(rank[key] for rank in ranks.values()) for key in ("began", "ended"))
        # Rank 0 has a part in each pause, and the others wait for it.
        waited, paused = max(rank["input"] for rank in ranks.values()), ranks[0]["pauses"]
        seconds["restart" if attempt else "startup"] += first - since
        seconds["steps"] += last - first - waited - paused
        seconds["input"] += waited
        seconds["pauses"] += paused
        since = last
        if scenario.ending == "hang":
            (since,) = job.marks(f"failed-{attempt}").values()
            seconds["stalled"] += since - last
    return seconds | {"finish": ended - since}


def _measure(seed):
    attempts = _attempts(seed)
    with Jobs() as jobs:
        # Cold, so that the launch can be seen from outside, as the start of torchrun.
        job = jobs.prepare(attempts, hosts=2, hang_timeout=10)
        job.mark("go")
        job.start()
        wait_until(lambda: "torch.distributed.run" in " ".join(job[0].commands()), job.logs)
        launched = time.monotonic()
        job[0].wait()
        ended, found = time.monotonic(), record(job)
        # The job's time begins once the leader's Python is up.
        began = found["started"] - time.time() + time.monotonic()
        told = found["training"]["seconds"]
        return told, _true_seconds(job, attempts, told, began, launched, ended)


def measure(options):
    rows = {}
    for seed in range(options.seed, options.seed + (options.runs or 8)):
        told, true = _measure(seed)
        for name in true:
            share = 100 * true[name] / sum(true.values())
            error = 100 * told[name] / sum(told.values()) - share
            rows.setdefault(name, []).append((abs(error), seed, told[name], true[name], share))
    print("| Category | Largest true share | Worst error, points | Its seed | Told | True |")
    print("|---|---|---|---|---|---|")
    for name, runs in rows.items():
        error, seed, told, true, _ = max(runs)
        most = max(run[-1] for run in runs)
        print(f"| {name} | {most:.0f}% | {error:.2f} | {seed} | {told:.2f} s | {true:.2f} s |")
