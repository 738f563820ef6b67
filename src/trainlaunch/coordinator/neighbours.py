"""The mode of hosts that do not share their fate. They spread news, and decide nothing together."""

from collections.abc import Iterator
from dataclasses import dataclass

from trainlaunch.coordinator.messages import CauseWanted, Finished, FirstCause, News
from trainlaunch.coordinator.orders import Send
from trainlaunch.diagnose.cause import Cause

# What is to be sent, and what is news to this host.
Spread = Iterator[Send | News]


@dataclass
class Neighbours:
    host: str
    # The host that passes news on. Only it keeps count of those that have not finished.
    relay: str
    running: frozenset[str] = frozenset()
    # What this host has said before it had a link to the relay. None once it has.
    unsent: tuple[News, ...] | None = ()

    # The first failure on any of these hosts that is not secondary.
    cause: Cause | None = None
    cause_wanted: bool = False
    all_finished: bool = False

    def share(self, cause: Cause) -> Spread:
        return self.say(CauseWanted() if cause.is_secondary else FirstCause(cause))

    def say(self, news: News) -> Spread:
        if self.host == self.relay:
            yield from self.hear(self.host, news)
        elif self.unsent is None:
            yield Send(news)
        else:
            self.unsent += (news,)

    def greet(self, host: str) -> Spread:
        if self.host != self.relay:
            unsent, self.unsent = self.unsent, None
            yield from map(Send, unsent or ())
        elif self.cause:
            yield Send(FirstCause(self.cause), host)

    def hear(self, host: str, news: News) -> Spread:
        match news:
            case FirstCause(cause) if not self.cause:
                self.cause = cause
            case CauseWanted() if not (self.cause or self.cause_wanted):
                self.cause_wanted = True
            case Finished() if not self.all_finished:
                self.running -= {host}
                self.all_finished = not self.running
                if self.running:
                    return
            case _:
                return
        if self.host == self.relay:
            yield Send(news)
        yield news
