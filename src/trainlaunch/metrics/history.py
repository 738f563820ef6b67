"""The latest windows of all ranks, from which the leader finds stragglers and other things."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from functools import cached_property

from trainlaunch.metrics.reports import GpuLoad, Window
from trainlaunch.metrics.resuming import Resumption

# Nothing is said that has not held for this many seconds and steps.
SECONDS, STEPS = 20.0, 15
# This many seconds and steps are kept, but no more windows than this, unless in too few rounds.
_KEPT, _MOST_WINDOWS, _FEWEST_ROUNDS = (120.0, 100), 50_000, 8
# A round does not wait for a silent host any longer than this many reports of another.
_MOST_REPORTS = 3
# A data loader whose workers fetch for this share of the time can give no more.
_SATURATED = 0.8
_FEWEST_MOMENTS = 50

# By rank: its windows, from the time in which every host has reported once.
Round = dict[int, list[Window]]


class Profile:
    """How one rank has spent some windows. Times are seconds a step, and leave the pauses out."""

    def __init__(self, windows: Sequence[Window]) -> None:
        self._windows = windows
        self.steps = sum(window.steps for window in windows)
        self.seconds = sum(window.seconds for window in windows)
        self.samples = sum(window.samples for window in windows)
        self.step = self.seconds / (self.steps or 1)
        # The share of its samples in which it waited for other ranks, and the rest of a step.
        self.waiting = sum(window.waiting for window in windows) / (self.samples or 1)
        self.work = self.step * (1 - self.waiting)

    def per_step(self, name: str) -> float:
        """Of one of a window's times."""
        return float(sum(getattr(window, name) for window in self._windows)) / (self.steps or 1)

    def share(self, name: str) -> float:
        return self.per_step(name) / (self.step or 1)

    @property
    def pace(self) -> float:
        """With the pauses."""
        steps = sum(window.all_steps for window in self._windows)
        return sum(window.all_seconds for window in self._windows) / (steps or 1)

    @cached_property
    def lines(self) -> dict[str, float]:
        return self._spread((window.lines for window in self._windows), self.samples)

    @cached_property
    def worker_lines(self) -> dict[str, float]:
        samples = sum(window.worker_samples for window in self._windows)
        return self._spread((window.worker_lines for window in self._windows), samples)

    @property
    def loader_is_saturated(self) -> bool:
        return sum(self.worker_lines.values()) >= _SATURATED * self.step > 0

    def moments(self, *, waiting: bool) -> set[int]:
        own = (it.waiting_moments if waiting else it.moments for it in self._windows)
        return {moment for moments in own for moment in moments}

    @cached_property
    def gpu(self) -> GpuLoad | None:
        loads = [window.gpu for window in self._windows if window.gpu]
        if not loads:
            return None
        readings = sum(load.readings for load in loads)
        return GpuLoad(
            loads[-1].index,
            readings,
            busy=sum(load.busy * load.readings for load in loads) / readings,
            clock=sum(load.clock * load.readings for load in loads) / readings,
            used=max(load.used for load in loads),
            total=loads[-1].total,
            slowdowns=dict(sum((Counter(load.slowdowns) for load in loads), Counter[str]())),
        )

    def _spread(self, counts: Iterable[dict[str, int]], samples: int) -> dict[str, float]:
        summed = Counter[str]()
        for of_window in counts:
            summed.update(of_window)
        return {line: count / samples * self.step for line, count in summed.items()}


class History:
    """Of one attempt."""

    def __init__(self) -> None:
        # How the attempt began, once that is known. The first attempt has none.
        self.resumption: Resumption | None = None
        # The different steps that its ranks began from.
        self.first_steps: set[int] = set()
        self.rounds: deque[Round] = deque()
        # Of all rounds so far.
        self.count = 0
        # By rank.
        self.hosts: dict[int, str] = {}
        # Of each rank, in the last 20 s or as many as there have been.
        self.recent: dict[int, Profile] = {}
        # Of the rounds: their seconds and steps, pauses left out.
        self.lengths: deque[tuple[float, int]] = deque()
        self._open: Round = defaultdict(list)
        self._reports = Counter[str]()
        self._known: set[str] = set()

    @property
    def is_long_enough(self) -> bool:
        return is_lasting(self.lengths)

    def add(self, host: str, windows: Sequence[Window]) -> bool:
        """Say whether that has completed a round."""
        if not windows:
            return False
        for window in windows:
            self._open[window.rank].append(window)
            self.hosts[window.rank] = host
        self._known.add(host)
        self._reports[host] += 1
        if len(self._reports) < len(self._known) and self._reports[host] < _MOST_REPORTS:
            return False
        return self._close_round()

    def _close_round(self) -> bool:
        closed, self._open, self._reports = dict(self._open), defaultdict(list), Counter()
        profiles = sorted(map(Profile, closed.values()), key=lambda profile: profile.seconds)
        typical = profiles[len(profiles) // 2]
        if not typical.steps:  # It was a pause.
            return False
        self.rounds.append(closed)
        self.lengths.append((typical.seconds, typical.steps))
        self.count += 1
        while len(self.rounds) > _FEWEST_ROUNDS and (
            is_lasting(list(self.lengths)[1:], *_KEPT)
            or len(self.rounds) * len(self.hosts) > _MOST_WINDOWS
        ):
            del self.rounds[0], self.lengths[0]
        lengths, count = list(self.lengths), 1
        while count < len(lengths) and not is_lasting(lengths[-count:]):
            count += 1
        latest = list(self.rounds)[-count:]
        ranks = sorted({rank for it in latest for rank in it})
        self.recent = {rank: profile_of(rank, latest) for rank in ranks}
        return True


def profile_of(rank: int, rounds: Iterable[Round]) -> Profile:
    return Profile([window for it in rounds for window in it.get(rank, ())])


def is_lasting(
    lengths: Sequence[tuple[float, int]], seconds: float = SECONDS, steps: int = STEPS
) -> bool:
    return sum(it[0] for it in lengths) >= seconds and sum(it[1] for it in lengths) >= steps


def waiting_together(profiles: Iterable[Profile]) -> float | None:
    """The share of the time in which all ranks wait at once, which is the collectives' own time.

    None if too few moments were sampled in all of them.
    """
    paired = [profile for profile in profiles if profile.moments(waiting=False)]
    if len(paired) < 2:
        return None
    common = set.intersection(*(profile.moments(waiting=False) for profile in paired))
    if len(common) < _FEWEST_MOMENTS:
        return None
    return len(common.intersection(*(it.moments(waiting=True) for it in paired))) / len(common)
