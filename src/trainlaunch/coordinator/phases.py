"""A job is a series of numbered phases, and this file says which phase follows which.

Hosts that share their fate all end one phase before any of them begins the next.
"""

from dataclasses import dataclass

# A job begins with these two phases.
JOIN, PREPARE = "join", "prepare"
# Every attempt has these. RESET ends what is left of the last launch, so that no host still holds
# its port or store. A launcher may span hosts, so the keepers stay until END_LAUNCHER is over.
RESET, LAUNCH, LINGER, END_LAUNCHER = "reset", "launch", "linger", "end the launcher"
# These come between a failed attempt and the next one, if the hosts share checkpoints. END_ATTEMPT
# ends every process that could still write one.
END_ATTEMPT, SHARE = "end the attempt", "share checkpoints"


@dataclass(frozen=True)
class Outline:
    """The little that the coordinator has to know about one launch's plan."""

    stage: str
    is_training: bool = True
    restartable: bool = False
    # The runner and the stage may add hooks around the launch. Each hook is a phase.
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    shares_checkpoints: bool = False

    @property
    def phases(self) -> tuple[str, ...]:
        return (RESET, *self.before, LAUNCH, LINGER, END_LAUNCHER, *self.after)


@dataclass(frozen=True)
class Phase:
    number: int = 0
    name: str = JOIN
    # After PREPARE, a phase belongs to a launch and to one of its attempts, which count from 1.
    outline: Outline | None = None
    attempt: int = 0

    @property
    def follows_launch(self) -> bool:
        """Such a phase cleans up, so neither a failure nor a stop cuts it short."""
        return self.name in (LINGER, END_LAUNCHER, *(self.outline.after if self.outline else ()))

    @property
    def precedes_restart(self) -> bool:
        return self.name in (END_ATTEMPT, SHARE)

    @property
    def is_training(self) -> bool:
        return bool(self.outline and self.outline.is_training)

    @property
    def is_before_training(self) -> bool:
        """True in the phases of a stage such as the preflight."""
        return bool(self.outline and not self.outline.is_training)

    def next_in_attempt(self) -> "Phase | None":
        names = self.outline.phases if self.outline else (JOIN, PREPARE)
        later = names[names.index(self.name) + 1 :]
        return Phase(self.number + 1, later[0], self.outline, self.attempt) if later else None

    def next_toward_restart(self) -> "Phase":
        """The next attempt begins only once the hosts have the same checkpoints."""
        if self.outline and self.outline.shares_checkpoints and self.name != SHARE:
            name = SHARE if self.name == END_ATTEMPT else END_ATTEMPT
            return Phase(self.number + 1, name, self.outline, self.attempt)
        return Phase(self.number + 1, RESET, self.outline, self.attempt + 1)

    def next_launch(self, launches: tuple[Outline, ...]) -> "Phase | None":
        later = launches[launches.index(self.outline) + 1 :] if self.outline else launches
        return Phase(self.number + 1, RESET, later[0], 1) if later else None
