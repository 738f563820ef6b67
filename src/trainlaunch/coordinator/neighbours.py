"""The channel between hosts under the plain runner. It shares causes and decides nothing."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from trainlaunch.coordinator.transport.connection import Connection, Hub, dial
from trainlaunch.coordinator.messages import Done, Inquiry, Message, Trouble
from trainlaunch.coordinator.transport.names import Addresses
from trainlaunch.diagnose.cause import Cause
from trainlaunch.diagnose.reason import one_line
from trainlaunch.errors import JobError
from trainlaunch.job.job import Job
from trainlaunch.job.secrets import MASKED

log = logging.getLogger("trainlaunch")


class Neighbours:
    def __init__(self, job: Job) -> None:
        # The first failure on any of these hosts that is not an echo.
        self.cause: Cause | None = None
        self.has_cause = asyncio.Event()
        # A host has failed with an echo, and wants to know of exceptions that are still unwinding.
        self.inquired = asyncio.Event()
        self.all_finished = asyncio.Event()
        self._job = job
        self._listener: Callable[[Cause], None] | None = None
        self._running = set(job.peers)
        self._hub: Hub | None = None
        self._uplink: Connection | None = None
        self._unsent: list[Message] = []
        self._task: asyncio.Task[None] | None = None

    def meet(self, addresses: Addresses) -> None:
        leads = self._job.host == self._job.peers[0]
        self._task = asyncio.create_task((self._lead if leads else self._follow)(addresses))

    def heed(self, listener: Callable[[Cause], None] | None) -> None:
        self._listener = listener
        if listener and self.cause:
            listener(self.cause)

    def share(self, cause: Cause) -> None:
        self._say(Inquiry() if cause.is_secondary else Trouble(cause))

    def finished(self) -> None:
        self._say(Done())

    async def leave(self) -> None:
        if self._hub:
            await self._hub.close()
        elif self._uplink:
            await self._uplink.leave()

    def _say(self, message: Message) -> None:
        if self._hub:
            self._relay(self._job.host, message)
        elif self._uplink:
            self._uplink.send(message)
        else:
            self._unsent.append(message)

    def _say_unsent(self) -> None:
        while self._unsent:
            self._say(self._unsent.pop(0))

    def _hear(self, message: Message) -> None:
        if isinstance(message, Done):
            self.all_finished.set()
        elif isinstance(message, Inquiry):
            self.inquired.set()
        elif isinstance(message, Trouble) and not self.cause:
            self.cause = message.cause
            self.has_cause.set()
            if self.cause.host == self._job.host:
                return
            if self._listener:
                self._listener(self.cause)
            else:
                log.warning("Another host has failed: %s", one_line(self.cause), extra=MASKED)

    def _relay(self, host: str, message: Message) -> None:
        assert self._hub
        if isinstance(message, Done):
            self._running.discard(host)
            news = not self._running
        elif isinstance(message, Inquiry):
            news = not (self.cause or self.inquired.is_set())
        else:
            news = isinstance(message, Trouble) and not self.cause
        if news:
            self._hub.broadcast(message)
            self._hear(message)

    async def _lead(self, addresses: Addresses) -> None:
        def joined(_: str) -> None:
            if self.cause:
                hub.broadcast(Trouble(self.cause))

        self._hub = hub = Hub(
            self._job, addresses, joined, self._relay, lambda host, _: self._relay(host, Done())
        )
        self._say_unsent()
        with suppress(JobError):  # The job is as good without it.
            await hub.open()

    async def _follow(self, addresses: Addresses) -> None:
        self._uplink = await dial(self._job, addresses)
        self._say_unsent()
        await self._uplink.serve(self._hear, self._job.settings.host_timeout, lambda: True)
        self.all_finished.set()
