"""A job as a series of numbered steps. All hosts end one step before any begins the next."""

from dataclasses import dataclass

# The tasks of the first two steps.
JOIN, PREPARE = "join", "prepare"
# The tasks of every attempt. Between MEET and LAUNCH, no host holds the last launch's port or
# store. A launcher may span hosts, so none ends its other processes until END_LAUNCHER is over.
MEET, LAUNCH, LINGER, END_LAUNCHER = "meet", "launch", "linger", "end the launcher"
# Between a failed attempt and the next, where hosts share checkpoints. The first of these ends
# every process that could still write.
END_ATTEMPT, SHARE = "end the attempt", "share checkpoints"


@dataclass(frozen=True)
class Outline:
    """What the coordinator knows of a plan."""

    stage: str
    is_training: bool = True
    restartable: bool = False
    # The tasks that its runner and its stage add.
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    shares_checkpoints: bool = False

    @property
    def tasks(self) -> tuple[str, ...]:
        return (MEET, *self.before, LAUNCH, LINGER, END_LAUNCHER, *self.after)


# A job's launches, in order.
Course = tuple[Outline, ...]


@dataclass(frozen=True)
class Step:
    number: int = 0
    task: str = JOIN
    # From the first MEET on: the launch that the step belongs to, and the attempt, from 1.
    outline: Outline | None = None
    attempt: int = 0

    @property
    def follows_launch(self) -> bool:
        """Such a step clears up, so it is taken to its end whatever has happened."""
        return self.task in (LINGER, END_LAUNCHER, *(self.outline.after if self.outline else ()))

    @property
    def precedes_restart(self) -> bool:
        return self.task in (END_ATTEMPT, SHARE)

    @property
    def is_training(self) -> bool:
        return bool(self.outline and self.outline.is_training)

    @property
    def is_before_training(self) -> bool:
        return bool(self.outline and not self.outline.is_training)

    def next_in_attempt(self) -> "Step | None":
        tasks = self.outline.tasks if self.outline else (JOIN, PREPARE)
        later = tasks[tasks.index(self.task) + 1 :]
        return Step(self.number + 1, later[0], self.outline, self.attempt) if later else None

    def next_toward_restart(self) -> "Step":
        """The next attempt begins only once the hosts have the same checkpoints."""
        if self.outline and self.outline.shares_checkpoints and self.task != SHARE:
            task = SHARE if self.task == END_ATTEMPT else END_ATTEMPT
            return Step(self.number + 1, task, self.outline, self.attempt)
        return Step(self.number + 1, MEET, self.outline, self.attempt + 1)

    def next_launch(self, course: Course) -> "Step | None":
        later = course[course.index(self.outline) + 1 :] if self.outline else course
        return Step(self.number + 1, MEET, later[0], 1) if later else None
