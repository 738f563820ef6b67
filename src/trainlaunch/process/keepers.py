"""Starts every child process through a keeper, so that none outlives us, however we end.

A keeper (`probe/keeper.py`) is a small process that connects to our socket, starts the one command
that we send it, and reports that command's exit. When the connection closes, the keeper kills all
that is left below it. This file is the supervisor's end of that connection.
"""

import asyncio
import json
import math
import os
import resource
import secrets
import signal
import socket
import struct
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from trainlaunch.background import all_of, any_of
from trainlaunch.errors import JobError
from trainlaunch.probe.keeper import ADDRESS_VARIABLE, COMMAND, SETSID, WARM_VARIABLE, reap
from trainlaunch.process import signals
from trainlaunch.process.console import Console
from trainlaunch.process.inherited import Orphans
from trainlaunch.process.relay import Relay

LINE_LIMIT = 2**24
# Even SIGKILL does not end a process that is stuck in a driver, so we wait only this long.
KILL_TIMEOUT = 30.0


@dataclass(eq=False)
class Process:
    """A keeper, and the process that it is told to start."""

    keeper: psutil.Process
    keeper_env: dict[str, str]
    link: asyncio.StreamWriter
    pid: int = 0
    # This is None if the process had already ended when the keeper told us its pid.
    handle: psutil.Process | None = None
    # Why the process could not be started, and whether its working directory was the problem.
    error: str = "its keeper died"
    folder_is_at_fault: bool = False
    # The exit code, or minus the signal.
    status: int | None = None
    exited_at: float = math.inf
    # A program that counts as ended though it still waits in MPI_Finalize, and the shells above it.
    finalizing: list[psutil.Process] = field(default_factory=list)
    # The process was started ahead for a later launch, so it outlasts the present one.
    is_standby: bool = False
    # The keeper came from the fork server, and forks instead of starting a new program.
    is_fork: bool = False
    # The output is held back until the process's launch, and is dropped if that never comes.
    is_held: bool = False
    # The relays of its stdout and its stderr, in that order.
    relays: list[Relay] = field(default_factory=list)
    # For each relay, the file that gets the output instead of our log, if there is one.
    files: Sequence[str | None] = ()
    started: asyncio.Event = field(default_factory=asyncio.Event)
    exited: asyncio.Event = field(default_factory=asyncio.Event)
    keeper_gone: asyncio.Event = field(default_factory=asyncio.Event)

    async def start(
        self, argv: Sequence[str], env: Mapping[str, str], cwd: Path, streams: list[int]
    ) -> None:
        """Have the keeper start a command. Its three standard `streams` are closed here."""
        with suppress(OSError), self.link.get_extra_info("socket").dup() as link:
            socket.send_fds(link, [b" "], streams)
            command = {"argv": list(argv), "env": dict(env), "cwd": str(cwd)}
            self.link.write(json.dumps(command).encode() + b"\n")
        for fd in streams:
            os.close(fd)
        await any_of(self.started, self.keeper_gone)
        if self.folder_is_at_fault:
            raise JobError(
                f"Could not enter {cwd} to start {argv[0]}: {self.error}. Check that it "
                "exists, and that the script does not delete it."
            )
        if not self.pid:
            raise JobError(
                f"Could not start {argv[0]} in {cwd}: {self.error}. Check that it exists, is "
                "built for this machine and, for a script, that its #! line is right."
            )

    def signal(self, number: int) -> None:
        if self.handle:
            signals.send([self.handle], number)

    def release(self, spared: Sequence[psutil.Process] = ()) -> None:
        """Tell the keeper to kill all that is left below it, except `spared`, and to exit."""
        for relay in self.relays:
            relay.let_go(is_wanted=False)
        # The keeper may have been released already.
        with suppress(OSError, RuntimeError):
            if spared and self.pid:
                self.link.write(b" ".join(b"%d" % it.pid for it in spared if it.is_running()))
            self.link.write_eof()

    async def drain(self, timeout: float) -> None:
        await all_of(*(relay.drained for relay in self.relays), timeout=timeout)

    def divert(self) -> None:
        for relay, file in zip(self.relays, self.files, strict=False):
            relay.divert(file)

    def keepers_files(self) -> list[str | None]:
        """The files, if any, to which a launcher has redirected the keeper's stdout and stderr."""
        paths = (f"/proc/{self.keeper.pid}/fd/{fd}" for fd in (1, 2))
        return [path if _leads_to_a_file(path) else None for path in paths]

    def output(self) -> str:
        return "\n".join(relay.tail() for relay in self.relays).strip()


class Keepers:
    """All keepers on this host, and the socket through which they report."""

    def __init__(self, address: str, console: Console) -> None:
        self.address = address
        # The keepers that a launcher has started, one for each rank.
        self.arrivals: asyncio.Queue[Process] = asyncio.Queue()
        # The keepers that the fork server has forked. Each joins `processes` when it is put to use.
        self.spares: asyncio.Queue[Process] = asyncio.Queue()
        self._console = console
        self._expected: dict[int, asyncio.Future[Process | None]] = {}
        self._running: dict[int, Process] = {}
        self._reaped = asyncio.Event()
        self._own_keepers: set[int] = set()
        self._unlisted: set[int] = set()
        self._lost_a_keeper = False
        self._orphans = Orphans()
        # The leader raises its own limit of open files, but its children keep the original one.
        self._file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        self.processes: list[Process] = []
        # The processes that may outlive us. As each keeper exits, the next one up adopts them.
        self.spared: list[psutil.Process] = []

    async def open(self) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)
        if self._console.terminals:
            asyncio.get_running_loop().add_signal_handler(signal.SIGWINCH, self._resize)
        await asyncio.start_unix_server(
            self._serve, f"\0{self.address}", limit=LINE_LIMIT, backlog=4096
        )

    async def start(
        self, argv: Sequence[str], env: Mapping[str, str], cwd: Path, keeper: Process | None = None
    ) -> Process:
        """Start a tool of ours, such as a launcher. Keepers that the tool starts can find us."""
        process = keeper or await self.new_keeper(argv[0])
        await self.run(process, argv, {**env, ADDRESS_VARIABLE: self.address}, cwd, ours=True)
        return process

    async def new_keeper(self, program: str, *, is_listed: bool = True) -> Process:
        """Start a keeper, and wait until it has connected. `program` is for the error message.

        One that is not listed in `processes` is left alone when an attempt is cleaned up.
        """
        pid = os.posix_spawn(
            COMMAND[0],
            [*COMMAND, SETSID],
            os.environ | {ADDRESS_VARIABLE: self.address},
            file_actions=[(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)],
            # Until the keeper has its own session it gets our group's signals, such as Ctrl-C.
            setsigmask=signal.valid_signals(),
        )
        with suppress(OSError):
            resource.prlimit(pid, resource.RLIMIT_NOFILE, self._file_limit)
        self._own_keepers.add(pid)
        if not is_listed:
            self._unlisted.add(pid)
        self._expected[pid] = asyncio.Future()
        process = await self._expected[pid]
        if process is None:
            raise JobError(f"Could not start {program}: its keeper died. Is memory short?")
        return process

    async def run(
        self,
        process: Process,
        argv: Sequence[str],
        env: Mapping[str, str],
        cwd: Path,
        *,
        prefix: str = "",
        ours: bool = False,
    ) -> None:
        """Have the keeper start a command, with our stdin and with its output relayed to ours."""
        streams, process.relays = self._console.connect(prefix, ours=ours)
        process.divert()
        for relay in process.relays if process.is_held else ():
            relay.hold()
        await process.start(argv, env, cwd, [os.dup(0), *streams])

    async def end(self, processes: Sequence[Process]) -> None:
        """Kill these processes and all that they started, and pass on the rest of their output."""
        for process in processes:
            process.release(self.spared)
        await all_of(*(process.keeper_gone for process in processes), timeout=KILL_TIMEOUT)
        await self._console.drain([relay for process in processes for relay in process.relays])
        ended = set(processes)
        self.processes = [process for process in self.processes if process not in ended]

    async def close(self) -> None:
        """End every process, including the orphans of a keeper that was killed."""
        for process in self.processes:
            process.release(self.spared)
        # We have not reaped these keepers, so their pids cannot have been reused.
        for pid in self._expected:
            os.kill(pid, signal.SIGKILL)
        await all_of(*(process.keeper_gone for process in self.processes), timeout=KILL_TIMEOUT)
        self._reap()
        while self._lost_a_keeper and self._orphans.kill():
            self._reaped.clear()
            if not await any_of(self._reaped, timeout=KILL_TIMEOUT):
                break
        await self.end(self.processes)

    def count_as_exited(
        self, process: Process, status: int, finalizing: list[psutil.Process]
    ) -> None:
        """Treat a rank as ended when all that it has left to do is MPI_Finalize."""
        process.finalizing = finalizing
        self._exited(process.pid, status)

    def _resize(self) -> None:
        for process in self.processes:
            for relay in process.relays:
                relay.resize()
            if process.handle:
                signals.send(signals.tree(process.handle), signal.SIGWINCH)

    def _reap(self) -> None:
        for pid, status in reap():
            self._exited(pid, status)
            self._arrived(pid, None)
            self._lost_a_keeper |= pid in self._own_keepers and status != 0
        self._reaped.set()

    def _exited(self, pid: int, status: int) -> None:
        # If a keeper is killed, its process is reaped by the next keeper up, or by us.
        if process := self._running.pop(pid, None):
            process.status, process.exited_at = status, time.monotonic()
            process.exited.set()

    def _arrived(self, pid: int, process: Process | None) -> bool:
        """Wake `new_keeper` if it waits for this pid, and return whether the keeper is our own."""
        arrival = self._expected.pop(pid, None)
        if arrival and not arrival.cancelled():
            arrival.set_result(process)
        return arrival is not None

    async def _serve(self, reader: asyncio.StreamReader, link: asyncio.StreamWriter) -> None:
        process = None
        with suppress(OSError, ValueError, KeyError, TypeError):
            if keeper := peer(link):
                process = Process(keeper, json.loads(await reader.readline())["env"], link)
                self._receive(process)
                async for line in reader:
                    self._note(process, json.loads(line))
        link.close()
        if process:
            process.keeper_gone.set()

    def _receive(self, process: Process) -> None:
        if WARM_VARIABLE in process.keeper_env:
            process.is_fork = True
            self.spares.put_nowait(process)
            return
        if process.keeper.pid not in self._unlisted:
            self.processes.append(process)
        self._unlisted.discard(process.keeper.pid)
        if not self._arrived(process.keeper.pid, process):
            self.arrivals.put_nowait(process)

    def _note(self, process: Process, news: dict[str, int]) -> None:
        if "reaped" in news:
            self._exited(news["reaped"], news["status"])
            return
        if "pid" in news:
            process.pid = news["pid"]
            process.handle = signals.find(process.pid, parent=process.keeper.pid)
            self._running[process.pid] = process
        else:
            process.error = str(news["error"])
            process.folder_is_at_fault = bool(news["folder_is_at_fault"])
        process.started.set()


def keepers_address(run: str | None = None, host: int = 0) -> str:
    return f"trainlaunch-{run or secrets.token_hex(8)}/{host}"


def peer(link: asyncio.StreamWriter) -> psutil.Process | None:
    return signals.find(pid) if (pid := peer_pid(link)) else None


def peer_pid(link: asyncio.StreamWriter) -> int | None:
    """The pid at the other end of a connection, even if that process has ended.

    Anyone can connect to an abstract socket, so this is None for another user's process.
    """
    credentials = link.get_extra_info("socket").getsockopt(
        socket.SOL_SOCKET, socket.SO_PEERCRED, 12
    )
    pid, user, _ = struct.unpack("iII", credentials)
    return int(pid) if user == os.geteuid() else None


def _leads_to_a_file(descriptor: str) -> bool:
    """Judge by the name alone, because `stat` would block if the file's disk is stalled."""
    with suppress(OSError):
        return os.readlink(descriptor).startswith("/")
    return False
