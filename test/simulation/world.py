"""Time, the network, and all that can go wrong with hosts and links."""

import heapq
import itertools
import math
import random
from dataclasses import dataclass, field

from simulation.host import Host
from simulation.scenario import HOST_TIMEOUT
from trainlaunch.coordinator.events import (
    Heard,
    LinkEnd,
    LinkEnded,
    LinkOpened,
    Started,
    StopRequested,
)
from trainlaunch.coordinator.transport.connection import beat_interval

# A host that has not ended by now never will.
END_OF_TIME = 50_000.0


@dataclass(eq=False)
class End:
    """One host's end of a link. As over TCP, it gets a prefix of what was sent, in order."""

    host: Host
    far: "End" = field(default=None, repr=False)
    is_open: bool = True
    gave_up_at: float = math.inf
    on_its_way: list = field(default_factory=list)


class World:
    def __init__(self, scenario):
        self.scenario = scenario
        self.dice = random.Random(scenario.seed)
        self.now = 0.0
        self.names = tuple(f"algo-{number + 1}" for number in range(scenario.hosts))
        self.hosts = [Host(self, number) for number in range(scenario.hosts)]
        self.struck = []
        # By the number of a phase: the hosts that have done it, and those whose ranks are down.
        self.done = {}
        self.ranks_down = {}
        self.ranks_up = {}
        self._agenda = []
        self._order = itertools.count()
        self._events = 0
        self._mishaps = sorted(scenario.mishaps, key=lambda mishap: -mishap.moment)

    def run(self):
        for host in self.hosts:
            self.after(self.dice.uniform(0, 2), host, host.handle, Started())
        while self._agenda and self.now < END_OF_TIME:
            while self._mishaps and self._mishaps[-1].moment <= self._events:
                self._strike(self._mishaps.pop())
            self.now, _, host, act, arguments = heapq.heappop(self._agenda)
            if host and host.frozen_until > self.now:
                self.after(host.frozen_until - self.now, host, act, *arguments)
            elif not host or host.is_running:
                self._events += 1
                act(*arguments)
        return self

    def after(self, seconds, host, act, *arguments):
        """Have `host` act, once it is not frozen and if it is still running."""
        # Rounding must not bring a frozen host's act round again at the same moment.
        when = max(self.now + seconds, host.frozen_until if host else 0)
        heapq.heappush(self._agenda, (when, next(self._order), host, act, arguments))

    def dial(self, host):
        first = self.hosts[0]
        # The first host admits each other host only once.
        if host.has_left or first.has_left or not first.is_running or host.name in first.links:
            return
        if not first.is_listening or self._unreachable_for(host, first) or first.is_frozen:
            self.after(max(1, self._unreachable_for(host, first)), host, self.dial, host)
            return
        near, far = End(host), End(first)
        near.far, far.far = far, near
        host.links[first.name], first.links[host.name] = near, far
        self._carry(near, LinkOpened(first.name))
        first.handle(LinkOpened(host.name))

    def send(self, end, message):
        if end.is_open:
            self._carry(end.far, Heard(end.host.name, message))

    def close(self, end, how):
        """Close this end, which the other will notice."""
        if end.is_open:
            end.is_open = False
            if how is not LinkEnd.GOODBYE and self.dice.random() < 0.5:
                del end.far.on_its_way[self.dice.randint(0, len(end.far.on_its_way)) :]
            self._carry(end.far, how)

    def _carry(self, end, item):
        end.on_its_way.append(item)
        delay = self.dice.uniform(0, self.scenario.longest_delay)
        self.after(delay, end.host, self._arrive, end)

    def _arrive(self, end):
        host = end.host
        if not (end.is_open and end.on_its_way):
            return
        if wait := self._unreachable_for(host, end.far.host):
            self.after(wait, host, self._arrive, end)
        elif isinstance(item := end.on_its_way.pop(0), LinkEnd):
            self._end_link(end, item)
        else:
            host.handle(item)

    def _end_link(self, end, how):
        if end.is_open:
            end.gave_up_at = self.now if how is LinkEnd.SILENT else math.inf
            self.close(end, LinkEnd.CLOSED)
            peer = end.far.host.name
            if end.host.number and not end.host.was_admitted:  # Its knock has failed.
                return
            end.host.handle(LinkEnded(peer, how, end.host.own_silence(end)))

    def _unreachable_for(self, one, other):
        return max(0, one.cut_off_until - self.now, other.cut_off_until - self.now)

    def _strike(self, mishap):
        host = self.hosts[mishap.host]
        if not host.is_running or host.has_left:
            return
        self.struck.append(mishap)
        ends = list(host.links.values())
        if mishap.kind == "stop":
            self.after(0, host, self._ask_to_stop, host)
        elif mishap.kind == "kill":
            host.die()
            for end in ends:
                self.close(end, LinkEnd.CLOSED)
        elif mishap.kind == "power cut":
            host.die()
            for end in ends:
                del end.far.on_its_way[self.dice.randint(0, len(end.far.on_its_way)) :]
                self._fall_silent(end.far, math.inf)
        elif mishap.kind == "freeze":
            host.freeze(mishap.seconds)
            for end in ends:
                self._fall_silent(end.far, mishap.seconds)
        else:
            host.cut_off_until = max(host.cut_off_until, self.now + mishap.seconds)
            for end in ends:
                self._fall_silent(end, mishap.seconds)
                self._fall_silent(end.far, mishap.seconds)

    def _ask_to_stop(self, host):
        """The supervisor heeds signals only once it has posted Started."""
        if host.has_started:
            host.handle(StopRequested("SIGTERM"))
        else:
            self.after(1, host, self._ask_to_stop, host)

    def _fall_silent(self, end, seconds):
        """`end` hears nothing for so long. It counts that in beats, and so may be one late."""
        patience = HOST_TIMEOUT + self.dice.uniform(0, beat_interval(HOST_TIMEOUT))
        if seconds > patience:
            self.after(patience, end.host, self._end_link, end, LinkEnd.SILENT)
