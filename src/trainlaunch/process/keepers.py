"""Starts every child process through a keeper, so that none outlives us, however we end."""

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
from trainlaunch.process.inherited import Orphans
from trainlaunch.process.output import Console, Relay

LINE_LIMIT = 2**24
# Even SIGKILL does not end a process that is stuck in a driver.
KILL_TIMEOUT = 30.0


@dataclass(eq=False)
class Process:
    """A keeper, and the process that it is told to start."""

    keeper: psutil.Process
    keeper_env: dict[str, str]
    link: asyncio.StreamWriter
    pid: int = 0
    # None if it had ended by the time that we heard of it.
    handle: psutil.Process | None = None
    error: str = "its keeper died"
    folder_is_at_fault: bool = False
    # The exit code, or minus the signal.
    status: int | None = None
    exited_at: float = math.inf
    # A program that counts as ended, though it still waits in MPI_Finalize, and its wrappers.
    finalizing: list[psutil.Process] = field(default_factory=list)
    # It waits for a launch that is yet to come, and outlasts the present one.
    is_standby: bool = False
    # The keeper is the fork server's, and forks where another would start a program.
    is_fork: bool = False
    # Its output is held back until its launch, and is dropped if it is released before that.
    is_held: bool = False
    # Stdout, then stderr.
    relays: list[Relay] = field(default_factory=list)
    # For each of those: the file that its output goes to instead of our log, if any.
    files: Sequence[str | None] = ()
    started: asyncio.Event = field(default_factory=asyncio.Event)
    exited: asyncio.Event = field(default_factory=asyncio.Event)
    keeper_gone: asyncio.Event = field(default_factory=asyncio.Event)

    def signal(self, number: int) -> None:
        if self.handle:
            signals.send([self.handle], number)

    def release(self, spared: Sequence[psutil.Process] = ()) -> None:
        """Let the keeper go. It kills whatever else is left below it."""
        for relay in self.relays:
            relay.let_go(is_wanted=False)
        with suppress(OSError, RuntimeError):  # It may have been let go already.
            if spared and self.pid:
                self.link.write(b" ".join(b"%d" % it.pid for it in spared if it.is_running()))
            self.link.write_eof()

    async def drain(self, timeout: float) -> None:
        await all_of(*(relay.drained for relay in self.relays), timeout=timeout)

    def divert(self) -> None:
        for relay, file in zip(self.relays, self.files, strict=False):
            relay.divert(file)

    def keepers_files(self) -> list[str | None]:
        """Where a launcher has sent the keeper's stdout and stderr, unless that is to us."""
        paths = (f"/proc/{self.keeper.pid}/fd/{fd}" for fd in (1, 2))
        return [path if _leads_to_a_file(path) else None for path in paths]

    def output(self) -> str:
        return "\n".join(relay.tail() for relay in self.relays).strip()


def _leads_to_a_file(descriptor: str) -> bool:
    """By its name, as the file's disk may be stalled."""
    with suppress(OSError):
        return os.readlink(descriptor).startswith("/")
    return False


def keepers_address(run: str | None = None, host: int = 0) -> str:
    return f"trainlaunch-{run or secrets.token_hex(8)}/{host}"


def peer(link: asyncio.StreamWriter) -> psutil.Process | None:
    return signals.find(pid) if (pid := peer_pid(link)) else None


def peer_pid(link: asyncio.StreamWriter) -> int | None:
    """Anyone can connect to an abstract socket. Give only our own user's, even if it has ended."""
    credentials = link.get_extra_info("socket").getsockopt(
        socket.SOL_SOCKET, socket.SO_PEERCRED, 12
    )
    pid, user, _ = struct.unpack("iII", credentials)
    return int(pid) if user == os.geteuid() else None


class Keepers:
    """All keepers on this host, and the socket through which they report."""

    def __init__(self, address: str, console: Console) -> None:
        self.address = address
        # The keepers that a launcher has started, one for each rank.
        self.arrivals: asyncio.Queue[Process] = asyncio.Queue()
        # Forks of the warm-start fork_server. They join `processes` when they are put to use.
        self.spares: asyncio.Queue[Process] = asyncio.Queue()
        self._console = console
        self._expected: dict[int, asyncio.Future[Process | None]] = {}
        self._running: dict[int, Process] = {}
        self._reaped = asyncio.Event()
        self._own_keepers: set[int] = set()
        self._lost_a_keeper = False
        self._orphans = Orphans()
        # The leader raises its own limit. What it starts keeps the container's.
        self._file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        self.processes: list[Process] = []
        # What is to outlive us. Each keeper on its way up adopts it in turn.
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
        """Start a process of our own. A keeper that it starts in turn can find us."""
        process = keeper or await self.new_keeper(argv[0])
        await self.run(process, argv, {**env, ADDRESS_VARIABLE: self.address}, cwd, ours=True)
        return process

    async def new_keeper(self, program: str) -> Process:
        pid = os.posix_spawn(
            COMMAND[0],
            [*COMMAND, SETSID],
            os.environ | {ADDRESS_VARIABLE: self.address},
            file_actions=[(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)],
            # Until it has a session, it shares our group's signals, such as Ctrl-C.
            setsigmask=signal.valid_signals(),
        )
        with suppress(OSError):
            resource.prlimit(pid, resource.RLIMIT_NOFILE, self._file_limit)
        self._own_keepers.add(pid)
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
        streams, process.relays = self._console.connect(prefix, ours=ours)
        process.divert()
        for relay in process.relays if process.is_held else ():
            relay.hold()
        with suppress(OSError), process.link.get_extra_info("socket").dup() as link:
            socket.send_fds(link, [b" "], [0, *streams])
            command = {"argv": list(argv), "env": dict(env), "cwd": str(cwd)}
            process.link.write(json.dumps(command).encode() + b"\n")
        for fd in streams:
            os.close(fd)
        await any_of(process.started, process.keeper_gone)
        if process.folder_is_at_fault:
            raise JobError(
                f"Could not enter {cwd} to start {argv[0]}: {process.error}. Check that it "
                "exists, and that the script does not delete it."
            )
        if not process.pid:
            raise JobError(
                f"Could not start {argv[0]} in {cwd}: {process.error}. Check that it exists, is "
                "built for this machine and, for a script, that its #! line is right."
            )

    async def end(self, processes: Sequence[Process]) -> None:
        """Kill these and all that they started, and pass on the last of their output."""
        for process in processes:
            process.release(self.spared)
        await all_of(*(process.keeper_gone for process in processes), timeout=KILL_TIMEOUT)
        await self._console.drain([relay for process in processes for relay in process.relays])
        ended = set(processes)
        self.processes = [process for process in self.processes if process not in ended]

    async def close(self) -> None:
        """End everything, also what a keeper that was killed has left to us."""
        for process in self.processes:
            process.release(self.spared)
        for pid in self._expected:  # Not reaped yet, so still ours.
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
        # Should its keeper be killed, a process is reaped by the next keeper up, or by us.
        if process := self._running.pop(pid, None):
            process.status, process.exited_at = status, time.monotonic()
            process.exited.set()

    def _arrived(self, pid: int, process: Process | None) -> bool:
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
        self.processes.append(process)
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
