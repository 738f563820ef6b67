"""In a local run, one loopback address stands in for the first host's name."""

from dataclasses import replace

from trainlaunch.coordinator.events import Event
from trainlaunch.coordinator.messages import Done, Evidence, Registrations
from trainlaunch.diagnose.evidence import Registration
from trainlaunch.job.job import Job


def with_host_names(event: Event, job: Job) -> Event:
    """Put the name back into claims, where a loopback address means a world on each host."""
    if not job.placement.local_run:
        return event

    def named(claim: Registration) -> Registration:
        address, _, port = claim.address.rpartition(":")
        stands_in = address == job.placement.address_of(job.master)
        return replace(claim, address=f"{job.master}:{port}") if stands_in else claim

    if isinstance(event, Registrations):
        return replace(event, claims=tuple(map(named, event.claims)))
    if isinstance(event, Done | Evidence):
        states = (replace(s, claim=s.claim and named(s.claim)) for s in event.states)
        return replace(event, states=tuple(states))
    return event
