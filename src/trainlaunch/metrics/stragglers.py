"""Finds the rank that keeps the others waiting and says why, or finds that all wait for input.

A rank is named when it alone has held the others up by 5% for at least 20 s, so that mending it
would speed the job up. In a synchronous job all ranks have the same step time, and the slow one
works for more of it than any other. No two clocks are compared.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import fmean, median_low, stdev

from trainlaunch.metrics.history import (
    SECONDS,
    History,
    Profile,
    Round,
    is_lasting,
    profile_of,
    waiting_together,
)
from trainlaunch.metrics.wording import LogLine, recovery_line, starvation_line, straggler_line
from trainlaunch.record.format import (
    COMPUTE,
    GC,
    INPUT,
    IO,
    UNKNOWN,
    Finding,
    Lateness,
    Starvation,
    Straggler,
)

NOTICEABLE = 0.05
# A delay must be steady from round to round. A rare delay is steady only over longer times, so
# the rounds are also tried in this many parts.
_FEWEST_ROUNDS, _PARTS = 4, 10
# Noise reaches this many standard errors once in 2,000 tries.
_FIRST_BAR = 3.3
# To be named, a cause or a line must explain this share of the delay.
_OF_CAUSE, _OF_PLACE = 0.4, 0.25
# A host has too few cores if even the quicker rank waits for one for this share of the time.
_CROWDED = 0.02
# All ranks starve when each waits for input for this share of at least this many seconds and steps.
_STARVED, _STARVED_FOR = 0.2, (5.0, 5)
# A slowdown is logged again once its size has changed both by this factor and by this much.
_CHANGE_FACTOR, _CHANGE = 1.5, 0.1
_MOST_STRAGGLERS = 32


class Slowdowns:
    """Follows a job's stragglers and its starvation from round to round, for the log and record."""

    def __init__(self) -> None:
        self.stragglers: list[Straggler] = []
        self.starvation: Starvation | None = None
        # Until the latest straggler recovers, this is what the log said, and when that last held.
        self._logged: tuple[Straggler, float] | None = None
        self._logged_starvation = 0.0
        # For each host and rank, this sums the steps compared, and the lateness in those steps.
        self._lateness = defaultdict[str, dict[int, tuple[int, float]]](dict)

    def begin_attempt(self) -> None:
        self._logged = None

    def follow(self, history: History, steps: int, now: float) -> list[LogLine]:
        """Take in the round that has just ended, and give the lines that are new for the log."""
        _, count = history.lengths[-1]
        for rank, share in _shares_of_work(history.rounds[-1]).items():
            ranks = self._lateness[history.hosts[rank]]
            compared, summed = ranks.get(rank, (0, 0.0))
            ranks[rank] = compared + count, summed + count * share
        return [
            *self._follow_straggler(history, steps, now),
            *self._follow_starvation(history, steps),
        ]

    def lateness(self) -> tuple[Lateness, ...]:
        return tuple(
            Lateness(host, tuple(ranks), tuple(round(sum / n, 4) for n, sum in ranks.values()))
            for host, ranks in self._lateness.items()
        )

    def _follow_straggler(self, history: History, steps: int, now: float) -> Iterator[LogLine]:
        logged, held_at = self._logged or (None, 0.0)
        if not (found := _find_straggler(history)):
            if logged and _has_recovered(logged.rank, history):
                self._logged = None
                yield LogLine(recovery_line(logged), is_warning=False)
            return
        found = replace(found, named_at=steps, last_seen_at=steps)
        if logged and {found.rank, *found.ranks} & {logged.rank, *logged.ranks}:
            is_alike = (found.cause, found.ranks) == (logged.cause, logged.ranks)
            if is_alike and not _has_changed(found.slowdown, logged.slowdown):
                place = found.place or self.stragglers[-1].place
                self.stragglers[-1] = replace(found, place=place, named_at=logged.named_at)
                self._logged = logged, now
                return
            if now - held_at < SECONDS:  # A change too must last before it is logged.
                return
        if len(self.stragglers) >= _MOST_STRAGGLERS:
            self.stragglers.remove(min(self.stragglers, key=_cost))
        self.stragglers.append(found)
        self._logged = found, now
        text = straggler_line(found)
        yield LogLine(text, finding=Finding("straggler", found.rank, found.host, steps, text))

    def _follow_starvation(self, history: History, steps: int) -> Iterator[LogLine]:
        if found := find_starvation(history):
            self.starvation = found
            if _has_changed(found.share, self._logged_starvation):
                self._logged_starvation = found.share
                text = starvation_line(found)
                yield LogLine(text, finding=Finding("starvation", None, None, steps, text))


def _find_straggler(history: History) -> Straggler | None:
    recent = {rank: profile for rank, profile in history.recent.items() if profile.samples}
    if len(recent) < 2:
        return None
    group, rival = _suspects(recent, history.hosts)
    # A host is as late as the quickest of its ranks.
    slow, other = recent[group[-1]], recent[rival]
    late = _lateness(slow, other)
    if late < NOTICEABLE * (slow.step - late):
        return None
    # The delay is measured over all the time that it lasted. That is more exact than the recent
    # profile, in which the delay fades away once it is over.
    if not (rounds := _lasting(history, group[-1], rival, late)):
        return None
    overall, others = profile_of(group[-1], rounds), profile_of(rival, rounds)
    size = _lateness(overall, others)
    if (slowdown := round(size / (overall.step - size or size), 3)) < NOTICEABLE:
        return None
    # Where the work is uneven, the others would go on waiting for each other without this rank.
    together = waiting_together(recent.values())
    if together is not None and (slow.waiting - together) * slow.step > late and not slow.gpu:
        return None
    named = Straggler(group[0], history.hosts[group[0]], UNKNOWN, "", slowdown)
    named = _explain(named, recent[group[0]], other, late)
    # With prefetching, equally slow loaders let one rank take the whole wait for input.
    peers = (profile for rank, profile in recent.items() if rank not in group)
    if named.cause == INPUT and any(profile.loader_is_saturated for profile in peers):
        return None
    return replace(named, ranks=tuple(sorted(group)) if group[1:] else ())


def _has_recovered(rank: int, history: History) -> bool:
    recent = history.recent
    others = [profile for other, profile in recent.items() if other != rank and profile.samples]
    if rank not in recent or not others:
        return False
    typical = sorted(others, key=lambda profile: profile.work)[(len(others) - 1) // 2]
    return recent[rank].work - typical.work < NOTICEABLE / 2 * typical.step


def find_starvation(history: History) -> Starvation | None:
    profiles = list(history.recent.values())
    if not is_lasting(history.lengths, *_STARVED_FOR):
        return None
    worst = max(profiles, key=lambda profile: profile.share("input"))
    starved = (it.share("input") >= _STARVED or it.loader_is_saturated for it in profiles)
    if worst.share("input") < _STARVED or not all(starved):
        return None
    place, _ = _worst_place(worst.worker_lines or worst.lines, {}, INPUT)
    return Starvation(round(worst.share("input"), 3), place, bool(worst.worker_lines))


def _has_changed(one: float, other: float) -> bool:
    less, more = sorted((one, other))
    return more > _CHANGE_FACTOR * less and more > less + _CHANGE


def _cost(straggler: Straggler) -> float:
    return straggler.slowdown * (1 + straggler.last_seen_at - straggler.named_at)


def _shares_of_work(latest: Round) -> dict[int, float]:
    """How much longer than a typical rank each works, as a share of a step."""
    profiles = {rank: it for rank, windows in latest.items() if (it := Profile(windows)).samples}
    if len(profiles) < 2:
        return {}
    typical = median_low(profile.work for profile in profiles.values())
    return {rank: (it.work - typical) / (typical or it.step) for rank, it in profiles.items()}


def _suspects(recent: Mapping[int, Profile], hosts: Mapping[int, str]) -> tuple[list[int], int]:
    """Give the slowest rank, or all ranks of its host, and then the slowest of the other ranks."""
    order = sorted(recent, key=lambda rank: -recent[rank].work)
    own = [rank for rank in order if hosts[rank] == hosts[order[0]]]
    elsewhere = [rank for rank in order if hosts[rank] != hosts[order[0]]]
    choices = [(order[:1], order[1]), *((own, rival) for rival in elsewhere[:1])]
    return max(choices, key=lambda it: recent[it[0][-1]].work - recent[it[1]].work)


def _lateness(slow: Profile, other: Profile) -> float:
    """The seconds in each step for which one rank keeps the other waiting."""
    late = slow.work - other.work
    if slow.step_with_pauses - other.step_with_pauses > late / 2:
        # The other rank runs ahead instead of waiting.
        return 0.0
    if other.share("queued") > _CROWDED:  # With too few cores, chance decides who gets one.
        late -= max(0, slow.per_step("queued") - other.per_step("queued"))
    # A slow CPU delays nothing while its GPU still has work.
    return min(late, (1 - slow.gpu.busy) * slow.step) if slow.gpu else late


def _lasting(history: History, rank: int, rival: int, late: float) -> list[Round]:
    """Give the rounds in which `rank` was late, if the delay was long and too steady for noise.

    One short, sharp delay also raises a mean, so this first finds when the delay began and ended.
    """
    rounds, gains, lengths = list(history.rounds), [], []
    for one in rounds:
        slow, other = profile_of(rank, [one]), profile_of(rival, [one])
        is_sampled = slow.samples and other.samples
        gains.append((slow.work - other.work - late / 2) * slow.steps if is_sampled else 0.0)
        lengths.append((slow.seconds, slow.steps))
    span = _best_span(gains)
    rounds = rounds[span]
    if len(rounds) < _FEWEST_ROUNDS or not is_lasting(lengths[span]):
        return []
    for count in (len(rounds), min(_PARTS, len(rounds))):
        edges = pairwise(n * len(rounds) // count for n in range(count + 1))
        parts = [rounds[start:end] for start, end in edges]
        lates = [profile_of(rank, part).work - profile_of(rival, part).work for part in parts]
        if _is_beyond_chance(lates, tries=history.count / len(rounds)):
            return rounds
    return []


def _is_beyond_chance(values: Sequence[float], tries: float) -> bool:
    """Apply Student's t-test, with a threshold that rises with the number of tries so far.

    A long job is then about as unlikely to name a rank by chance as a short one.
    """
    squared, freedom = _FIRST_BAR**2 + 4 * math.log(tries), len(values) - 1
    # This approximates Student's threshold from that of the normal distribution.
    bar = math.sqrt(freedom * math.expm1(squared / (freedom - 0.5)))
    return fmean(values) >= bar * stdev(values) / math.sqrt(len(values))


def _best_span(gains: Sequence[float]) -> slice:
    """Find the consecutive items with the greatest sum."""
    best, best_sum, start, running = slice(0, 0), 0.0, 0, 0.0
    for index, gain in enumerate(gains):
        if running <= 0:
            start, running = index, 0.0
        running += gain
        if running > best_sum:
            best, best_sum = slice(start, index + 1), running
    return best


def _explain(named: Straggler, slow: Profile, other: Profile, late: float) -> Straggler:
    def in_io(profile: Profile) -> float:
        return sum(seconds for line, seconds in profile.lines.items() if line.startswith(f"{IO} "))

    more = {
        INPUT: slow.per_step("input") - other.per_step("input"),
        GC: slow.per_step("collection") - other.per_step("collection"),
        IO: in_io(slow) - in_io(other),
    }
    more[COMPUTE] = slow.work - other.work - sum(more.values())
    cause = max(more, key=more.__getitem__)
    if more[cause] < _OF_CAUSE * late:
        return named
    in_worker = cause == INPUT and bool(slow.worker_lines)
    lines = (slow.worker_lines, other.worker_lines) if in_worker else (slow.lines, other.lines)
    place, seconds = _worst_place(*lines, cause if cause in (INPUT, IO) else "")
    is_placed = bool(place) and seconds >= _OF_PLACE * late
    return replace(
        named,
        cause=cause,
        place=place if is_placed else "",
        in_worker=in_worker and is_placed,
        # One slow worker among several delays only its own batches, though it is always slow.
        now_and_then=slow.per_step("spikes") > late / 2 and not in_worker,
    )


def _worst_place(
    lines: Mapping[str, float], others: Mapping[str, float], kind: str
) -> tuple[str, float]:
    """Give the place where `lines` exceeds `others` most, and by how much. "" means any kind."""
    more = defaultdict[str, float](float)
    for sign, of_rank in ((1, lines), (-1, others)):
        for line, seconds in of_rank.items():
            more[line.partition(" ")[2]] += sign * seconds * line.startswith(kind)
    more.pop("", None)
    place, seconds = max(more.items(), key=lambda it: it[1], default=("", 0.0))
    return (place, seconds) if seconds > 0 else ("", 0.0)
