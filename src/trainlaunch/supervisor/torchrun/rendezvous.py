"""Starts the user's torchrun, and waits for its first rendezvous. There is no Job yet."""

import asyncio
import os
import secrets
import signal
import socket
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path
from typing import Any

from trainlaunch.background import any_of
from trainlaunch.diagnose.cause import Failure
from trainlaunch.process.keepers import Keepers
from trainlaunch.restart.warm.standby import Standby
from trainlaunch.serial import dump, load
from trainlaunch.startup import STOP_SIGNALS, TORCHRUN, is_under_nohup
from trainlaunch.supervisor.torchrun.endpoint import Meeting
from trainlaunch.supervisor.torchrun.result import ChannelInfo, RendezvousResult

# How torchrun ends after --help, and after a mistake in its options.
_USAGE_CODES = (0, 2)


class CannotSupervise(Exception):
    """The plain torchrun has to run this command. The message says why."""


class Stopped(Exception):
    """A signal came before the rendezvous was over. The message names it."""


class RendezvousClient:
    def __init__(self, keepers: Keepers) -> None:
        self.launcher = Standby(keepers, self._hear)
        # Take any free port, so that jobs can share a machine. Only the leader listens on it.
        self.socket = _bound_socket()
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
        self.channel = ChannelInfo(name, self.socket.getsockname()[1], secrets.token_hex(32))
        self._stopped = asyncio.Event()
        # The launcher names the endpoint before it begins to wait there, except with --standalone.
        self.is_meeting = asyncio.Event()
        self.meeting: Meeting | None = None
        self._stop = ""
        self._is_over = False

    @property
    def has_met(self) -> bool:
        """The launcher says whether this host leads as soon as the hosts have met."""
        return "leads" in self.launcher.news

    async def start(self, arguments: Sequence[str], max_restarts: int, own_help: str) -> None:
        order = {"channel": dump(self.channel), "max_restarts": max_restarts, "help": own_help}
        argv = (*TORCHRUN, *arguments)
        await self.launcher.start_torchrun(
            argv, os.environ, Path.cwd(), {**order, "is_spare": False}
        )
        self._stop_on(STOP_SIGNALS)

    async def result(self) -> RendezvousResult | int:
        """Return the result, or an exit code if torchrun has only printed its usage."""
        launcher, process = self.launcher, self.launcher.process
        assert process
        await any_of(launcher.idle, self._stopped, process.exited, process.keeper_gone)
        self._is_over = True
        asyncio.get_running_loop().remove_reader(self.socket)
        if self._stop:
            raise Stopped(self._stop)
        if launcher.idle.is_set():
            return load(RendezvousResult, launcher.news["idle"])
        await launcher.end()
        if why := launcher.news.get("obstacle"):
            raise CannotSupervise(why)
        if process.status in _USAGE_CODES:
            return process.status
        from trainlaunch.diagnose.failure import explain_launcher

        status, host = process.status or -signal.SIGKILL, socket.gethostname()
        cause = explain_launcher(
            "torchrun", host, status, process.output(), ranks_were_running=False
        )
        raise Failure(replace(cause, advice="", detail=""))

    def _stop_on(self, numbers: Iterable[signal.Signals]) -> None:
        for number in filterfalse(is_under_nohup, numbers):
            asyncio.get_running_loop().add_signal_handler(number, self._note_signal, number)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])

    def _note_signal(self, number: signal.Signals) -> None:
        if self._is_over:
            signal.raise_signal(number)  # Repeat it until the supervisor's handler is in place.
        else:
            self._stop = number.name
            self._stopped.set()

    def _hear(self, news: dict[str, Any]) -> None:
        self._stop_on(signal.Signals[name] for name in news.get("signals", ()))
        if "meeting" in news:
            self.meeting = load(Meeting, news["meeting"])
            self.is_meeting.set()
        if news.get("leads"):
            self.socket.listen(socket.SOMAXCONN)
            asyncio.get_running_loop().add_reader(self.socket, self._answer_check)

    def _answer_check(self) -> None:
        with suppress(OSError), self.socket.accept()[0] as link:
            link.send(self.channel.job.encode())


def _bound_socket() -> socket.socket:
    """Bind to every address, IPv6 ones included."""
    both = socket.has_dualstack_ipv6()
    bound = socket.socket(socket.AF_INET6 if both else socket.AF_INET)
    if both:
        bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    bound.bind(("", 0))
    bound.setblocking(False)
    return bound
