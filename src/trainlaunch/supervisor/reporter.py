"""Tells the coordinator what happens in one step."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from trainlaunch.coordinator.events import Event
from trainlaunch.coordinator.messages import Done, Gone, Trouble
from trainlaunch.diagnose.cause import Cause
from trainlaunch.job.secrets import Redactor


@dataclass(frozen=True)
class Reporter:
    step: int
    post: Callable[[Event], None]
    # Causes leave this host only without its secrets.
    redact: Redactor

    def trouble(self, cause: Cause) -> None:
        self.post(Trouble(self.step, cause.cleaned(self.redact)))

    def done(self, done: Done) -> None:
        self.post(replace(done, causes=tuple(cause.cleaned(self.redact) for cause in done.causes)))


# JOINED: What the coordinator has said about the early end of a launch.
@dataclass
class Halting:
    begun: asyncio.Event = field(default_factory=asyncio.Event)
    # None if it is for a stop.
    cause: Cause | None = None
    gone: Gone = field(default_factory=lambda: Gone(0))
