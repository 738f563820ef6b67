"""The table of findings. Each is a pure function from the latest readings to what it has found."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import fmean, median

from trainlaunch.diagnose.wording import name_ranks
from trainlaunch.metrics import warnings
from trainlaunch.metrics.growth import HostHistory
from trainlaunch.metrics.history import History, Profile, profile_of, waiting_together
from trainlaunch.metrics.reports import PAIRED_RANKS, HostFinding
from trainlaunch.metrics.samples import SYNC
from trainlaunch.metrics.stragglers import find_starvation
from trainlaunch.metrics.wording import started_over_message
from trainlaunch.record.format import Finding

NAN = "nan"
# Uneven work, an idle GPU and a single line are reported from these shares of a step on.
_UNEVEN, _IDLE, _WORTH_A_LINE = 0.1, 0.4, 0.1
# torch notes only every 100 ms that NCCL has finished a call, which blurs the end of each wait.
_NCCL_BLUR = 0.1
# A GPU is named if it throttles in this share of its readings, and its clock is this much lower.
_MOSTLY, _SLOWER = 0.5, 0.1
_FEWEST_READINGS = 10
# A CUDA context alone takes more than this many bytes.
_CONTEXT = 64 << 20
_SLOWDOWNS = {
    "heat": "it is too hot. Have its cooling checked, or use another instance",
    "hardware": "its hardware holds it back, as after a power fault. Use another instance",
}

# A rule yields a rank and a message. The rank is None if the message is about the whole job.
_Found = Iterator[tuple[int | None, str]]


def _started_over(history: History) -> _Found:
    if history.resumption and history.resumption.has_started_over:
        yield None, started_over_message(history.resumption)


def _unequal_resume(history: History) -> _Found:
    if history.resumption and len(steps := history.first_steps) > 1:
        yield (
            None,
            f"The ranks of attempt {history.resumption.attempt} resumed at different steps, from "
            f"{min(steps)} to {max(steps)}. If they train one model, have them all load the same "
            "checkpoint.",
        )


def _uneven_work(history: History) -> _Found:
    """The ranks wait for each other in turn, beyond the collectives' own time."""
    # The whole history is used, so that noise evens out.
    profiles = [profile_of(rank, history.rounds) for rank in history.recent if rank < PAIRED_RANKS]
    together = waiting_together(profiles)
    if together is None or find_starvation(history):
        return
    # With too few cores, ranks wait for each other however even their work is.
    blur = max(it.share("queued") + _NCCL_BLUR / (it.step or 1) * bool(it.gpu) for it in profiles)
    waits = [profile.waiting - together - blur for profile in profiles]
    if (cost := fmean(waits)) >= _UNEVEN and min(waits) >= cost / 2:
        yield (
            None,
            f"The ranks keep waiting for each other, each in turn, because their work is uneven. "
            f"That costs {cost:.0%} of each step. Give them batches of a similar size, as by "
            "grouping samples by length or packing them.",
        )


def _gpu_idle(history: History) -> _Found:
    busy = {
        rank: gpu.busy
        for rank, profile in history.recent.items()
        if (gpu := profile.gpu) and gpu.readings >= _FEWEST_READINGS and 1 - gpu.busy >= _IDLE
    }
    if busy:
        rank = min(busy, key=busy.__getitem__)
        others = sorted(busy.keys() - {rank})
        likewise = f" The same holds for {name_ranks(others, most=4)}." if others else ""
        whose, profile = f"The GPU of rank {rank} on {history.hosts[rank]}", history.recent[rank]
        if profile.gpu and not profile.gpu.busy and profile.gpu.used < _CONTEXT:
            yield rank, f"{whose} is not used at all, so the script trains on the CPU.{likewise}"
        else:
            idle = f"is idle for {1 - busy[rank]:.0%} of each step"
            yield rank, f"{whose} {idle}.{_where_it_stands(profile)}{likewise}"


def _where_it_stands(profile: Profile) -> str:
    """Name the rank's commonest lines, but not those that wait for the GPU, which is then busy."""
    places = Counter[str]()
    for line, seconds in profile.lines.items():
        kind, _, place = line.partition(" ")
        if place and kind != SYNC:
            places[place] += round(100 * seconds / profile.step)
    named = [
        f"{percent}% of the time at {place}"
        for place, percent in places.most_common(3)
        if percent >= 100 * _WORTH_A_LINE
    ]
    return f" The rank spends {', and '.join(named)}." if named else ""


def _gpu_throttled(history: History) -> _Found:
    gpus = {rank: gpu for rank, it in history.recent.items() if (gpu := it.gpu) and gpu.clock}
    sound = [gpu.clock for gpu in gpus.values() if not gpu.slowdowns]
    usual = median(sound) if sound else 0.0
    for rank, gpu in gpus.items():
        is_slowed = sum(gpu.slowdowns.values()) >= _MOSTLY * max(gpu.readings, _FEWEST_READINGS)
        if is_slowed and gpu.clock <= (1 - _SLOWER) * usual:
            why = _SLOWDOWNS[max(gpu.slowdowns, key=gpu.slowdowns.__getitem__)]
            yield (
                rank,
                f"GPU {gpu.index} on {history.hosts[rank]}, of rank {rank}, runs at "
                f"{gpu.clock:.0f} MHz where its peers run at {usual:.0f} MHz: {why}.",
            )


@dataclass(frozen=True)
class Rule:
    find: Callable[[History], _Found]
    # True if the finding is reported once for each rank, and not just once in a job.
    for_each_rank: bool = False
    # True if the rule need not wait until the history is long enough.
    at_once: bool = False


RULES = {
    "started_over": Rule(_started_over, at_once=True),
    "unequal_resume": Rule(_unequal_resume, at_once=True),
    "uneven_work": Rule(_uneven_work),
    "gpu_idle": Rule(_gpu_idle),
    "gpu_throttled": Rule(_gpu_throttled, for_each_rank=True),
}
# Each host applies these to its own readings, which are too many to send to the leader.
HOST_RULES = {
    "memory_growth": warnings.memory_growth,
    "disk_filling": warnings.disk_filling,
    NAN: warnings.nan,
}


def host_findings(history: HostHistory, attempt: int) -> Iterator[HostFinding]:
    for kind, find in HOST_RULES.items():
        yield from (HostFinding(attempt, kind, *found) for found in find(history))


def new_findings(history: History, earlier: tuple[Finding, ...], step: int) -> Iterator[Finding]:
    for kind, rule in RULES.items():
        if not (rule.at_once or history.is_long_enough):
            continue
        said = {finding.rank for finding in earlier if finding.kind == kind}
        for rank, message in rule.find(history) if rule.for_each_rank or not said else ():
            if rank not in said:
                yield Finding(
                    kind, rank, None if rank is None else history.hosts[rank], step, message
                )
