"""One host's loop. Events go to the coordinator, and its orders are carried out.

Nothing is decided here. When to halt, restart and end is all in `coordinator`.
"""

import asyncio
import logging
import signal
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import replace
from typing import Any

from trainlaunch.background import briefly, in_background
from trainlaunch.coordinator import orders
from trainlaunch.coordinator.events import Event, Heard, Started, Tidied, TimerRang
from trainlaunch.coordinator.machine import advance
from trainlaunch.coordinator.messages import (
    Begin,
    Gone,
    Halt,
    Inquiry,
    StallFound,
    Stop,
    Trouble,
    Unite,
)
from trainlaunch.coordinator.state import State
from trainlaunch.coordinator.terms import Terms
from trainlaunch.coordinator.transport.channel import Channel, Venue
from trainlaunch.diagnose.failure import cause_of_error
from trainlaunch.diagnose.stall import Stall
from trainlaunch.diagnose.verdict import Result, Verdict, as_unfinished, decide
from trainlaunch.job.job import Job
from trainlaunch.job.secrets import Redactor
from trainlaunch.metrics.reports import Metrics
from trainlaunch.planning import choose_runner
from trainlaunch.process.inherited import outlast_log_readers
from trainlaunch.process.output import Console
from trainlaunch.process.scratch import remove_scratch
from trainlaunch.process.signals import Stopping
from trainlaunch.runners.process import wants_watch
from trainlaunch.supervisor.head_start import HeadStart
from trainlaunch.supervisor.narration import conclusion, narrate
from trainlaunch.supervisor.os_signals import heed_signals
from trainlaunch.supervisor.outcome import Outcome, log_outcome
from trainlaunch.supervisor.progress import Progress
from trainlaunch.supervisor.record_writer import Journal
from trainlaunch.supervisor.reporter import Reporter
from trainlaunch.supervisor.stand_in import with_host_names
from trainlaunch.supervisor.work import Work

log = logging.getLogger("trainlaunch")

# For the log and the record after a stop, whose grace may have run out. And otherwise for a disk.
_LAST_WORDS, _STALLED_DISK = 5.0, 10.0


class Agent:
    def __init__(
        self, job: Job, console: Console, redact: Redactor, outcome: Outcome, head_start: HeadStart
    ) -> None:
        runner, _ = choose_runner(job)
        terms = Terms(
            job.host,
            job.peers,
            job.settings,
            runner.shares_fate,
            exits_together=job.in_sdk_local_mode,
            may_unite=wants_watch(job.settings),
        )
        self._job = job
        self._console = console
        self._redact = redact
        self._outcome = outcome
        self._state = State.initial(terms)
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._post = self._events.put_nowait
        self._finishes: asyncio.Queue[orders.Finish] = asyncio.Queue()
        self._may_leave = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []
        self._channel = Channel(terms, self._post, self._still_trains)
        self._keepers = head_start.keepers
        self._scratch = head_start.scratch
        self._stopping = Stopping(job.settings.stop_grace)
        self._journal = Journal(job, redact)
        self._progress = Progress(job, self._channel.send, self._journal, redact)
        self._work = Work(
            job,
            self._channel,
            head_start,
            self._stopping,
            self._journal,
            self._progress,
            redact,
        )

    async def run(self) -> int:
        self._spawn(self._obey())
        finish = await self._finishes.get()
        # Neighbours that have not united have only one attempt.
        restarts = 0 if self._state.neighbours else self._job.settings.max_restarts
        verdict, why = conclusion(finish, restarts, has_args=bool(self._job.settings.restart_args))
        if self._job.gathering:  # A scheduler would take 0 for a finished job.
            verdict = as_unfinished(verdict)
        # First, as a slow log can hold up all that follows until the platform kills us.
        written = in_background(lambda: self._outcome.write(verdict, why))
        self._progress.close(has_succeeded=not (verdict.cause or verdict.stop))
        self._journal.close(verdict)
        await self._work.end_attempt()
        log_outcome(verdict, why)
        await self._work.store()
        await self._await_disk(written)
        self._post(Tidied())
        await self._may_leave.wait()
        await self._channel.leave()
        await self._keepers.close()
        remove_scratch(self._scratch)
        await self._deliver_output(verdict)
        return verdict.exit_code

    async def _obey(self) -> None:
        self._post(Started())
        heed_signals(self._post, self._stopping.hurry, self._forward, self._job)
        await self._work.open()
        self._progress.start()
        while True:
            self._handle(await self._events.get())

    def _handle(self, event: Event) -> None:
        if isinstance(event, Heard) and isinstance(event.message, Metrics):
            self._progress.hear(event.host, event.message)
            return
        self._state, given = advance(self._state, with_host_names(event, self._job))
        for order in given:
            narrate(order, self._job.settings)
            self._carry_out(order)

    def _carry_out(self, order: orders.Order) -> None:
        work, launch = self._work, self._work.launch
        match order:
            case orders.Listen():
                self._spawn(self._channel.listen(Venue.of(self._job, work.addresses)))
            case orders.Dial(patient):
                self._spawn(
                    self._channel.dial(Venue.of(self._job, work.addresses), patient=patient)
                )
            case orders.Send(message, to):
                self._channel.send(message, to)
            case orders.SetTimer(timer, number, seconds):
                asyncio.get_running_loop().call_later(seconds, self._post, TimerRang(timer, number))
            case Begin(step):
                self._journal.note(order, launch.states if launch else ())
                work.begin(order, Reporter(step.number, self._post, self._redact))
            case Halt():
                self._progress.note_halt(order)
                work.halt(order)
            case StallFound(level=Stall.STILL | Stall.STUCK):
                self._progress.note_stall()
            case Stop(_, name):
                self._stopping.begin()
                if self._job.gathering or name == signal.SIGINT.name:
                    self._stopping.signal = signal.Signals[name]
            case Gone():
                work.note_gone(order)
            case Unite():
                self._channel.patient = False
            case Inquiry() if launch:
                launch.inquire(order)
            case orders.LookForExceptions() if launch:
                launch.look_for_exceptions()
            case orders.Restarting():
                briefly(self._outcome.clear, None)
            case orders.Finish():
                self._finishes.put_nowait(order)
            case orders.Leave():
                self._may_leave.set()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        async def guarded() -> None:
            try:
                await work
            except Exception as error:
                self._give_up(error)

        self._tasks.append(asyncio.create_task(guarded()))

    def _give_up(self, error: Exception) -> None:
        """After a bug of ours the coordinator may not work, so end without it."""
        cause = cause_of_error(error, self._job.host).cleaned(self._redact)
        self._finishes.put_nowait(orders.Finish(decide(Result.FAILED, cause), self._state.step))
        self._may_leave.set()
        with suppress(Exception):
            self._handle(Trouble(self._state.step.number, cause))

    def _still_trains(self) -> bool:
        return bool(self._work.launch and self._work.launch.still_trains())

    def _forward(self, number: signal.Signals) -> None:
        if self._work.launch:
            self._work.launch.forward(number)

    async def _await_disk(self, outcome: "asyncio.Future[None]") -> None:
        """Wait for the outcome and the record to be written, but not for a disk that is stalled."""
        patience = _LAST_WORDS if self._stopping.begun.is_set() else _STALLED_DISK
        _, pending = await asyncio.wait([outcome, *self._journal.writing], timeout=patience)
        if pending:
            log.warning(
                "The job's record or its reason may be missing: the disk of %s has taken nothing "
                "for %g s.",
                self._job.paths.kept,
                patience,
            )

    async def _deliver_output(self, verdict: Verdict) -> None:
        stopping = self._stopping

        def out_of_time() -> bool:
            return stopping.time_left() < -_LAST_WORDS or stopping.hurry.is_set()

        if loss := await in_background(lambda: self._console.deliver(stopping.grace, out_of_time)):
            # The log may be the very thing that is stuck.
            self._journal.close(replace(verdict, aftermath=f"{verdict.aftermath} {loss}".strip()))
            await self._await_disk(in_background(lambda: self._outcome.add(verdict, loss)))
        await in_background(lambda: outlast_log_readers(stopping.grace, out_of_time))
