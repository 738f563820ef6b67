"""How regularly a host's ranks step, from which the limits for a stall follow."""

_RHYTHM = 20


class Cadence:
    """Of one attempt."""

    def __init__(self, earlier: "Cadence | None" = None) -> None:
        # When the latest step ended.
        self.latest = 0.0
        # An earlier attempt's checkpoints and evaluations will come again.
        self._longest: float = earlier._longest if earlier else 0.0
        self._steps: dict[int, int] = {}
        self._ends: dict[int, float] = {}

    @property
    def longest_gap(self) -> float | None:
        """None before the 20th step."""
        return self._longest if max(self._steps.values(), default=0) >= _RHYTHM else None

    def add(self, rank: int, steps: int, end: float) -> None:
        """`steps` are the rank's so far."""
        self._longest = max(self._longest, end - self._ends.get(rank, end))
        self._steps[rank], self._ends[rank] = steps, end
        self.latest = max(self.latest, end)
