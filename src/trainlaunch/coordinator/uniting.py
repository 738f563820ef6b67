"""Neighbours that may come to share their fate, should their ranks show one world."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_

from trainlaunch.coordinator import faults
from trainlaunch.coordinator.events import Timer
from trainlaunch.coordinator.leader import Leader, Rulings
from trainlaunch.coordinator.messages import (
    Done,
    Evidence,
    Gone,
    Report,
    Stalled,
    Stop,
    Trouble,
    Withdrawal,
)
from trainlaunch.coordinator.orders import SetTimer
from trainlaunch.diagnose.stall import Stall
from trainlaunch.diagnose.verdict import first_cause

# A host whose ranks have ended waits this long to hear that they were part of one world.
HOLD = 5.0

# For the host's own leader, for the first host, and for the agent.
Screened = Iterator[Report | Stop | Withdrawal | SetTimer]


@dataclass
class Candidate:
    """Stands between a host's training and its own leader, for as long as the hosts are apart.

    That leader hears only what it would from a launch that is not watched.
    """

    # False once this host, or at the first host any, has gone its own way.
    may_unite: bool = True
    # Its ranks are in a group that they do not fill.
    reaches_beyond: bool = False
    # In order, for the leader of all. And the Done that its own leader has not heard yet.
    said: tuple[Report | Stop, ...] = ()
    held: Done | None = None

    def screen(self, report: Report | Stop) -> Screened:
        if isinstance(report, Done):
            self.held = report
        elif isinstance(report, Stalled):
            self.said = (*(it for it in self.said if not isinstance(it, Stalled)), report)
        elif not isinstance(report, Evidence):
            self.said += (report,)
        if isinstance(report, Trouble | Stop | Stalled | Evidence):
            yield report
        if self.held and (self._is_stopped or not (self.may_unite and self.reaches_beyond)):
            yield from self.give_up()
        elif report is self.held:
            yield SetTimer(Timer.UNITING, report.step, HOLD)

    def give_up(self) -> Screened:
        done, self.held, self.may_unite = self.held, None, False
        if not done:
            return
        failed = any(exit.code for exit in done.exits) and not self._is_stopped
        cause = first_cause([it.cause for it in self.said if isinstance(it, Trouble)])
        gone = reduce(or_, (it for it in self.said if isinstance(it, Gone)), Gone(done.step))
        yield Withdrawal(gone, cause if failed else None)
        # From a part of a world, the wrong rank would be blamed.
        yield replace(done, states=()) if self.reaches_beyond else done

    @property
    def replay(self) -> tuple[Report | Stop, ...]:
        return (*self.said, *filter(None, [self.held]))

    @property
    def _is_stopped(self) -> bool:
        return any(isinstance(report, Stop) for report in self.said)


def go_on_without(leader: Leader, host: str, withdrawal: Withdrawal) -> Rulings:
    """`host` gave up while the news was on its way. It ends by itself, so nothing restarts."""
    step = withdrawal.gone.step
    leader.size -= 1
    leader.setback = leader.setback or faults.withdrawn(host)
    reports: list[Report] = [Trouble(step, withdrawal.cause)] if withdrawal.cause else []
    # The last has the leader count again whether all of the remaining hosts have stalled.
    for report in (*reports, withdrawal.gone, Stalled(step, Stall.MOVING)):
        yield from leader.hear(host, report)
