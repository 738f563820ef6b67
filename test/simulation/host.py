"""A stand-in for one host's agent and its one rank, around the real coordinator."""

from dataclasses import replace

from trainlaunch.coordinator import machine, orders
from trainlaunch.coordinator.course import LAUNCH, PREPARE
from trainlaunch.coordinator.events import Ending, LinkEnded, LinkOpened, Tidied, TimerRang
from trainlaunch.coordinator.messages import (
    Begin,
    Done,
    Evidence,
    Gone,
    Halt,
    Inquiry,
    Registrations,
    Stalled,
    StallFound,
    Stop,
    Trouble,
    Unite,
    Unmet,
)
from trainlaunch.coordinator.state import State
from trainlaunch.coordinator.terms import Terms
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
        self.state = State.initial(
            Terms(
                self.name,
                world.names,
                job.settings,
                job.shares_fate,
                job.exits_together,
                job.may_unite,
            )
        )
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
        # The step in which it came to share its fate.
        self.united_in = None
        self.stopped = self.lost_a_link = self.ended_unlinked = False

        self._step = None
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
        if self._step:
            self.world.ranks_down.setdefault(self._step.number, set()).add(self.number)

    def handle(self, event):
        self.has_started = True
        self.was_admitted |= isinstance(event, LinkOpened)
        self.lost_a_link |= isinstance(event, LinkEnded) and not self.finishes
        self.state, given = machine.advance(self.state, event)
        for order in given:
            self._carry_out(order)

    def _soon(self, longest, act, *arguments):
        self.world.after(self.world.dice.uniform(0, longest), self, act, *arguments)

    def _carry_out(self, order):
        world = self.world
        match order:
            case orders.Send(message, to):
                for end in [self.links[to]] if to else self.links.values():
                    world.send(end, message)
            case Begin(step):
                self._begin(step)
            case orders.SetTimer(timer, step, seconds):
                world.after(seconds, self, self.handle, TimerRang(timer, step))
            case orders.Listen():
                self.is_listening = True
            case orders.Dial():
                world.after(0, self, world.dial, self)
            case Halt():
                self._halt()
            case Stop():
                self.stopped = True
            case Inquiry(step):
                self._soon(1, self._give_evidence, step)
            case StallFound(step) if not self.state.neighbours:  # Else it is of this host alone.
                self.stalls_found.append(step)
            case Unite(step):
                self.united_in = step
            case Unmet():
                self.unmet.append((self._step.attempt, order))
            case orders.Finish():
                self.finishes.append(order)
                self.ended_unlinked = not self.was_admitted
                if self._is_working:
                    self.offences.append("finished in the middle of its work")
                self._soon(2, self.handle, Tidied())
            case orders.Leave():
                self.has_left = True
                self._soon(0.1, self._leave)

    def _leave(self):
        for end in self.links.values():
            self.world.close(end, Ending.GOODBYE)
        self.is_running = False

    def _begin(self, step):
        if self._is_working:
            self.offences.append(f"began {step} in the middle of its work")
        self.begun.append(Beginning(step, self))
        self._step, self._is_working, self._halted = step, True, False
        # As a task does, the work starts once all orders of this turn are carried out.
        self.world.after(0, self, self._launch if step.task == LAUNCH else self._work, step)

    def _work(self, step):
        self._soon(3 if step.task == PREPARE or step.follows_launch else 0.1, self._end_work, step)

    def _end_work(self, step):
        if self._is_at(step):
            if self.world.scenario.failing_task == (step.task, self.number):
                self.handle(Trouble(step.number, Cause(f"{step.task} failed", self.name)))
            course = self.world.scenario.course if step.task == PREPARE else ()
            self._done(Done(step.number, {"port": self.name}, course))

    def _is_at(self, step):
        return self._is_working and self._step is step

    def _done(self, done):
        self._is_working = False
        self.world.done.setdefault(done.step, set()).add(self.number)
        self.handle(done)

    def _halt(self):
        step, was_halted, self._halted = self._step, self._halted, True
        if step.follows_launch:
            self.offences.append("was told to cut its clearing up short")
        elif step.task != LAUNCH:
            self.world.after(0, self, lambda: self._is_at(step) and self._done(Done(step.number)))
        elif not was_halted:
            code = self.world.dice.choice((0, 0, 143, 143, 137))
            self._soon(self.world.dice.choice((0.1, 20)), self._exit, step, code, True)

    def _launch(self, step):
        world = self.world
        self._script, culprit = world.scenario.scripts[self._launches]
        self._launches += 1
        self._level = Stall.MOVING
        if self._halted:
            self._exit(step, 143, False)
            return
        if self.stopped:
            self.offences.append("started a rank after a stop")
        world.ranks_up.setdefault(step.number, set()).add(self.number)
        if step.is_training and world.scenario.world != "none":
            self._soon(world.scenario.latest_claim, self._join_group, step, culprit)
        else:
            self._train(step, culprit)

    def _join_group(self, step, culprit):
        """As in a lazily connected group, the rank does not wait for the others."""
        if self._halted or not self._is_at(step):
            return
        claim = {
            "one": Registration(self.number, len(self.world.names), "algo-1:7777"),
            "rank 0 everywhere": Registration(0, len(self.world.names), "algo-1:7777"),
            "one each": Registration(self.number % 2, 2, "localhost:29500"),
        }[self.world.scenario.world]
        self.handle(Registrations(step.number, (replace(claim, stage="waiting"),)))
        claims = [replace(claim, stage="joined")]
        if self.world.scenario.world == "one each":
            claims.append(replace(claims[0], rank=1 - claim.rank))
        self._soon(1, self._have_joined, step, culprit, tuple(claims))

    def _have_joined(self, step, culprit, claims):
        if self._is_at(step) and not self._halted:
            self.handle(Registrations(step.number, claims))
            self._train(step, culprit)

    def _train(self, step, culprit):
        world = self.world
        watched = step.outline.restartable
        if self._script == "hang" and watched and world.scenario.settings.hang_timeout:
            self._soon(5, self._stall, step, Stall.STUCK)
            if not world.scenario.shares_fate:
                world.after(TORCH_TIMEOUT, self, self._crash, step, "time out")
        elif self._script == "stall" and watched and not world.scenario.settings.hang_timeout:
            for turn in range(2 * STALLS):
                level = Stall.MOVING if turn % 2 else Stall.STUCK
                world.after(turn * STALL_LENGTH, self, self._stall, step, level)
            world.after(2 * STALLS * STALL_LENGTH, self, self._finish_training, step)
        elif culprit == self.number and self._script not in ("succeed", "hang", "stall"):
            self._soon(10, self._crash, step, self._script)
        else:
            self._soon(10, self._finish_training, step)

    def _finish_training(self, step):
        world = self.world
        if self._halted or not self._is_at(step):
            return
        if not world.scenario.coupled or not (world.scenario.shares_fate or step.is_training):
            self._exit(step, 0, False)
        elif world.ranks_down.get(step.number):
            # It loses its peer, or else waits for it until it is halted.
            if world.dice.random() < 0.5 or not (world.scenario.shares_fate or self.united_in):
                self._crash(step, "lose a peer")
        elif len(world.ranks_up[step.number]) == len(world.hosts):
            self._exit(step, 0, False)
        elif world.now > TORCH_TIMEOUT and not world.scenario.shares_fate:
            self._crash(step, "time out")
        else:
            world.after(20, self, self._finish_training, step)

    def _crash(self, step, how):
        if self._is_at(step) and not self._halted:
            self.world.ranks_down.setdefault(step.number, set()).add(self.number)
            secondary, retry = how == "lose a peer", how != "crash for good"
            cause = Cause(how, self.name, self.number, is_secondary=secondary, retry=retry)
            self._halted = True
            self.handle(Trouble(step.number, cause))
            self._soon(self.world.dice.choice((0.1, 20)), self._exit, step, 1, False)

    def _exit(self, step, code, terminated):
        if not self._is_at(step):
            return
        self.exits[step.number] = exit = RankExit(
            self.number, self.name, code, terminated, code == 137
        )
        if code or terminated:
            self.world.ranks_down.setdefault(step.number, set()).add(self.number)
        self.handle(Gone(step.number, ended=(self.number,)))
        self._done(Done(step.number, exits=(exit,)))
        if self.world.dice.random() < 0.2:
            self._soon(5, self._report_late, step)

    def _report_late(self, step):
        if self._step is not step:
            self.handle(Trouble(step.number, Cause("late", self.name)))

    def _stall(self, step, level):
        if self._step is step and not self._halted:
            self._level = level
            self.handle(Stalled(step.number, level, STALL_LENGTH))

    def _give_evidence(self, number):
        self.handle(Evidence(number, self._level, (RankState(self.number, self.name),)))


class Beginning:
    """A host has begun a step, and this is what was so at that moment."""

    def __init__(self, step, host):
        leader = host.world.hosts[0]
        self.step, self.time = step, host.world.now
        self.after_stop = host.stopped
        self.after_loss = host.lost_a_link
        self.hosts_ready = len(host.world.done.get(step.number - 1, ()))
        self.leader_has_begun = host is leader or len(leader.begun) > step.number
