"""The supervisor's side of the Pythons that are started early, to do their imports ahead.

`ready.py` builds ready ranks on `Standby`.
"""

from __future__ import annotations

import asyncio
import json
import logging
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainlaunch import start
from trainlaunch.background import any_of
from trainlaunch.probe import keeper
from trainlaunch.process.keepers import LINE_LIMIT, Keepers, Process, peer_pid
from trainlaunch.process.scratch import require_scratch
from trainlaunch.restart.warm.link import ADDRESS_VARIABLE, ATTEMPT_VARIABLE
from trainlaunch.startup import TORCHRUN

# `trainlaunch torchrun` loads this file before it starts torch's import, so it must load quickly.
if TYPE_CHECKING:
    from trainlaunch.job.job import Job
    from trainlaunch.runners.plan import Plan

log = logging.getLogger("trainlaunch")

# This stands for the command of an adopted launcher, which has done its rendezvous.
_AT_RENDEZVOUS = object()


class Standby:
    """A Python that does its imports, and waits until it is told to go. Its side is `link.py`."""

    def __init__(self, keepers: Keepers, hear: Callable[[dict[str, Any]], object] = bool) -> None:
        self.process: Process | None = None
        # This holds the latest value that the standby has sent for each key.
        self.news: dict[str, Any] = {}
        self.idle, self.claimed, self.gone = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._keepers = keepers
        self._hear = hear
        self._heard_at = time.monotonic()
        self._unsent = b""
        self._link: asyncio.StreamWriter | None = None
        self._server: asyncio.Server | None = None

    async def start(
        self,
        module: str,
        argv: Sequence[str],
        env: Mapping[str, str],
        cwd: Path,
        order: Mapping[str, object],
        prefix: str | None = None,
        *,
        is_launcher: bool = False,
    ) -> None:
        """Start our `module`, which will later act as the command `argv`.

        With a `prefix`, even an empty one, its output counts as the user's. With None it is ours.
        """
        keepers = self._keepers
        address = f"{keepers.address}/{secrets.token_hex(4)}"
        self._send({**order, "argv": list(argv)})
        self._server = await asyncio.start_unix_server(
            self._serve, f"\0{address}", limit=LINE_LIMIT
        )
        self.process = process = await keepers.new_keeper(argv[0])
        process.is_standby, process.is_held = True, not is_launcher
        env = {**env, ADDRESS_VARIABLE: address}
        if is_launcher:
            env[keeper.ADDRESS_VARIABLE] = keepers.address
        # The arguments are added only so that `ps` shows them.
        command = (*start.command(module), *argv[1:])
        await keepers.run(process, command, env, cwd, prefix=prefix or "", ours=prefix is None)

    async def start_torchrun(
        self, argv: Sequence[str], env: Mapping[str, str], cwd: Path, order: Mapping[str, object]
    ) -> None:
        """Start the launcher of `trainlaunch torchrun`, whose output may be the ranks' own."""
        await self.start(
            "trainlaunch.supervisor.torchrun.launcher", argv, env, cwd, order, "", is_launcher=True
        )

    @property
    def is_alive(self) -> bool:
        return bool(self.process and self.process.pid) and not any(e.is_set() for e in self._ends)

    async def wait_for(self, event: asyncio.Event, patience: float) -> bool:
        """Wait for `event`, unless the standby ends or is silent for `patience` seconds."""
        began = time.monotonic()
        while self.is_alive and not event.is_set():
            if (left := max(began, self._heard_at) + patience - time.monotonic()) <= 0:
                break
            await any_of(event, *self._ends, timeout=left)
        return self.is_alive and event.is_set()

    async def wait_for_end(self) -> None:
        await any_of(*self._ends)

    def claim(self) -> None:
        """Ask the standby to stop importing after its present import, and to confirm that."""
        self._send({})

    def go(self, env: Mapping[str, str]) -> Process:
        assert self.process
        self.process.is_standby = False
        for relay in self.process.relays:
            relay.let_go(is_wanted=True)
        self._send({"env": dict(env)})
        return self.process

    def release(self) -> None:
        """Let go of the standby, so that its keeper kills it."""
        if self._server:
            self._server.close()
        if self.process:
            self.process.is_standby = False
            self.process.release()

    async def end(self) -> None:
        self.release()
        await self._keepers.end([self.process] if self.process else [])
        if self._link:
            await self.gone.wait()

    @property
    def _ends(self) -> list[asyncio.Event]:
        return [self.process.exited, self.process.keeper_gone] if self.process else []

    def _send(self, message: Mapping[str, object]) -> None:
        self._unsent += json.dumps(message).encode() + b"\n"
        self._flush()

    def _flush(self) -> None:
        if self._link and not self._link.is_closing():
            self._link.write(self._unsent)
            self._unsent = b""

    async def _serve(self, reader: asyncio.StreamReader, link: asyncio.StreamWriter) -> None:
        if self._server and not self._link and peer_pid(link):
            self._server.close()
            self._link = link
            self._flush()
            with suppress(OSError, ValueError):
                async for line in reader:
                    self._note(json.loads(line))
            self.gone.set()
        link.close()

    def _note(self, news: dict[str, Any]) -> None:
        self._heard_at = time.monotonic()
        self.news |= news
        for key, event in (("idle", self.idle), ("claimed", self.claimed)):
            if key in news:
                event.set()
        self._hear(news)


class EarlyLauncher:
    """Keeps torchrun started ahead, for a plan that does not fork it from the fork server."""

    def __init__(self, job: Job, keepers: Keepers, scratch: Path) -> None:
        self._job = job
        self._keepers = keepers
        self._scratch = scratch
        self._standby: Standby | None = None
        self._command: object = None

    def adopt(self, standby: Standby) -> None:
        """Take over the launcher of `trainlaunch torchrun`, which has done its rendezvous."""
        self._standby, self._command = standby, _AT_RENDEZVOUS

    async def start(self, plan: Plan, *, is_spare: bool = False) -> None:
        env = plan.launcher_environment(self._job.environ)
        fits = self._command == (plan.launcher, env) or (
            plan.rejoin and self._command is _AT_RENDEZVOUS
        )
        if self._standby and self._standby.is_alive and fits:
            return
        await self.end()
        order = {"is_spare": is_spare, "rejoin": plan.rejoin}
        if plan.rejoin:
            await self._new(plan, env).start_torchrun(plan.launcher, env, plan.cwd, order)
        elif plan.launcher[: len(TORCHRUN)] == TORCHRUN and not plan.warm:
            folder = require_scratch(self._scratch, plan.runner)
            standby = self._new(plan, env)
            await standby.start(
                "trainlaunch.restart.warm.torchrun",
                plan.launcher,
                env,
                folder,
                order,
                is_launcher=True,
            )

    async def run(self, plan: Plan, attempt: int) -> Process | None:
        await self.start(plan)
        standby, self._standby = self._standby, None
        if not standby:
            return None
        standby.claim()
        return standby.go({ATTEMPT_VARIABLE: str(attempt)})

    async def end(self) -> None:
        standby, self._standby = self._standby, None
        if standby:
            await standby.end()

    def _new(self, plan: Plan, env: dict[str, str]) -> Standby:
        self._standby, self._command = Standby(self._keepers), (plan.launcher, env)
        return self._standby


class ForkServer:
    """Runs the fork server if the plan is warm, and hands out its forks as keepers."""

    def __init__(self, job: Job, keepers: Keepers, scratch: Path) -> None:
        self._job = job
        self._keepers = keepers
        self._scratch = scratch
        self._process: Process | None = None

    async def start(self, plan: Plan) -> None:
        if not plan.warm:
            await self.end()
        elif not self._process:
            env = {name: variable for name, variable in plan.env.items() if name != "PYTHONPATH"}
            self._process = await self._keepers.start(
                start.command("trainlaunch.restart.warm.fork_server_main"),
                replace(plan, env=env).environment(self._job.environ),
                # Under `trainlaunch torchrun`, the user's PYTHONPATH may be relative to this
                # folder.
                plan.cwd if plan.rejoin else require_scratch(self._scratch, "warm_start"),
            )

    async def end(self) -> None:
        if process := self._process:
            self._process = None
            keepers = self._keepers
            await keepers.end([process])
            while not keepers.spares.empty():
                keepers.spares.get_nowait()

    async def keeper(self) -> Process | None:
        """Return a keeper that forks with torch loaded, or None if there is no fork server."""
        fork_server, keepers = self._process, self._keepers
        if fork_server is None:
            return None
        spare = asyncio.ensure_future(keepers.spares.get())
        death = asyncio.ensure_future(fork_server.exited.wait())
        try:
            await asyncio.wait([spare, death], return_when=asyncio.FIRST_COMPLETED)
            if spare.done():
                keepers.processes.append(spare.result())
                return spare.result()
        finally:
            spare.cancel()
            death.cancel()
        if self._process:
            self._process = None
            log.warning("Starting cold: the process that imports torch has ended.")
        return None
