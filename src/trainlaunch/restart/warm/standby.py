"""A Python that is started early, does its imports, and waits until it is told to go."""

import asyncio
import json
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainlaunch import start
from trainlaunch.background import any_of
from trainlaunch.probe import keeper
from trainlaunch.process.keepers import LINE_LIMIT, Keepers, Process, peer_pid
from trainlaunch.restart.warm.link import ADDRESS_VARIABLE


class Standby:
    """The supervisor's end. `link.py` is the other."""

    def __init__(self, keepers: Keepers, hear: Callable[[dict[str, Any]], object] = bool) -> None:
        self.process: Process | None = None
        # The latest that it has said, by key.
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
        """`module` stands in for `argv`. The user's output has a `prefix`, if only an empty one."""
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
        # The command is there for `ps`.
        command = (*start.command(f"trainlaunch.{module}"), *argv[1:])
        await keepers.run(process, command, env, cwd, prefix=prefix or "", ours=prefix is None)

    async def start_dropin(
        self, argv: Sequence[str], env: Mapping[str, str], cwd: Path, order: Mapping[str, object]
    ) -> None:
        """The user's own torchrun. With `--tee`, its output is that of the ranks."""
        await self.start(
            "supervisor.torchrun.launcher", argv, env, cwd, order, "", is_launcher=True
        )

    @property
    def is_alive(self) -> bool:
        return bool(self.process and self.process.pid) and not any(e.is_set() for e in self._ends)

    async def wait_for(self, event: asyncio.Event, patience: float) -> bool:
        """False if it ends first, or is silent for so long."""
        began = time.monotonic()
        while self.is_alive and not event.is_set():
            if (left := max(began, self._heard_at) + patience - time.monotonic()) <= 0:
                break
            await any_of(event, *self._ends, timeout=left)
        return self.is_alive and event.is_set()

    async def wait_for_end(self) -> None:
        await any_of(*self._ends)

    def claim(self) -> None:
        self._send({})

    def go(self, env: Mapping[str, str]) -> Process:
        assert self.process
        self.process.is_standby = False
        for relay in self.process.relays:
            relay.let_go(is_wanted=True)
        self._send({"env": dict(env)})
        return self.process

    def release(self) -> None:
        """Its keeper kills it."""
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
