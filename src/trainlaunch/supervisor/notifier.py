"""Runs the user's `on_event` command for each event, in order, beside the job.

The event goes to the command's standard input, so the job's own text is never part of a command.
"""

import asyncio
import json
import logging
import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from trainlaunch.background import any_of, in_background
from trainlaunch.coordinator.events import FailedElsewhere, Order, Restarting
from trainlaunch.coordinator.messages import Begin, Halt, StallFound, StallOver
from trainlaunch.coordinator.phases import RESET
from trainlaunch.diagnose.cause import Cause
from trainlaunch.diagnose.verdict import Result, Verdict, decide, state_after, summary
from trainlaunch.errors import JobError
from trainlaunch.job.job import Job
from trainlaunch.process.keepers import Keepers, Process
from trainlaunch.process.signals import Stopping

log = logging.getLogger("trainlaunch")

# A command is cut off after this many seconds, or this many bytes of output.
_PATIENCE, _MOST_OUTPUT = 15.0, 2**16
_AFTER_A_STOP = 3.0
_QUOTED, _MOST_NAMED = 500, 3


class Notifier:
    def __init__(self, job: Job, keepers: Keepers, latest_step: Callable[[], int]) -> None:
        # Only one host tells of a job's events.
        self._is_in_charge = job.host == job.peers[0]
        self._job = job
        self._keepers = keepers
        self._latest_step = latest_step
        self._has_started = self._is_stalled = False
        self._attempt = 1
        # Another host, which ends by itself, has failed with this.
        self._elsewhere: Cause | None = None
        self._waiting: deque[dict[str, object]] = deque()
        self._delivering: asyncio.Task[None] | None = None

    def note(self, order: Order) -> None:
        match order:
            case Begin(phase) if phase.name == RESET:
                self._attempt, self._is_stalled = phase.attempt, False
                self._start()
            case StallFound(cause=cause) | Halt(cause=Cause(hung=True) as cause):
                if not self._is_stalled:
                    self._is_stalled = True
                    cause = replace(cause, step=self._latest_step())
                    self.tell("stalled", summary(Verdict(cause=cause)), **_facts_of(cause))
            case StallOver():
                self._is_stalled = False
            case Restarting(verdict):
                self._elsewhere = None
                self.tell("restarting", summary(verdict), **_facts_of(verdict.cause))
            case FailedElsewhere(cause):
                self._elsewhere = self._elsewhere or cause

    def note_lost(self, host: str) -> None:
        """If the leader is lost, the next host tells how the job has ended."""
        if self._job.peers[:2] == (host, self._job.host):
            self._is_in_charge = self._has_started = True

    def note_end(self, verdict: Verdict, message: str) -> None:
        if verdict.completed and self._elsewhere:  # The platform fails a job for any one host.
            verdict = decide(Result.FAILED, self._elsewhere)
            message = summary(verdict)
        facts = _facts_of(verdict.cause)
        self.tell(state_after(verdict), message, exit_code=verdict.exit_code, **facts)

    def tell(self, event: str, message: str, **facts: object) -> None:
        """`message` must be masked already."""
        job = self._job
        if not (job.settings.on_event and self._is_in_charge):
            return
        self._start()
        now = round(time.time(), 3)
        common = {"event": event, "job": job.name, "time": now, "attempt": self._attempt}
        says_itself = event in ("started", "succeeded", "stopped", "finding")
        text = f"{job.name or 'Job'}{f' {event}' * (not says_itself)}: {message}"
        self._waiting.append({**common, "message": message, "text": text, **facts})
        if not self._delivering or self._delivering.done():
            self._delivering = asyncio.create_task(self._deliver_all())

    async def close(self, stopping: Stopping) -> None:
        """Wait for the last event. Those before it share the time of one, as the job is over."""
        # After a stop, the platform's SIGKILL is not far off.
        await self._await_delivery(
            stopping, _AFTER_A_STOP if stopping.begun.is_set() else _PATIENCE
        )
        if self._delivering and self._waiting and not stopping.hurry.is_set():
            self._delivering.cancel()
            await asyncio.wait([self._delivering])
            *missed, last = self._waiting
            names = "".join(f", and misses `{event['event']}`" for event in missed[:_MOST_NAMED])
            log.warning("on_event is cut off, to leave time for the last event%s.", names)
            self._waiting = deque([last])
            self._delivering = asyncio.create_task(self._deliver_all())
        await self._await_delivery(stopping, None)

    async def _await_delivery(self, stopping: Stopping, timeout: float | None) -> None:
        if self._delivering:
            over = asyncio.Event()
            self._delivering.add_done_callback(lambda _: over.set())
            await any_of(over, stopping.hurry, timeout=timeout)

    def _start(self) -> None:
        """The first event waits for the first launch, as the command may be in the job's code."""
        if not self._has_started:
            self._has_started = True
            self.tell("started", "The job has started.")

    async def _deliver_all(self) -> None:
        while self._waiting:
            event = self._waiting.popleft()
            try:
                problem = await self._deliver(json.dumps(event) + "\n")
            except (JobError, OSError) as error:
                problem = f"could not be run: {error}"
            if problem:
                log.warning("The on_event command for `%s` %s", event["event"], problem)

    async def _deliver(self, line: str) -> str:
        """Run the command once, and say what went wrong. Its keeper then kills all that is left."""
        output = bytearray()
        process = await self._keepers.new_keeper("on_event", is_listed=False)
        try:
            await asyncio.wait_for(self._run(process, line, output), _PATIENCE)
            problem = f"failed with status {process.status}." if process.status else ""
        except asyncio.TimeoutError:
            problem = f"was cut off after {_PATIENCE:g} s."
        finally:
            await self._keepers.end([process])
        if len(output) > _MOST_OUTPUT:
            return "was cut off, as it flooded its output."
        # The console masks the text, which it can do only if no secret has been cut in two.
        said = [it for it in output.decode(errors="replace").splitlines() if len(it) <= _QUOTED]
        return "\n  ".join((problem, *said[-5:])) if problem else ""

    async def _run(self, process: Process, line: str, output: bytearray) -> None:
        """Wait until the output is too long, or the command and its children have closed it."""
        job = self._job
        folder = job.paths.code if await in_background(job.paths.code.is_dir) else Path("/")
        (stdin, feed), (readable, writable) = os.pipe(), os.pipe()
        in_background(partial(_write, feed, line))
        reading = in_background(partial(_read, readable, output))
        argv = "/bin/sh", "-c", job.settings.on_event or ""
        await process.start(argv, job.environ, folder, [stdin, writable, os.dup(writable)])
        await reading
        if len(output) <= _MOST_OUTPUT:
            await any_of(process.exited, process.keeper_gone)


def _facts_of(cause: Cause | None) -> dict[str, object]:
    if not cause:
        return {}
    return {
        "host": cause.host,
        "rank": cause.rank,
        "place": cause.place,
        "step": cause.step or None,
    }


def _write(writable: int, line: str) -> None:
    """The command need not read the event."""
    with suppress(OSError), open(writable, "w") as pipe:
        pipe.write(line)


def _read(readable: int, output: bytearray) -> None:
    with suppress(OSError), open(readable, "rb", buffering=0) as pipe:
        while len(output) <= _MOST_OUTPUT and (part := pipe.read(4096)):
            output += part
