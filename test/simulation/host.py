"""A stand-in for one host's supervisor and its one rank, around the real coordinator."""

import math
from dataclasses import replace

from trainlaunch.coordinator import events, machine
from trainlaunch.coordinator.events import (
    HostConfig,
    LinkEnd,
    LinkEnded,
    LinkOpened,
    OutcomeWritten,
    TimerRang,
)
from trainlaunch.coordinator.machine import State
from trainlaunch.coordinator.messages import (
    Begin,
    Done,
    Evidence,
    Gone,
    Halt,
    Inquiry,
    Registrations,
    RendezvousWarning,
    Stalled,
    StallFound,
    Stop,
    Trouble,
)
from trainlaunch.coordinator.phases import LAUNCH, PREPARE
from trainlaunch.diagnose.cause import Cause, RankExit
from trainlaunch.diagnose.evidence import RankState, Registration
from trainlaunch.diagnose.stall import Stall

STALLS, STALL_LENGTH = 2, 60.0
# It ends a rank that nobody else will.
TORCH_TIMEOUT = 1800.0


class Host:
    def __init__(self, world, number):
        job = world.scenario
        self.world, self.number, self.name = world, number, world.names[number]
        config = HostConfig(
            self.name, world.names, job.settings, job.shares_fate, job.exits_together
        )
        self.state = State.initial(config)
        self.links = {}
        self.is_running, self.has_started, self.has_left = True, False, False
        self.is_listening = self.was_admitted = False
        self.frozen_since = self.frozen_until = self.cut_off_until = 0.0

        # What the invariants look at.
        self.begun = []
        self.finishes = []
        self.exits = {}
        self.stalls_found = []
        self.offences = []
        self.unmet = []
        # When it was admitted, when it learned the first cause, and when it left.
        self.admitted_at = self.heard_at = self.script_ended_at = math.inf
        self.stopped = self.lost_a_link = self.ended_unlinked = False

        self._phase = None
        self._script = None
        self._launches = 0
        self._is_working = self._halted = False
        self._level = Stall.MOVING

    @property
    def is_frozen(self):
        return self.frozen_until > self.world.now

    def freeze(self, seconds):
        if not self.is_frozen:
            self.frozen_since = self.world.now
        self.frozen_until = max(self.frozen_until, self.world.now + seconds)

    def own_silence(self, end):
        """A peer that has waited for us soon shows it with a heartbeat."""
        given_up = end.far.gave_up_at <= self.frozen_until
        return self.frozen_until - self.frozen_since if given_up else 0.0

    def die(self):
        self.is_running = False
        if self._phase:
            self.world.ranks_down.setdefault(self._phase.number, set()).add(self.number)

    def handle(self, event):
        self.has_started = True
        self.was_admitted |= isinstance(event, LinkOpened)
        self.lost_a_link |= isinstance(event, LinkEnded) and not self.finishes
        self.state, given = machine.advance(self.state, event)
        if isinstance(event, LinkOpened):
            self.admitted_at = self.world.now
        if (cause := self.state.first_cause) and not cause.is_secondary:
            self.heard_at = min(self.heard_at, self.world.now)
        for order in given:
            self._carry_out(order)

    def _soon(self, longest, act, *arguments):
        self.world.after(self.world.dice.uniform(0, longest), self, act, *arguments)

    def _carry_out(self, order):
        world = self.world
        match order:
            case events.Send(message, to):
                for end in [self.links[to]] if to else self.links.values():
                    world.send(end, message)
            case Begin(phase):
                self._begin(phase)
            case events.SetTimer(timer, phase, seconds):
                world.after(seconds, self, self.handle, TimerRang(timer, phase))
            case events.Connect() if self.number == 0:
                self.is_listening = True
            case events.Connect():
                world.after(0, self, world.dial, self)
            case Halt():
                self._halt()
            case Stop():
                self.stopped = True
            case Inquiry(phase):
                self._soon(1, self._give_evidence, phase)
            case StallFound(phase):
                self.stalls_found.append(phase)
            case RendezvousWarning():
                self.unmet.append((self._phase.attempt, order))
            case events.Finish():
                self.finishes.append(order)
                self.ended_unlinked = not self.was_admitted
                if self._is_working:
                    self.offences.append("finished in the middle of its work")
                self._soon(2, self.handle, OutcomeWritten())
            case events.Leave():
                self.has_left, self.script_ended_at = True, world.now
                self._soon(0.1, self._leave)

    def _leave(self):
        for end in self.links.values():
            self.world.close(end, LinkEnd.GOODBYE)
        self.is_running = False

    def _begin(self, phase):
        if self._is_working:
            self.offences.append(f"began {phase} in the middle of its work")
        self.begun.append(Beginning(phase, self))
        self._phase, self._is_working, self._halted = phase, True, False
        # As a task does, the work starts once all orders of this turn are carried out.
        self.world.after(0, self, self._launch if phase.name == LAUNCH else self._work, phase)

    def _work(self, phase):
        self._soon(
            3 if phase.name == PREPARE or phase.follows_launch else 0.1, self._end_work, phase
        )

    def _end_work(self, phase):
        if self._is_at(phase):
            if self.world.scenario.failing_task == (phase.name, self.number):
                self.handle(Trouble(phase.number, Cause(f"{phase.name} failed", self.name)))
            launches = self.world.scenario.launches if phase.name == PREPARE else ()
            self._done(Done(phase.number, {"port": self.name}, launches))

    def _is_at(self, phase):
        return self._is_working and self._phase is phase

    def _done(self, done):
        self._is_working = False
        self.world.done.setdefault(done.phase, set()).add(self.number)
        self.handle(done)

    def _halt(self):
        phase, was_halted, self._halted = self._phase, self._halted, True
        if phase.follows_launch:
            self.offences.append("was told to cut its clearing up short")
        elif phase.name != LAUNCH:
            self.world.after(0, self, lambda: self._is_at(phase) and self._done(Done(phase.number)))
        elif not was_halted:
            code = self.world.dice.choice((0, 0, 143, 143, 137))
            self._soon(self.world.dice.choice((0.1, 20)), self._exit, phase, code, True)

    def _launch(self, phase):
        world = self.world
        self._script, culprit = world.scenario.scripts[self._launches]
        self._launches += 1
        self._level = Stall.MOVING
        if self._halted:
            self._exit(phase, 143, False)
            return
        if self.stopped:
            self.offences.append("started a rank after a stop")
        world.ranks_up.setdefault(phase.number, set()).add(self.number)
        if phase.is_training and world.scenario.world != "none":
            self._soon(world.scenario.latest_registration, self._join_group, phase, culprit)
        else:
            self._train(phase, culprit)

    def _join_group(self, phase, culprit):
        """As in a lazily connected group, the rank does not wait for the others."""
        if self._halted or not self._is_at(phase):
            return
        place = {
            "one": Registration(self.number, len(self.world.names), "algo-1:7777"),
            "rank 0 everywhere": Registration(0, len(self.world.names), "algo-1:7777"),
            "one each": Registration(self.number % 2, 2, "localhost:29500"),
        }[self.world.scenario.world]
        self.handle(Registrations(phase.attempt, (replace(place, stage="waiting"),)))
        places = [replace(place, stage="joined")]
        if self.world.scenario.world == "one each":
            places.append(replace(places[0], rank=1 - place.rank))
        self._soon(1, self._have_joined, phase, culprit, tuple(places))

    def _have_joined(self, phase, culprit, places):
        if self._is_at(phase) and not self._halted:
            self.handle(Registrations(phase.attempt, places))
            self._train(phase, culprit)

    def _train(self, phase, culprit):
        world = self.world
        watched = phase.outline.restartable
        if self._script == "hang" and watched and world.scenario.settings.hang_timeout:
            self._soon(5, self._stall, phase, Stall.STUCK)
        elif self._script == "stall" and watched and not world.scenario.settings.hang_timeout:
            for turn in range(2 * STALLS):
                level = Stall.MOVING if turn % 2 else Stall.STUCK
                world.after(turn * STALL_LENGTH, self, self._stall, phase, level)
            world.after(2 * STALLS * STALL_LENGTH, self, self._finish_training, phase)
        elif culprit == self.number and self._script not in ("succeed", "hang", "stall"):
            self._soon(10, self._crash, phase, self._script)
        else:
            self._soon(10, self._finish_training, phase)

    def _finish_training(self, phase):
        world = self.world
        if self._halted or not self._is_at(phase):
            return
        if not world.scenario.coupled or not (world.scenario.shares_fate or phase.is_training):
            self._exit(phase, 0, False)
        elif world.ranks_down.get(phase.number):
            # It loses its peer, or else waits for it until it is halted.
            if world.dice.random() < 0.5 or not world.scenario.shares_fate:
                self._crash(phase, "lose a peer")
        elif len(world.ranks_up[phase.number]) == len(world.hosts):
            self._exit(phase, 0, False)
        elif world.now > TORCH_TIMEOUT and not world.scenario.shares_fate:
            self._crash(phase, "time out")
        else:
            world.after(20, self, self._finish_training, phase)

    def _crash(self, phase, how):
        if self._is_at(phase) and not self._halted:
            self.world.ranks_down.setdefault(phase.number, set()).add(self.number)
            secondary, retry = how == "lose a peer", how != "crash for good"
            cause = Cause(how, self.name, self.number, is_secondary=secondary, retry=retry)
            self._halted = True
            self.handle(Trouble(phase.number, cause))
            self._soon(self.world.dice.choice((0.1, 20)), self._exit, phase, 1, False)

    def _exit(self, phase, code, terminated):
        if not self._is_at(phase):
            return
        self.exits[phase.number] = exit = RankExit(
            self.number, self.name, code, terminated, code == 137
        )
        if code or terminated:
            self.world.ranks_down.setdefault(phase.number, set()).add(self.number)
        self.handle(Gone(phase.number, ended=(self.number,)))
        self._done(Done(phase.number, exits=(exit,)))
        if self.world.dice.random() < 0.2:
            self._soon(5, self._report_late, phase)

    def _report_late(self, phase):
        if self._phase is not phase:
            self.handle(Trouble(phase.number, Cause("late", self.name)))

    def _stall(self, phase, level):
        if self._phase is phase and not self._halted:
            self._level = level
            self.handle(Stalled(phase.number, level, STALL_LENGTH))

    def _give_evidence(self, number):
        self.handle(Evidence(number, self._level, (RankState(self.number, self.name),)))


class Beginning:
    """A host has begun a phase, and this is what was so at that moment."""

    def __init__(self, phase, host):
        leader = host.world.hosts[0]
        self.phase, self.time = phase, host.world.now
        self.after_stop = host.stopped
        self.after_loss = host.lost_a_link
        self.hosts_ready = len(host.world.done.get(phase.number - 1, ()))
        self.leader_has_begun = host is leader or len(leader.begun) > phase.number
