"""Seeded jobs that work slowly, of which none may be ended, and seeded hangs, all to be named."""

import random
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from harness import stalls

from training.jobs import Jobs

SCRIPT = Path(__file__).with_name("stalling.py")
TIMEOUT, HOSTS = 3, 2
# The script's own kinds, beside those that need no torch.
WORKS = ["compile_graphs", "evaluate", "save_to_slow_storage", "load_from_slow_storage"]
HANG = "stuck_loader"


@dataclass(frozen=True)
class Scenario:
    seed: int
    kind: str
    rank: int
    steps: int
    tickers: list
    seconds: float


def _scenario(seed, kinds, fewest_tickers):
    dice = random.Random(seed)
    tickers = dice.sample(stalls.TICKERS, dice.randint(fewest_tickers, 4))
    steps, seconds = dice.choice([0, 5, 30]), TIMEOUT * dice.uniform(2, 2.5)
    return Scenario(seed, dice.choice(kinds), dice.randrange(HOSTS), steps, tickers, seconds)


def _run(kinds, fewest_tickers, options, command=None):
    """Each scenario is an attempt of a warm job. Give it with that job's log of the attempt."""
    todo = [_scenario(options.seed + n, kinds, fewest_tickers) for n in range(options.runs or 100)]
    settings = {"hang_timeout": TIMEOUT, "stop_grace": 0, "linger": 0, "warm_start": True}
    settings["command"] = command
    with Jobs() as jobs:
        shares = filter(None, (todo[n :: options.jobs] for n in range(options.jobs)))
        started = {
            stalls.with_server(jobs.prepare(it, SCRIPT.read_text(), HOSTS, **settings)).start(): it
            for it in shares
        }
        for job, scenarios in started.items():
            job[0].process.wait(timeout=3600)
            logs = job[0].stderr.decode().split("Restarting all ranks.")
            assert len(logs) == len(scenarios), job.logs()
            for attempt, (scenario, log) in enumerate(zip(scenarios, logs, strict=True)):
                yield scenario, log, bool(job.marks(f"finished-{attempt}"))


def healthy(options):
    tally, warned = Counter(), Counter()
    for scenario, log, has_finished in _run([*stalls.WORKS, *WORKS * 3], 0, options):
        outcome = "warned of" if re.search("No (visible )?progress", log) else "left alone"
        tally[outcome if has_finished else "ENDED"] += 1
        warned[scenario.kind] += outcome == "warned of"
        if not has_finished:
            print(scenario, log, sep="\n")
    print(f"Healthy jobs: {dict(tally)}\nWarned of: {dict(+warned)}")


def hangs(options):
    tally = Counter()
    # A rank that spins would be explained only after 5 minutes.
    for scenario, log, _ in _run([*stalls.HANGS, *stalls.SPINS, HANG], 1, options, stalls.sooner()):
        source = SCRIPT if scenario.kind == HANG else stalls.PATH
        places = [
            it.replace(SCRIPT.name, "train.py") for it in stalls.places(scenario.kind, source)
        ]
        who = f"rank {scenario.rank} on algo-{scenario.rank + 1}"
        found = re.findall(rf"No (visible )?progress for .*\n +{who}, (\S+ in \w+)", log)
        how = {"warned of" if visible else "ended" for visible, at in found if at in places}
        outcome = min(how, default="MISSED")
        tally["spinning" if scenario.kind in stalls.SPINS else "plain", outcome] += 1
        if outcome == "MISSED" or (outcome != "ended" and scenario.kind not in stalls.SPINS):
            print(scenario, log, sep="\n")
    for (group, outcome), count in sorted(tally.items()):
        print(f"Hangs, {group}: {count} {outcome}")
