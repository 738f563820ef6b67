"""Notices that the script has seeded a random generator. It imports nothing."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# Python's generator renews its state after this many bits. Imports draw far fewer than 8 times it.
_ROUND, _ROUNDS = 624 * 32, 8


class Seeds:
    """Of Python's, NumPy's and torch's global generators."""

    def __init__(self, after_import: Callable[[str, Callable[[Any], None]], None]) -> None:
        self._checks: list[Callable[[], bool]] = []
        self._are_set = False
        after_import("random", self._watch_python)
        after_import("numpy.random", lambda module: self._watch(lambda: module.get_state()[1][0]))
        after_import("torch", lambda torch: self._watch(lambda: torch.initial_seed()))

    def are_set(self) -> bool:
        self._are_set = self._are_set or any(check() for check in self._checks)
        return self._are_set

    def _watch(self, read: Callable[[], object]) -> None:
        try:
            first = read()
            self._checks.append(lambda: bool(read() != first))
        except Exception:
            pass  # A module of the user's by that name.

    def _watch_python(self, random: Any) -> None:
        """Libraries draw from it as they load, so a change alone says nothing."""

        if not hasattr(random, "Random"):
            return
        twin, course = random.Random(), set()
        twin.setstate(random.getstate())
        for _ in range(_ROUNDS):
            course.add(twin.getstate()[1][1])
            twin.getrandbits(_ROUND)
        self._watch(lambda: random.getstate()[1][1] in course)
