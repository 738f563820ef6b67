"""Tells of a host that waits for the others: in the log, and in a record of its own.

The job's record begins only once the hosts have met. Without this one, `status` would show the job
before until then, and for good if they never meet.
"""

import asyncio
import logging
import re
import socket
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial

from trainlaunch import __version__
from trainlaunch.background import briefly, in_background
from trainlaunch.coordinator.phases import JOIN
from trainlaunch.diagnose.cause import Cause
from trainlaunch.diagnose.verdict import Verdict
from trainlaunch.errors import JobError
from trainlaunch.job.paths import Paths
from trainlaunch.record.format import FORMAT, Record, StoredCause, StoredPhase, StoredStall
from trainlaunch.record.latest import note_latest
from trainlaunch.supervisor.record_writer import record_path, save, stored_verdict
from trainlaunch.supervisor.torchrun.endpoint import Meeting, Reading, read_endpoint, taken
from trainlaunch.supervisor.torchrun.job import record_paths
from trainlaunch.supervisor.torchrun.rendezvous import RendezvousClient

log = logging.getLogger("trainlaunch")

_LOOK_EVERY = 4.0
_ALL_ALIKE = "Check that all have started, with the same --nnodes and --rdzv-id."


class Waiting:
    def __init__(self, client: RendezvousClient, environ: dict[str, str], age: float) -> None:
        self._client, self._environ = client, environ
        host = socket.gethostname()
        job, started = client.channel.job, time.time() - age
        self._record = Record(FORMAT, __version__, job, host, (host,), "", started)
        # This is set once the record has been written.
        self._paths: Paths | None = None
        self._reading: Reading | None = None
        self._explaining = asyncio.create_task(self._explain())

    def met(self) -> None:
        self._explaining.cancel()
        if paths := self._paths:
            briefly(partial(self._remove, paths), None)

    def end(self, verdict: Verdict) -> None:
        self._explaining.cancel()
        self._write(replace(self._record, verdict=stored_verdict(verdict)))

    async def explained(self, cause: Cause) -> Cause:
        """Add to the launcher's failure what this host can tell of it."""
        self._explaining.cancel()
        meeting = self._client.meeting
        if not (meeting and re.search("Rendezvous|Dist", cause.headline)):
            return cause
        # Our own store has gone with the launcher, so an earlier reading says more.
        why = self._reading.text if self._reading else ""
        if meeting.was_taken:
            why = taken(meeting)
        elif not (why or meeting.opens_store):
            why = (await in_background(partial(read_endpoint, meeting))).text
        return replace(cause, advice=f"The hosts did not meet at {meeting}. {why or _ALL_ALIKE}")

    async def _explain(self) -> None:
        """Say why the hosts have not met, and again whenever that changes. This ends nothing."""
        await self._client.is_meeting.wait()
        meeting, told = self._client.meeting, {""}
        assert meeting
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            if not (self._reading and self._reading.is_final):
                self._reading = await in_background(partial(read_endpoint, meeting))
            if self._client.has_met:
                return
            reading, stall = self._reading, None
            text = f"Waiting for the other hosts at {meeting}. {reading.text}"
            if reading.text not in told:
                told.add(reading.text)
                log.log(logging.WARNING if reading.is_amiss else logging.INFO, "%s", text)
            if reading.text and reading.is_amiss:
                stall = StoredStall(0.0, StoredCause(text, self._record.host))
            self._write(replace(self._record, stall=stall))

    def _write(self, record: Record) -> None:
        if meeting := self._client.meeting:
            now = time.time()
            joining = StoredPhase(JOIN, 0.0, round(now - record.started, 3))
            record = replace(record, phases=(joining,), updated=round(now, 3))
            briefly(partial(self._save, record, meeting), None)

    def _save(self, record: Record, meeting: Meeting) -> None:
        with suppress(JobError):
            self._paths = record_paths(self._client.channel, meeting.log_dir)
            save(record, self._paths)
            note_latest(self._paths.base, self._environ)

    def _remove(self, paths: Paths) -> None:
        path = record_path(paths, self._record.host)
        with suppress(OSError):  # The leader's folder is the job's, and may be in use already.
            path.unlink()
            path.parent.rmdir()
            paths.base.rmdir()
