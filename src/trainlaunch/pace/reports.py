"""What a host tells the leader of its ranks' steps. Times are durations, as clocks differ."""

from dataclasses import dataclass, field

# Beside the causes of `diagnose.training`: the time of a rank's data-loader workers.
WORKER = "worker"


@dataclass(frozen=True)
class Totals:
    """Of one attempt so far."""

    steps: int
    basis: str
    # From the first step's beginning to the last one's end, and from there until now.
    span: float
    quiet: float
    input: float = 0.0
    # By how much its long steps were longer than usual, and how much of that is explained by its
    # own input and garbage collection. Stalls are apart.
    excess: float = 0.0
    explained: float = 0.0
    stalled: float = 0.0
    is_stalled: bool = False
    # Of the excess, what was only more of the usual work.
    varied: float = 0.0


@dataclass(frozen=True)
class RankPace:
    rank: int
    # Of its latest ordinary steps that were sampled: how many, the mean seconds in which it worked
    # and waited for other ranks, and the standard deviation of the first.
    looks: int
    own: float
    wait: float
    spread: float
    # The share of its latest steps' time that it waited for input.
    starved: float = 0.0
    # Its latest long steps, and those among them in which it was itself the one at work.
    long_steps: int = 0
    delays: int = 0
    are_regular: bool = False
    # By what share its delays lengthen the mean step. And their seconds in the whole attempt.
    delay_share: float = 0.0
    delayed: float = 0.0
    # The seconds of its longest delay, and of its fourth longest.
    longest: float = 0.0
    fourth: float = 0.0


@dataclass(frozen=True)
class Spent:
    """Seconds a step."""

    kind: str
    place: str
    seconds: float
    awaits_worker: bool = False


@dataclass(frozen=True)
class Profile:
    rank: int
    kinds: dict[str, float]
    # The largest.
    places: tuple[Spent, ...] = ()
    # Where most of the time of its delays went.
    delay: Spent | None = None
    # The standard deviations of some of `kinds`.
    spreads: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Pace:
    attempt: int
    totals: Totals
    ranks: tuple[RankPace, ...] = ()
    # Of the ranks that work the most and the least, and of the one with the most delays.
    profiles: tuple[Profile, ...] = ()
