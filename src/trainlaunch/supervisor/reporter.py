"""Tells the coordinator what happens in one step."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from trainlaunch.coordinator.events import Event
from trainlaunch.coordinator.messages import Done, Trouble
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
