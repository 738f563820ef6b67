"""One host's view of the hosts that share its fate.

A job is a series of steps: join, prepare, launch, linger. Each host does its part of a step and
says so; when all have, the leader gives one verdict. A host alone leads itself, and so does one
that has lost its leader.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace

from trainlaunch.coordinator.transport.connection import Connection, Hub, dial
from trainlaunch.coordinator.leader import Leader
from trainlaunch.coordinator.messages import (
    Done,
    Gone,
    Halt,
    Inquiry,
    Message,
    Notice,
    Result,
    Stop,
    Trouble,
)
from trainlaunch.coordinator.transport.names import PATIENCE, Addresses
from trainlaunch.diagnose.cause import Cause
from trainlaunch.diagnose.failure import cause_of_error
from trainlaunch.diagnose.reason import one_line
from trainlaunch.diagnose.verdict import Verdict
from trainlaunch.diagnose.wording import name_hosts
from trainlaunch.errors import JobError
from trainlaunch.job.job import Job
from trainlaunch.job.secrets import MASKED, Redactor

log = logging.getLogger("trainlaunch")

# The clock of files' times, which is up to a tick behind `time.time`.
_CLOCK_REALTIME_COARSE = 5
_NETWORK_ADVICE = (
    "Look in that host's log, and check that the job's security group lets its hosts reach each "
    "other."
)


class JobEnded(Exception):
    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


@dataclass
class Step:
    halted: asyncio.Event = field(default_factory=asyncio.Event)
    inquired: asyncio.Event = field(default_factory=asyncio.Event)
    concluded: asyncio.Event = field(default_factory=asyncio.Event)
    result: Result = field(default_factory=lambda: Result(Verdict()))
    gone: Gone = field(default_factory=Gone)
    # Ranks may take long to end, so the log tells of another host's failure before the verdict.
    has_ranks: bool = False
    # What we know and have said, to go on from should the leader be lost.
    halt: Halt | None = None
    sent: list[Message] = field(default_factory=list)


class Team:
    def __init__(self, job: Job, redact: Redactor) -> None:
        # Who asked the job to stop, and when we heard of it.
        self.stop = ""
        self.stopped = asyncio.Event()
        self.stopped_at = 0.0
        self.stopped_at_file_time = 0
        self.step = Step()
        # Whether collectives have completed lately, which proves that all hosts are there.
        self.still_trains: Callable[[], bool] = lambda: False
        self._job = job
        self._redact = redact
        self._leader = Leader([job.host], job.settings, self._hear)
        self._hub: Hub | None = None
        self._uplink: Connection | None = None
        self._following: asyncio.Task[None] | None = None

    async def join(self, addresses: Addresses, timeout: float) -> None:
        if self._job.host == self._job.peers[0]:
            await self._lead(addresses, timeout)
        else:
            await self._follow(addresses, timeout)

    async def do(self, work: Awaitable[object]) -> Result:
        """Take a step that a halt may cut short. Raises JobEnded unless all hosts complete it."""
        task = asyncio.ensure_future(work)
        halt = asyncio.ensure_future(self.step.halted.wait())
        halt.add_done_callback(lambda _: task.cancel())
        try:
            result = await self.attempt(task)
        finally:
            halt.cancel()
        if not result.verdict.completed:
            raise JobEnded(result.verdict)
        return result

    async def exchange(self, **facts: str) -> dict[str, dict[str, str]]:
        """Wait for all hosts. The leader learns each host's facts, the others the leader's."""
        return (await self.do(asyncio.sleep(0, Done(facts)))).facts

    async def attempt(self, work: Awaitable[object]) -> Result:
        """Take a step whose work heeds `step.halted` itself. It may return a Done."""
        step, task = self.step, asyncio.ensure_future(work)
        await asyncio.wait([task])
        report = Done()
        if not task.cancelled():
            if error := task.exception():
                self.trouble(cause_of_error(error, self._job.host))
            elif isinstance(outcome := task.result(), Done):
                report = outcome
        self.send(replace(report, causes=tuple(c.cleaned(self._redact) for c in report.causes)))
        await step.concluded.wait()
        return step.result

    def trouble(self, cause: Cause) -> None:
        self.send(Trouble(cause.cleaned(self._redact)))

    def request_stop(self, signal_name: str) -> None:
        if not self.stop:
            request = Stop(f"{signal_name} on {self._job.host}")
            self.send(request)
            self._hear(request)

    def send(self, message: Message) -> None:
        if isinstance(message, Trouble | Done):
            self.step.sent.append(message)
        if self._uplink:
            self._uplink.send(message)
        else:
            self._leader.heard(self._job.host, message)

    async def leave(self) -> None:
        if self._hub:
            await self._hub.close()
        elif self._uplink:
            await self._uplink.leave()

    def _hear(self, message: Message) -> None:
        if isinstance(message, Stop) and not self.stop:
            self.stop, self.stopped_at = message.by, time.monotonic()
            self.stopped_at_file_time = time.clock_gettime_ns(_CLOCK_REALTIME_COARSE)
            self.stopped.set()
            log.info("Stopping (%s).", message.by)
        elif isinstance(message, Halt):
            self.step.halt = message
            self.step.halted.set()
            cause = message.cause
            early = self.step.has_ranks and (self._hub or self._uplink)
            if early and cause.host != self._job.host and not (cause.is_secondary or cause.hung):
                log.warning("Another host has failed: %s", one_line(cause), extra=MASKED)
        elif isinstance(message, Gone):
            self.step.gone |= message
        elif isinstance(message, Inquiry):
            self.step.inquired.set()
        elif isinstance(message, Notice):
            log.warning("%s", message.text, extra=MASKED)
        elif isinstance(message, Result):
            self.step.result = message
            self.step.concluded.set()
            self.step = Step()
        if self.stop:
            self.step.halted.set()

    def _repeat_stop(self) -> None:
        if self.stop:
            self.send(Stop(self.stop))

    async def _lead(self, addresses: Addresses, timeout: float) -> None:
        job = self._job

        def announce(message: Message) -> None:
            if isinstance(message, Result):
                hub.broadcast(replace(message, facts={job.host: message.facts[job.host]}))
            else:
                hub.broadcast(message)
            self._hear(message)

        def gone(host: str, loss: str) -> None:
            leader.lost(host, _lost(host, loss) if loss else None)

        def remind() -> None:
            log.info("Waiting for %s to join.", name_hosts(leader.absent))

        def give_up() -> None:
            if absent := leader.absent:
                self.trouble(Cause(self._never_appeared(absent), absent[0]))

        self._leader = leader = Leader(job.peers, job.settings, announce)
        self._hub = hub = Hub(
            job, addresses, leader.joined, leader.heard, gone, lambda: self.still_trains()
        )
        self._repeat_stop()
        loop = asyncio.get_running_loop()
        timers = loop.call_later(PATIENCE, remind), loop.call_later(timeout, give_up)
        try:
            await self.do(hub.open())
        finally:
            for timer in timers:
                timer.cancel()

    async def _follow(self, addresses: Addresses, timeout: float) -> None:
        leader = self._job.peers[0]

        async def reach() -> Connection:
            reminder = asyncio.get_running_loop().call_later(
                PATIENCE, log.info, "Waiting for the leader, %s.", leader
            )
            try:
                return await asyncio.wait_for(dial(self._job, addresses), timeout)
            except asyncio.TimeoutError:
                raise JobError(self._never_appeared([leader])) from None
            finally:
                reminder.cancel()

        reaching = asyncio.ensure_future(reach())
        await self.do(reaching)
        self._uplink = reaching.result()
        self._following = asyncio.create_task(self._listen(self._uplink))
        self._repeat_stop()
        await self.exchange()

    async def _listen(self, uplink: Connection) -> None:
        job = self._job
        loss = await uplink.serve(
            self._hear, job.settings.host_timeout, lambda: self.still_trains()
        )
        self._uplink = None
        step = self.step
        step.gone |= Gone(host_lost=True)
        known = [Trouble(step.halt.cause)] if step.halt else []
        known += [Trouble(_lost(job.peers[0], loss or "it left before the job's end"))]
        self._leader = Leader([job.host], job.settings, self._hear)
        self._repeat_stop()
        for message in (*known, *step.sent):
            self._leader.heard(job.host, message)

    def _never_appeared(self, hosts: list[str]) -> str:
        timeout = self._job.settings.join_timeout
        return (
            f"{name_hosts(hosts)} did not join the job within join_timeout ({timeout:g} s). "
            f"{_NETWORK_ADVICE}"
        )


def _lost(host: str, how: str) -> Cause:
    return Cause(f"Lost the host {host}: {how}.", host, advice=_NETWORK_ADVICE)
