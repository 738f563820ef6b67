"""What each seed does to one run of train.py."""

import random
from dataclasses import dataclass, replace

HOSTS = 3
# Each kind of slowdown, and its right cause.
CAUSES = {
    "input": "input",
    "worker": "input",
    "sleep": "compute",
    "busy": "compute",
    "gc": "gc",
    "io": "io",
}
NOW_AND_THEN = "now and then"
KINDS = (*CAUSES, NOW_AND_THEN)
# More than the target of 30 s, so that a late answer can be told from none.
SLOW_SECONDS, CLEAN_SECONDS = 33, 30
STEP = 0.05
# Beside jitter, evaluation and checkpoints, a clean run may have one of these.
TRAPS = ("", "blip", "busy cores", "slow loaders", "slow loaders on busy cores")


@dataclass(frozen=True)
class Scenario:
    seed: int
    # It ends after these steps, or soon after these seconds from the onset.
    steps: int = 10_000
    seconds: float = 1e9
    # The standard deviation of a rank's work in a step, as a share of it.
    jitter: float = 0.03
    workers: int = 0

    # After `onset` steps, `rank` works longer by `size` of a step: all in one of each `period`.
    fault: str = ""
    rank: int = -1
    size: float = 0.0
    onset: int = 0
    period: int = 1
    # The steps for which that lasts.
    length: int = 10_000
    # Garbage collection or I/O comes after the update, and not before the backward pass.
    after_update: bool = False

    # In steps, where 0 is never.
    evaluate_every: int = 0
    save_every: int = 0
    evaluation_batches: int = 0
    all_evaluate: bool = False
    barrier_after_pause: bool = False

    trap: str = ""
    # In seconds. The first is CPU time, for each batch.
    computing: float = 0.0
    loading: float = 0.002
    saving: float = 0.0
    setting_up: float = 0.0
    finishing: float = 0.0
    # Or "crash" or "hang", in the last rank.
    ending: str = "exit"

    @property
    def kind(self):
        return NOW_AND_THEN if self.period > 1 else self.fault

    def __str__(self):
        if self.trap or not self.fault:
            who = "all" if self.all_evaluate else "rank 0"
            return (
                f"seed {self.seed} (jitter of {self.jitter:.1%}, evaluation on {who} each "
                f"{self.evaluate_every} steps, a checkpoint each {self.save_every}, {self.trap})"
            )
        often = f", 1 step in {self.period}" * (self.period > 1)
        return (
            f"seed {self.seed} ({self.fault} in rank {self.rank}, {self.size:.0%}{often}, "
            f"after {self.onset} steps)"
        )


def slowdown(seed):
    draw = random.Random(f"slowdown {seed}")
    # In turn, so that a few seeds cover all kinds.
    fault, period = KINDS[seed % len(KINDS)], 1
    if fault == NOW_AND_THEN:
        fault, period = draw.choice(["input", "gc"]), draw.randint(3, 8)
    onset = draw.choice([0, draw.randint(20, 70)])
    return Scenario(
        seed,
        seconds=SLOW_SECONDS,
        jitter=draw.uniform(0.01, 0.04),
        workers=int(fault == "worker" or (fault != "input" and draw.random() < 0.25)),
        fault=fault,
        rank=draw.randrange(HOSTS),
        size=0.1 * 10 ** (draw.random() ** 2),  # Two in five are below 15%.
        onset=onset,
        period=period,
        after_update=draw.random() < 0.5,
    )


def plain(seed):
    draw = random.Random(f"clean {seed}")
    return Scenario(
        seed,
        jitter=draw.uniform(0.01, 0.05),
        workers=int(draw.random() < 0.25),
        evaluate_every=draw.randint(15, 40),
        save_every=draw.randint(15, 40),
        evaluation_batches=draw.randint(2, 8),
        all_evaluate=draw.random() < 0.5,
        barrier_after_pause=draw.random() < 0.5,
        saving=draw.uniform(0.02, 0.3),
    )


def clean(seed):
    draw, trap = random.Random(f"trap {seed}"), TRAPS[seed % len(TRAPS)]
    scenario = replace(plain(seed), seconds=CLEAN_SECONDS, trap=trap)
    if trap == "blip":
        fault, length = draw.choice(["input", "sleep", "busy", "io"]), draw.choice([5, 20, 60])
        blip = {"rank": draw.randrange(HOSTS), "size": draw.uniform(0.3, 1.9), "length": length}
        return replace(scenario, fault=fault, onset=draw.randint(20, 70), **blip)
    if trap.startswith("slow loaders"):
        # With pauses the workers would catch up.
        scenario = replace(scenario, evaluate_every=0, save_every=0, workers=draw.randint(1, 2))
        scenario = replace(scenario, loading=scenario.workers * STEP * draw.uniform(1.4, 2.5))
    if trap.endswith("busy cores"):
        return replace(scenario, computing=draw.uniform(0.001, 0.01) * max(1, scenario.workers))
    return scenario
