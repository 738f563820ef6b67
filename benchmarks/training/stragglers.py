"""Whom trainlaunch names in seeded slowdowns, and in clean runs."""

import math
import statistics

import psutil

from training import scenarios, score
from training.jobs import Jobs, record, run_together, truth

# The record keeps this many stragglers. A job has fewer scenarios, as one may be named twice.
KEPT, ATTEMPTS = 32, 25


def _namings(job, attempts):
    training, before = record(job)["training"], 0
    taken = sum(scenario.steps for scenario in attempts)
    if training["steps"] != taken:
        print(f"Doubtful: a job took {taken} steps, and its record has {training['steps']}.")
    if len(training["stragglers"]) >= KEPT:
        print("Doubtful: a record is full, and may have dropped stragglers.")
    for scenario in attempts:
        named = [
            score.Naming(s["rank"], s["cause"], s["place"], s["named_at"] - before)
            for s in sorted(training["stragglers"], key=lambda s: s["named_at"])
            if before < s["named_at"] <= before + scenario.steps
        ]
        yield scenario, named
        before += scenario.steps


def _paces(job, attempts):
    for attempt, scenario in enumerate(attempts):
        noted = truth(job, attempt)[0]
        seconds = (noted["ended"] - noted["began"] - noted["pauses"]) / scenario.steps
        yield seconds / (1 + scenario.size * (1 - scenario.onset / scenario.steps))


def _run(make, options):
    """Each scenario is an attempt of a warm job, as a cold start costs more than its steps."""
    todo = [make(options.seed + n) for n in range(options.runs or 200)]
    width = min(options.jobs, len(todo))
    count = width * math.ceil(len(todo) / ATTEMPTS / width)
    shares = [todo[n::count] for n in range(count)]
    results, paces = [], []
    psutil.cpu_percent()
    for first in range(0, count, width):
        with Jobs() as jobs:
            wave = {jobs.prepare(s, warm_start=True): s for s in shares[first : first + width]}
            run_together(wave)
            for job, attempts in wave.items():
                paces += _paces(job, attempts)
                results += _namings(job, attempts)
    # A crowded machine makes stragglers of its own.
    print(
        f"Without its slowdown a step took {1000 * statistics.median(paces):.1f} ms, and "
        f"{1000 * max(paces):.1f} in the worst run. CPU use was {psutil.cpu_percent():.0f}%."
    )
    return sorted(results, key=lambda result: result[0].seed)


def slowdowns(options):
    score.print_slowdowns(_run(scenarios.slowdown, options))


def clean(options):
    score.print_clean(_run(scenarios.clean, options))
