"""Decides from two samples of a rank whether it got anything done in between."""

from dataclasses import dataclass
from enum import IntEnum

from trainlaunch.hardware.activity import Usage

# Below this share of a core, it is only the polling threads of Gloo, NCCL and the like.
_IDLE_CPU = 0.02
# Beside an unfinished collective: more bytes a second than a log, more CPU than a metrics agent.
_LOG_RATE = 8192
_CHILD_CPU = 0.25


class Stall(IntEnum):
    MOVING = 0
    # Nothing moves that we can see, but something may that we cannot.
    UNSURE = 1
    STUCK = 2


@dataclass(frozen=True)
class Pulse:
    """A probe's cheap answer."""

    position: str = ""
    own_cpu: float = 0.0
    completed: int = 0
    # The back end of an unfinished collective.
    pending: str = ""
    # Its main thread is making the store of a process group.
    in_rendezvous: bool = False


@dataclass(frozen=True)
class Sample:
    time: float
    usage: Usage
    # The probe's latest answer, which is an old one while the GIL is held.
    pulse: Pulse


def judge_activity(before: Sample, now: Sample) -> Stall:
    if now.pulse.completed != before.pulse.completed:
        return Stall.MOVING
    # The store's server polls itself while it waits for the other ranks.
    if before.pulse.in_rendezvous and now.pulse.in_rendezvous:
        return Stall.MOVING if _works_meanwhile(before, now) else Stall.STUCK
    cpu = (now.usage.cpu - now.pulse.own_cpu) - (before.usage.cpu - before.pulse.own_cpu)
    computes = cpu > _IDLE_CPU * (now.time - before.time)
    moved = now.pulse.position != before.pulse.position
    if now.pulse.pending:
        # A rank that waits in NCCL spins, in one place. One that waits in Gloo sleeps.
        works = computes and (moved or now.pulse.pending != "nccl")
        return Stall.MOVING if works or _works_meanwhile(before, now) else Stall.STUCK
    if now.usage.io != before.usage.io or now.usage.pids != before.usage.pids:
        return Stall.MOVING
    if now.usage.in_disk_wait or (computes and moved):
        return Stall.MOVING
    return Stall.UNSURE if computes else Stall.STUCK


def _works_meanwhile(before: Sample, now: Sample) -> bool:
    """Tell a rank that is busy beside an asynchronous call from one that waits and logs."""
    seconds, usage = now.time - before.time, now.usage
    main_thread_runs = (
        usage.voluntary_switches != before.usage.voluntary_switches
        or now.pulse.position != before.pulse.position
    )
    transfers = main_thread_runs and abs(usage.io - before.usage.io) > _LOG_RATE * seconds
    return transfers or usage.children_cpu - before.usage.children_cpu > _CHILD_CPU * seconds
