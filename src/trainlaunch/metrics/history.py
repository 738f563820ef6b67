"""Keeps the latest windows of all ranks, for the rules in `stragglers.py` and `findings.py`."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from trainlaunch.metrics.reports import GpuLoad, Window

# A problem is reported only when it has lasted for this many seconds and steps.
SECONDS, STEPS = 20.0, 15
# The history reaches back this many seconds and steps.
_KEPT = 120.0, 100
# A large job's history is cut to this many windows, but never to fewer than this many rounds.
_MOST_WINDOWS, _FEWEST_ROUNDS = 50_000, 8
# Once a host has reported this often in one round, the round stops waiting for silent hosts.
_MOST_REPORTS = 3
# A data loader is at its limit when its workers make batches for this share of the time.
_SATURATED = 0.8
_FEWEST_MOMENTS = 50

# A round lasts until every host has reported. It maps each rank to its windows from that time.
Round = dict[int, list[Window]]


@dataclass(frozen=True)
class Resumption:
    """The step that a restart began from (None if unknown), and the work that was lost."""

    attempt: int
    first_step: int | None
    lost_steps: int = 0
    lost_seconds: float = 0.0
    # This is the library that runs the training loop, as in `Metrics.trainer`.
    trainer: str = ""

    @property
    def has_started_over(self) -> bool:
        return self.first_step == 0 and self.lost_steps > 0


class Profile:
    """How one rank spent its time in some windows, with the pauses left out."""

    def __init__(self, windows: Sequence[Window]) -> None:
        self._windows = windows
        self.steps = sum(window.steps for window in windows)
        self.seconds = sum(window.seconds for window in windows)
        self.samples = sum(window.samples for window in windows)
        self.step = self.seconds / (self.steps or 1)
        # The rank waits for others for the share `waiting` of a step, and works for `work` seconds.
        self.waiting = sum(window.waiting for window in windows) / (self.samples or 1)
        self.work = self.step * (1 - self.waiting)

    def per_step(self, name: str) -> float:
        """Give the mean seconds per step of the `Window` field with this name."""
        return float(sum(getattr(window, name) for window in self._windows)) / (self.steps or 1)

    def share(self, name: str) -> float:
        return self.per_step(name) / (self.step or 1)

    @property
    def step_with_pauses(self) -> float:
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
        """Turn each line's count of samples into seconds per step."""
        summed = Counter[str]()
        for of_window in counts:
            summed.update(of_window)
        return {line: count / samples * self.step for line, count in summed.items()}


class History:
    """The recent rounds of one attempt."""

    def __init__(self) -> None:
        # This is set after a restart, once the step that the attempt began from is certain.
        self.resumption: Resumption | None = None
        # Ranks that loaded different checkpoints put more than one step into this set.
        self.first_steps: set[int] = set()
        self.rounds: deque[Round] = deque()
        # Each round lasted this many seconds and steps, not counting pauses.
        self.lengths: deque[tuple[float, int]] = deque()
        # The count includes the rounds that are no longer kept.
        self.count = 0
        # For each rank, these hold its host, and its profile over the last SECONDS and STEPS.
        self.hosts: dict[int, str] = {}
        self.recent: dict[int, Profile] = {}
        self._open: Round = defaultdict(list)
        self._reports = Counter[str]()
        self._known: set[str] = set()

    @property
    def is_long_enough(self) -> bool:
        return is_lasting(self.lengths)

    def add(self, host: str, windows: Sequence[Window]) -> bool:
        """Add a host's windows. Return True if they complete a round."""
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
        if not typical.steps:  # The whole round was a pause.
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
    """Give the share of the time in which all ranks wait at once: the collectives' own time.

    Give None if the ranks were sampled at too few common moments.
    """
    paired = [profile for profile in profiles if profile.moments(waiting=False)]
    if len(paired) < 2:
        return None
    common = set.intersection(*(profile.moments(waiting=False) for profile in paired))
    if len(common) < _FEWEST_MOMENTS:
        return None
    return len(common.intersection(*(it.moments(waiting=True) for it in paired))) / len(common)
