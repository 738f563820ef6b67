"""One host's event loop: events go to the coordinator, and its orders are carried out.

The coordinator says when to halt, restart and end, unless a bug of ours stops it.
"""

import asyncio
import logging
import signal
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import replace
from typing import Any

from trainlaunch.background import briefly, in_background
from trainlaunch.coordinator.events import (
    Connect,
    Event,
    Finish,
    Heard,
    HostConfig,
    Leave,
    LinkEnd,
    LinkEnded,
    LookForExceptions,
    Order,
    OutcomeWritten,
    Restarting,
    Send,
    SetTimer,
    Started,
    StopRequested,
    TimerRang,
)
from trainlaunch.coordinator.machine import State, advance
from trainlaunch.coordinator.messages import (
    Begin,
    Gone,
    Halt,
    Inquiry,
    StallFound,
    StallOver,
    Stop,
    Trouble,
)
from trainlaunch.coordinator.transport.channel import Channel
from trainlaunch.coordinator.transport.endpoint import Endpoint
from trainlaunch.diagnose.failure import cause_of_error
from trainlaunch.diagnose.restarts import with_leading_cause
from trainlaunch.diagnose.stall import Stall
from trainlaunch.diagnose.verdict import Result, Verdict, as_unfinished, decide, in_stage, reason
from trainlaunch.job.job import Job
from trainlaunch.job.secrets import MASKED, Redactor
from trainlaunch.job.settings import Settings
from trainlaunch.metrics.reports import HostFinding, Metrics
from trainlaunch.planning import choose_runner, shares_fate
from trainlaunch.probe.keeper import end_with_parent
from trainlaunch.process.console import Console
from trainlaunch.process.inherited import outlast_log_readers
from trainlaunch.process.scratch import remove_scratch
from trainlaunch.process.signals import Stopping
from trainlaunch.record.format import RankStatus
from trainlaunch.startup import FORWARDED_SIGNALS
from trainlaunch.supervisor.ending import account, brief_findings, last_line
from trainlaunch.supervisor.head_start import HeadStart
from trainlaunch.supervisor.log_lines import log_order, name_attempt
from trainlaunch.supervisor.notifier import Notifier
from trainlaunch.supervisor.outcome import Outcome, log_outcome
from trainlaunch.supervisor.progress import Progress
from trainlaunch.supervisor.record_writer import RecordWriter
from trainlaunch.supervisor.reporter import Reporter, with_host_names
from trainlaunch.supervisor.work import Prepare, Work

log = logging.getLogger("trainlaunch")

# After a stop, the log and the record get this long even if the grace has run out.
_AFTER_GRACE = 5.0
_STALLED_DISK = 10.0
RECORD_EVERY = 4.0


class Supervisor:
    def __init__(
        self,
        job: Job,
        prepare: Prepare,
        head_start: HeadStart,
        console: Console,
        redact: Redactor,
        outcome: Outcome,
    ) -> None:
        """`prepare` makes the code ready to run, and returns this host's plans."""
        together = len(job.peers) == 1 or shares_fate(choose_runner(job)[0], job.settings)
        config = HostConfig(job.host, job.peers, job.settings, together, job.in_sdk_local_mode)
        self._job = job
        self._head_start = head_start
        self._console = console
        self._redact = redact
        self._outcome = outcome
        self._state = State.initial(config)
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._post = self._events.put_nowait
        self._finishes: asyncio.Queue[Finish] = asyncio.Queue()
        self._may_leave = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []
        self._was_interrupted = False
        self._channel = Channel(config, self._post, self._still_trains)
        self._stopping = Stopping(job.settings.stop_grace)
        self._record_writer = RecordWriter(job, redact)
        self._record_writer.ranks = self._rank_statuses
        self._notifier = Notifier(job, head_start.keepers, self._latest_step)
        self._progress = Progress(
            job, self._channel.send, self._record_writer, redact, self._notifier
        )
        self._work = Work(
            job,
            prepare,
            head_start,
            self._channel,
            self._stopping,
            self._record_writer,
            self._progress,
        )

    async def run(self) -> int:
        """Run the job to its end, and return the exit code."""
        self._spawn(self._handle_events())
        finish = await self._finishes.get()
        verdict, attempt = _conclude(finish, self._job.settings)
        if not self._job.exit_rules.stop_may_succeed:
            verdict = as_unfinished(verdict)
        why = reason(verdict, attempt, (*finish.failed_attempts, finish.verdict))
        # Write the outcome first, as a slow log may block us until the platform kills us.
        written = in_background(lambda: self._outcome.write(verdict, why))
        self._progress.close()
        self._record_writer.close(verdict)
        await self._work.end_attempt()
        self._announce_end(verdict, attempt, finish.failed_attempts)
        await self._work.store()
        await self._await_disk(written)
        self._post(OutcomeWritten())
        await self._may_leave.wait()
        await self._channel.leave()
        await self._notifier.close(self._stopping)
        await self._head_start.keepers.close()
        remove_scratch(self._head_start.scratch)
        await self._deliver_output(verdict)
        return verdict.exit_code

    async def _handle_events(self) -> None:
        self._post(Started())
        self._install_signal_handlers()
        await self._work.open()
        self._progress.start()
        self._spawn(self._keep_record())
        while True:
            self._handle(await self._events.get())

    def _handle(self, event: Event) -> None:
        if isinstance(event, Heard) and isinstance(event.message, Metrics | HostFinding):
            self._progress.hear(event.host, event.message)
            return
        if isinstance(event, LinkEnded) and event.how is not LinkEnd.GOODBYE:
            self._notifier.note_lost(event.host)
        self._state, orders = advance(self._state, with_host_names(event, self._job))
        for order in orders:
            log_order(order, self._state.config)
            self._carry_out(order)
            self._notifier.note(order)

    def _carry_out(self, order: Order) -> None:
        work, launch, channel = self._work, self._work.launch, self._channel
        match order:
            case Connect():
                connect = channel.listen if self._state.config.is_leader else channel.dial
                self._spawn(connect(Endpoint.of(self._job, work.addresses)))
            case Send(message, to):
                channel.send(message, to)
            case SetTimer(timer, number, seconds):
                asyncio.get_running_loop().call_later(seconds, self._post, TimerRang(timer, number))
            case Begin(phase):
                self._record_writer.note(order, launch.states if launch else ())
                work.begin(order, Reporter(phase.number, self._post, self._redact))
            case Halt():
                self._progress.note_halt(order)
                work.halt(order)
            case StallFound(_, level, cause) if launch:
                if level is not Stall.BUSY:
                    self._progress.note_stall()
                self._record_writer.note_stall(cause, launch.progressed_at)
            case StallOver():
                self._record_writer.note_stall(None)
            case Stop(_, name):
                self._stopping.begin()
                if self._job.exit_rules.passes_signal_on or name == signal.SIGINT.name:
                    self._stopping.signal = signal.Signals[name]
            case Gone():
                work.note_gone(order)
            case Inquiry() if launch:
                launch.inquire(order)
            case LookForExceptions() if launch:
                launch.look_for_exceptions()
            case Restarting():
                briefly(self._outcome.clear, None)
            case Finish():
                self._finishes.put_nowait(order)
            case Leave():
                self._may_leave.set()

    def _announce_end(self, verdict: Verdict, attempt: str, failed: tuple[Verdict, ...]) -> None:
        config, found = self._state.config, brief_findings(self._record_writer.record)
        text = account(verdict, attempt, failed, found)
        # All hosts' logs may go to one file, so only a host that has judged gives the details.
        if verdict.cause and verdict.cause.detail and config.judges:
            # They are no error of their own, but a log that shows only errors must have them.
            level = min(max(logging.INFO, log.getEffectiveLevel()), logging.ERROR)
            log.log(level, "The details of the failure:\n%s", verdict.cause.detail, extra=MASKED)
        self._progress.log_summary(has_succeeded=verdict.completed)
        log_outcome(verdict, text + last_line(verdict, self._job))
        self._notifier.note_end(verdict, text)

    async def _keep_record(self) -> None:
        """Keep the record fresh, as that is how `trainlaunch status` knows that the job lives."""
        while not self._record_writer.record.verdict:
            self._record_writer.write()
            await asyncio.sleep(RECORD_EVERY)
            if self._work.launch:
                await self._work.launch.ask_for_places()

    def _rank_statuses(self) -> tuple[RankStatus, ...]:
        return self._work.launch.statuses(self._record_writer.clock) if self._work.launch else ()

    def _latest_step(self) -> int:
        return max((rank.step or 0 for rank in self._rank_statuses()), default=0)

    def _install_signal_handlers(self) -> None:
        loop = asyncio.get_running_loop()
        handlers = dict.fromkeys(FORWARDED_SIGNALS, self._forward)
        handlers |= dict.fromkeys(self._job.exit_rules.stop_signals, self._request_stop)
        for number, handler in handlers.items():
            loop.add_signal_handler(number, handler, number)
        if parent := self._job.placement.parent:
            end_with_parent(parent, signal.SIGHUP)
        # The signals have been held since our start, and any that came meanwhile arrives now.
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def _request_stop(self, number: signal.Signals) -> None:
        if number == signal.SIGINT:
            if self._was_interrupted:  # A second Ctrl-C cuts the grace short.
                self._stopping.hurry.set()
            self._was_interrupted = True
        self._post(StopRequested(number.name))

    def _forward(self, number: signal.Signals) -> None:
        if self._work.launch:
            self._work.launch.forward(number)

    def _still_trains(self) -> bool:
        return bool(self._work.launch and self._work.launch.still_trains())

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        async def guarded() -> None:
            try:
                await work
            except Exception as error:
                self._give_up(error)

        self._tasks.append(asyncio.create_task(guarded()))

    def _give_up(self, error: Exception) -> None:
        """After a bug of ours the coordinator may not work, so the job ends without it."""
        cause = cause_of_error(error, self._job.host).cleaned(self._redact)
        self._finishes.put_nowait(Finish(decide(Result.FAILED, cause), self._state.phase))
        self._may_leave.set()
        with suppress(Exception):
            self._handle(Trouble(self._state.phase.number, cause))

    async def _await_disk(self, outcome: "asyncio.Future[None]") -> None:
        """Wait for the outcome and the record to be written, but not for a disk that is stalled."""
        patience = _AFTER_GRACE if self._stopping.begun.is_set() else _STALLED_DISK
        _, pending = await asyncio.wait([outcome, *self._record_writer.writing], timeout=patience)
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
            return stopping.time_left() < -_AFTER_GRACE or stopping.hurry.is_set()

        if loss := await in_background(lambda: self._console.deliver(stopping.grace, out_of_time)):
            # The log is what is stuck, so the record and the reason have to tell of the loss.
            self._record_writer.close(
                replace(verdict, aftermath=f"{verdict.aftermath} {loss}".strip())
            )
            await self._await_disk(in_background(lambda: self._outcome.add(verdict, loss)))
        await in_background(lambda: outlast_log_readers(stopping.grace, out_of_time))


def _conclude(finish: Finish, settings: Settings) -> tuple[Verdict, str]:
    """Give the job's verdict as the user gets it, and name the attempt that it is about."""
    verdict, phase = finish.verdict, finish.last_phase
    if phase.outline and phase.is_before_training:
        verdict = in_stage(verdict, phase.outline.stage)
    attempts = (*finish.failed_attempts, verdict)
    if verdict.cause and finish.failed_attempts:
        number, verdict = with_leading_cause(attempts, has_args=bool(settings.restart_args))
        phase = replace(phase, attempt=number)
    return verdict, name_attempt(phase, settings)
