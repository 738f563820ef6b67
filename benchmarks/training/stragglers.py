"""Whom trainlaunch names in seeded slowdowns, and in clean runs."""

import math
import re
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager

import psutil

from training import scenarios, score
from training.jobs import Jobs, record, run_together, truth

# The record keeps this many stragglers. A job has fewer scenarios, as one may be named twice.
KEPT, ATTEMPTS = 32, 25
# The script's own priority, so that these take the cores from it.
HOG = "import os\nos.nice(-10)\nwhile True: pass"
WARNINGS = {
    "a stall": r"No (visible )?progress",
    "uneven work": "their work is uneven",
    "input": "All ranks wait for input",
}


def _namings(job, attempts):
    training, before = record(job)["training"], 0
    noted = [truth(job, attempt)[0] for attempt in range(len(attempts))]
    if training["steps"] != (taken := sum(len(it["ends"]) for it in noted)):
        print(f"Doubtful: a job took {taken} steps, and its record has {training['steps']}.")
    if len(training["stragglers"]) >= KEPT:
        print("Doubtful: a record is full, and may have dropped stragglers.")
    for scenario, own in zip(attempts, noted, strict=True):
        ends, named = [own["began"], *own["ends"]], []
        for it in sorted(training["stragglers"], key=lambda it: it["named_at"]):
            if 0 < (step := it["named_at"] - before) < len(ends):
                seconds = ends[step] - ends[scenario.onset]
                named.append(score.Naming(it["rank"], it["cause"], it["place"], step, seconds))
        yield scenario, named
        before += len(own["ends"])


@contextmanager
def _busy_cores():
    hogs = [subprocess.Popen([sys.executable, "-c", HOG]) for _ in range(psutil.cpu_count())]
    try:
        yield
    finally:
        for hog in hogs:
            hog.kill(), hog.wait()


def _run(todo, width, *, is_crowded=False):
    """Each scenario is an attempt of a warm job, as a cold start costs as much as its steps.

    Give the namings, and how many jobs were warned of each thing.
    """
    width = min(width, len(todo)) or 1
    count = width * math.ceil(len(todo) / ATTEMPTS / width)
    shares, results, warned = [todo[n::count] for n in range(count)], [], Counter()
    for first in range(0, count, width):
        with Jobs() as jobs:
            wave = {jobs.prepare(s, warm_start=True): s for s in shares[first : first + width]}
            run_together(wave, lambda: is_crowded and jobs.enter_context(_busy_cores()))
            for job, attempts in wave.items():
                results += _namings(job, attempts)
                warned.update(it for it, words in WARNINGS.items() if re.search(words, job[0].log))
    # A crowded machine makes stragglers of its own.
    print(f"CPU use was {psutil.cpu_percent():.0f}%. Of {count} jobs, warned of: {dict(warned)}")
    return results


def _scenarios(make, options):
    psutil.cpu_percent()
    return [make(options.seed + n) for n in range(options.runs or 100)]


def slowdowns(options):
    results = _run(_scenarios(scenarios.slowdown, options), options.jobs)
    score.print_slowdowns(sorted(results, key=lambda result: result[0].seed))


def clean(options):
    todo = _scenarios(scenarios.clean, options)
    crowded = [scenario for scenario in todo if scenario.trap.endswith("busy cores")]
    results = _run([scenario for scenario in todo if scenario not in crowded], options.jobs)
    results += _run(crowded, options.jobs, is_crowded=True)
    score.print_clean(sorted(results, key=lambda result: result[0].seed))
