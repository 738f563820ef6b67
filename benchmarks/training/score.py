"""Scores the stragglers that a tool named against the scenarios' truth."""

import re
import statistics
from dataclasses import dataclass

from training.jobs import SCRIPT
from training.scenarios import CAUSES, KINDS

TARGET_SECONDS = 30
COLUMNS = ("Right rank", f"Within {TARGET_SECONDS} s", "Right cause", "Right line")


@dataclass(frozen=True)
class Naming:
    rank: int
    cause: str
    place: str
    # Of the scenario's own steps. And the seconds since its onset.
    step: int
    seconds: float = 0.0

    def __str__(self):
        return f"rank {self.rank} at step {self.step} ({self.cause}, {self.place or 'no line'})"


def _is_to_blame(place, fault):
    found = re.search(r"\btrain\.py:(\d+)", place)
    line = SCRIPT.splitlines()[int(found[1]) - 1] if found else ""
    return fault in line.partition("# slow:")[2].split()


def _judge(scenario, namings):
    """One answer for each column. The first naming counts, and any false one spoils the run."""
    if not namings or any(n.rank != scenario.rank or n.step <= scenario.onset for n in namings):
        return (False,) * len(COLUMNS)
    first = namings[0]
    return (
        True,
        first.seconds <= TARGET_SECONDS,
        first.cause == CAUSES[scenario.fault],
        _is_to_blame(first.place, scenario.fault),
    )


def _row(title, results):
    answers = [_judge(*result) for result in results]
    shares = [f"{statistics.mean(column):.1%}" for column in zip(*answers, strict=True)]
    shares.append(f"{statistics.mean(map(all, answers)):.1%}")
    seconds = [named[0].seconds for s, named in results if _judge(s, named)[0]]
    delay = f"{statistics.median(seconds):.0f} and {max(seconds):.0f}" if seconds else ""
    wrong = sum(bool(named) and not _judge(s, named)[0] for s, named in results)
    print(f"| {title} | {len(results)} | {' | '.join(shares)} | {wrong} | {delay} |")


def _list(results):
    for scenario, namings in results:
        print(f"  {scenario}: {'; '.join(map(str, namings)) or 'none named'}")


def print_slowdowns(results, columns_to_meet=None):
    """`results` pairs each scenario with its namings."""
    groups = {
        "All": lambda s: True,
        **{kind: lambda s, kind=kind: s.kind == kind for kind in KINDS},
        "Below 15%": lambda s: s.size < 0.15,
        "30% or more": lambda s: s.size >= 0.3,
        "From the first step": lambda s: s.onset == 0,
        "In rank 0": lambda s: s.rank == 0,
    }
    titles = (
        "Slowdowns",
        "Runs",
        *COLUMNS,
        "All",
        "Falsely named",
        "Seconds to name, median and most",
    )
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for title, belongs in groups.items():
        if chosen := [result for result in results if belongs(result[0])]:
            _row(title, chosen)
    misses = [result for result in results if not all(_judge(*result)[:columns_to_meet])]
    print(f"Misses: {len(misses)}. `--runs 1 --seed S` repeats one.")
    _list(misses)


def print_clean(results):
    alarms = [result for result in results if result[1]]
    print(f"Clean runs in which a straggler was named: {len(alarms)} of {len(results)}")
    _list(alarms)
