"""What a runner or a stage has done on each host, around a launch. Each chore is a step."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from trainlaunch.job.job import Job
from trainlaunch.process.keepers import Keepers
from trainlaunch.runners.plan import Plan


@dataclass(frozen=True)
class Site:
    """What the chores of one attempt work with."""

    job: Job
    plan: Plan
    scratch: Path
    # Processes that are started with these end with the attempt.
    keepers: Keepers
    # Clears up when the attempt is over.
    leftovers: ExitStack
    # The launch is being cut short; it has ended on all hosts; the job is being stopped.
    halted: asyncio.Event
    judged: asyncio.Event
    stopped: asyncio.Event
    # By host: what the chores so far have returned. Only the leader has every host's, and the
    # others have the leader's.
    facts: dict[str, dict[str, str]] = field(default_factory=dict)


Chore = Callable[[Site], Awaitable[dict[str, str] | None]]


@dataclass(frozen=True)
class Chores:
    """By name, in order. Those `after` run once the launch's processes are gone, come what may."""

    before: Mapping[str, Chore] = field(default_factory=dict)
    after: Mapping[str, Chore] = field(default_factory=dict)

    def around(self, inner: "Chores") -> "Chores":
        return Chores({**self.before, **inner.before}, {**inner.after, **self.after})
