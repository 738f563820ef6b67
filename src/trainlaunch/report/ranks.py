"""The table of a running job's ranks. Ranks that are alike share a row, so it fits one screen."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from trainlaunch.diagnose.wording import duration, name_ranks, percent
from trainlaunch.job.text import readable_size
from trainlaunch.record.format import Record

COLUMNS = ("Rank", "Host", "State", "Step", "Last step", "Memory", "GPU", "Where")
_MOST_ROWS = 8
# A rank is training if its last step is no older than this many seconds, or this many steps.
_RECENT_SECONDS, _RECENT_STEPS = 5.0, 3

Number = TypeVar("Number", int, float)


@dataclass(frozen=True)
class RankNow:
    """A rank as its host last saw it. These are also the keys of a rank in the JSON."""

    rank: int
    host: str
    state: str
    step: int | None
    # The last step that the record knows of ended this many seconds ago.
    step_age: float | None
    place: str
    memory: int | None
    gpu_load: float | None


def ranks_of(record: Record, step_time: float, now: float, *, is_stale: bool) -> list[RankNow]:
    ranks = []
    for it in record.ranks:
        age = None if it.stepped_at is None else round(max(0, record.seconds - it.stepped_at), 1)
        is_recent = age is not None and age <= max(_RECENT_SECONDS, _RECENT_STEPS * step_time)
        state = "training" if is_recent and it.state in ("running", "waiting") else it.state
        # "running" would be wrong for a rank that sleeps, and we know only that it makes no step.
        state = "no step" if state == "running" and age is not None else state
        state = "unknown" if is_stale and state not in ("failed", "exited") else state
        # The hosts write at different moments, so their steps compare only by their ages now.
        age = None if age is None else round(age + max(0, now - record.written_at), 1)
        ranks.append(
            RankNow(it.rank, record.host, state, it.step, age, it.place, it.memory, it.gpu_load)
        )
    return ranks


def rank_table(ranks: Sequence[RankNow]) -> list[tuple[str, ...]]:
    """Give the headings and the rows. A column that no rank has a value for is left out."""
    groups = _grouped(ranks, lambda it: (it.state, it.place))
    if len(groups) > _MOST_ROWS:
        # A rank that trains is at whatever line it happened to be seen, which tells nothing.
        groups = _grouped(ranks, lambda it: (it.state, "" if it.state == "training" else it.place))
    if len(groups) > _MOST_ROWS:
        middle = [rank for group in groups[_MOST_ROWS - 2 : -1] for rank in group]
        groups[_MOST_ROWS - 2 : -1] = [middle]
    columns = zip(COLUMNS, *map(_row, groups), strict=True)
    return list(zip(*(column for column in columns if any(column[1:])), strict=True))


def _grouped(
    ranks: Sequence[RankNow], key: Callable[[RankNow], tuple[str, str]]
) -> list[list[RankNow]]:
    """The rarest come first, as those are the ranks that the others wait for."""
    groups = defaultdict(list)
    for rank in ranks:
        groups[key(rank)].append(rank)
    return sorted(groups.values(), key=lambda it: (it[0].state == "training", len(it), it[0].rank))


def _row(group: Sequence[RankNow]) -> tuple[str, ...]:
    hosts = list(dict.fromkeys(it.host for it in group))
    return (
        name_ranks([it.rank for it in group], most=2).partition(" ")[2],
        hosts[0] if len(hosts) == 1 else f"{len(hosts)} hosts",
        _commonest(it.state for it in group),
        _range((it.step for it in group), str),
        _range((it.step_age for it in group), duration, " ago"),
        _range((it.memory for it in group), readable_size),
        _range((it.gpu_load for it in group), percent),
        _commonest(it.place for it in group),
    )


def _commonest(values: Iterable[str]) -> str:
    counts = Counter(filter(None, values))
    more = f" and {len(counts) - 1} more" if len(counts) > 1 else ""
    return "".join(value for value, _ in counts.most_common(1)) + more


def _range(values: Iterable[Number | None], word: Callable[[Number], str], end: str = "") -> str:
    if not (known := [value for value in values if value is not None]):
        return ""
    least, most = word(min(known)), word(max(known))
    if least != most and least.partition(" ")[2] == most.partition(" ")[2]:
        least = least.partition(" ")[0]  # The unit is the same.
    return (most if least == most else f"{least}-{most}") + end
