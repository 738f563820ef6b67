"""What the work of a phase tells the coordinator, and what it has heard from it."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from trainlaunch.coordinator.events import Event
from trainlaunch.coordinator.messages import Done, Evidence, Gone, Registrations, Trouble
from trainlaunch.diagnose.cause import Cause
from trainlaunch.diagnose.evidence import Registration
from trainlaunch.job.job import Job
from trainlaunch.job.secrets import Redactor


@dataclass(frozen=True)
class Reporter:
    phase: int
    post: Callable[[Event], None]
    # A cause leaves this host only once its secrets are masked.
    redact: Redactor

    def trouble(self, cause: Cause) -> None:
        self.post(Trouble(self.phase, cause.cleaned(self.redact)))

    def done(self, done: Done) -> None:
        self.post(replace(done, causes=tuple(cause.cleaned(self.redact) for cause in done.causes)))


@dataclass
class Halting:
    """What the coordinator has said about the early end of a launch."""

    begun: asyncio.Event = field(default_factory=asyncio.Event)
    # A halt without a cause is for a stop.
    cause: Cause | None = None
    gone: Gone = field(default_factory=lambda: Gone(0))


def with_host_names(event: Event, job: Job) -> Event:
    """In a local run, a loopback address stands in for the first host's name. Put the name back.

    The diagnosis would otherwise conclude that each host's ranks meet at a store of their own.
    """
    if not job.placement.local_run:
        return event

    def named(registration: Registration) -> Registration:
        address, _, port = registration.address.rpartition(":")
        stands_in = address == job.placement.address_of(job.master)
        return replace(registration, address=f"{job.master}:{port}") if stands_in else registration

    if isinstance(event, Registrations):
        return replace(event, ranks=tuple(map(named, event.ranks)))
    if isinstance(event, Done | Evidence):
        states = (
            replace(it, registration=it.registration and named(it.registration))
            for it in event.states
        )
        return replace(event, states=tuple(states))
    return event
