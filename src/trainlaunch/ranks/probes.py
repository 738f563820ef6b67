"""The supervisor's end of the connections to the probes inside the ranks.

Each Python that has a probe connects to the `ProbeServer`, and is represented by a `ProbeLink`. The
link records what the probe reports (a place in a process group, an exception, an exit, a child's
death) and asks it for stacks and counters. `probe/link.py` defines the wire format.
"""

import asyncio
import json
import linecache
import logging
import math
import os
import re
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import psutil

from trainlaunch import start
from trainlaunch.background import any_of, briefly
from trainlaunch.diagnose.evidence import Counters, Registration, Snapshot
from trainlaunch.diagnose.tracebacks import (
    Crash,
    Frame,
    awaited_function,
    dumped_stack,
    synchronizes,
    with_text,
)
from trainlaunch.probe import as_main, bootstrap
from trainlaunch.probe.link import COUNTERS, MARK, RESUME, SCRIPT, STACK_SIGNAL, WORKER
from trainlaunch.process import signals
from trainlaunch.process.busy import WriteRate
from trainlaunch.process.keepers import LINE_LIMIT, peer_pid
from trainlaunch.serial import load

log = logging.getLogger("trainlaunch")

# A probe that has not answered in this many seconds is taken to be unable to get the GIL.
ANSWER_TIMEOUT = 1.0
# We keep this many bytes of what faulthandler writes.
_FAULT_SIZE = 2**18
# faulthandler does not mark the end of a dump, so we wait until it has been quiet for this long.
_DUMP_QUIET = 0.05
_DUMP_TIMEOUT = 1.5
# What a script prints to explain its exit comes within this many seconds before it.
_JUST_BEFORE = 1.0
_LINE = re.compile(rb"(\d+)([+ ])(.*)")
# Our own programs, which run the script in a warm rank and so appear in its stack.
_STARTERS = (start.__file__, as_main.__file__)

# A function that is given every message, and picks out the training steps and the samples.
Measure = Callable[["ProbeLink", dict[str, Any]], None]


@dataclass(frozen=True)
class Reaped:
    """A child of the script that has ended."""

    pid: int
    status: int
    # The command, worded as in the message of a CalledProcessError.
    command: str


@dataclass(frozen=True)
class ExitCall:
    """A script's call of `sys.exit` or the like with a status other than 0."""

    error: Crash
    status: int
    # When the call was made, and when the script had last made progress before it.
    at: float
    progressed_at: float

    @property
    def explained_since(self) -> float:
        """Output from before this time is too old to be the script's explanation of its exit."""
        return max(self.progressed_at, self.at - _JUST_BEFORE)


class Owner(Protocol):
    """The part of `ProcessTree` that a link calls. That class's module imports this one."""

    def admit(self, probe: "ProbeLink") -> None: ...
    def hear(self, probe: "ProbeLink") -> None: ...
    def note_reaped(self, pid: int, status: int) -> None: ...
    def number_of(self, pid: int) -> int: ...


@dataclass(eq=False)
class ProbeLink:
    """The connection to the probe in one Python process, and all that the probe has told us."""

    process: psutil.Process
    owner: Owner
    # The pids from the process's parent upwards, as they were when it connected.
    ancestors: list[int]
    # SCRIPT, WORKER, FORK or HELPER, which `probe/link.py` describes.
    role: str
    # No other Python stands between this process and its keeper.
    is_top_python: bool
    writes: WriteRate
    began_in_background: bool = False
    opened_at: float = field(default_factory=time.monotonic)
    # The process's place in a process group. torchrun's agent has a place among the hosts instead.
    registration: Registration | None = None
    agent_registration: Registration | None = None
    # The LOCAL_RANK that a launcher below the entry point gave it.
    local_rank: int | None = None
    failed_children: deque[Reaped] = field(
        default_factory=lambda: deque(maxlen=bootstrap.MOST_CHILDREN)
    )
    # The script's uncaught exception.
    crash: Crash | None = None
    exit_call: ExitCall | None = None
    # The script has ended, though its threads and exit functions may still be running.
    script_ended: bool = False
    # The script ended with an exception, and no excepthook can have turned that into a success.
    failing: bool = False
    # When the exit functions were over, in a process that has yet to call MPI_Finalize.
    finalizing_since: float = math.inf
    counters: Counters = field(default_factory=Counters)
    # The latest answer to IMPORTS.
    modules: tuple[tuple[str, int], ...] = ()
    has_stepped: bool = False
    # The script is running, but the probe did not answer the last request for its counters.
    is_silent: bool = False
    # The latest answer about the stack and the collectives, and the answer at the time of `crash`.
    snapshot: Snapshot = field(default_factory=Snapshot)
    crash_snapshot: Snapshot = field(default_factory=Snapshot)
    stack_when_signalled: tuple[Frame, ...] = ()
    # What faulthandler has written.
    faults: bytearray = field(default_factory=bytearray)
    link: asyncio.StreamWriter | None = None
    closed: asyncio.Event = field(default_factory=asyncio.Event)
    closed_at: float = math.inf
    # The flight recorder's entries. Only some answers have them, so the latest are kept.
    _history: dict[str, object] = field(default_factory=dict)
    # An event for each question that has been sent and not yet answered.
    _answered: dict[bytes, asyncio.Event] = field(default_factory=dict)
    _dumping: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def answers_questions(self) -> bool:
        return self.role in (SCRIPT, WORKER)

    @property
    def lineage(self) -> list[int]:
        return [self.process.pid, *self.ancestors]

    @property
    def has_local_rank(self) -> bool:
        return self.local_rank is not None

    @property
    def has_joined(self) -> bool:
        """Whether the process is in a process group, or waits for the others in the rendezvous."""
        return bool(self.registration and self.registration.stage != "assigned")

    async def read_counters(self, timeout: float) -> None:
        has_answered = await self.ask(COUNTERS, timeout)
        self.is_silent = not (has_answered or self.script_ended or self.closed.is_set())
        if not has_answered:
            # A collective releases the GIL, so a silent rank is taken not to be waiting in one.
            self.counters = replace(self.counters, pending="", stack=())

    async def stack_by_signal(self) -> tuple[Frame, ...]:
        """Get the stack of a process that holds the GIL or has no probe thread to answer with.

        A signal can interrupt a native call, so use this only on a process that is about to be
        ended.
        """
        if self.closed.is_set() or not signals.handles(self.process, STACK_SIGNAL):
            return ()
        before, patience = len(self.faults), _DUMP_TIMEOUT
        self._dumping.clear()
        signals.send([self.process], STACK_SIGNAL)
        while await any_of(self._dumping, timeout=patience):
            self._dumping.clear()
            patience = _DUMP_QUIET
        return dumped_stack(self.faults[before:].decode(errors="replace"), thread=None)

    def order(self, order: bytes) -> None:
        """Send something that gets no answer, such as HOLD or RESUME."""
        if self.link and not self.link.is_closing():
            self.link.write(order)

    async def ask(self, question: bytes, timeout: float) -> bool:
        """Ask a question, and return whether the answer, which updates our fields, came in time."""
        if not self.answers_questions:
            return False
        if question not in self._answered and self.link and not self.link.is_closing():
            self._answered[question] = asyncio.Event()
            self.link.write(question)
        answered = self._answered.get(question, asyncio.Event())
        await any_of(answered, self.closed, timeout=timeout)
        return answered.is_set()

    async def read(self, reader: asyncio.StreamReader, measure: Measure | None) -> None:
        """Read the probe's messages and faulthandler's dumps until the connection closes."""
        parts: dict[bytes, bytes] = {}
        try:
            async for line in reader:
                dumped, _, rest = line.partition(MARK)
                if dumped:
                    self.faults += dumped
                    del self.faults[:-_FAULT_SIZE]
                    self._dumping.set()
                if message := _message(rest, parts):
                    self._hear(message)
                    if measure:
                        measure(self, message)
        finally:
            self.closed_at = time.monotonic()
            self.closed.set()

    def _hear(self, report: dict[str, Any]) -> None:
        answer, question = report.get("answer", {}), str(report.get("question")).encode()
        if question == COUNTERS:
            self.counters = load(Counters, answer)
        elif answer:
            self._history = answer.get("history", self._history)
            snapshot = load(Snapshot, self._history | answer)
            handling = snapshot.handling and with_text(snapshot.handling, line_at)
            source = "".join(map(line_at, snapshot.stack[-1:]))
            self.snapshot = replace(snapshot, handling=handling, source=source)
        if "modules" in report:
            running = ((str(file), int(line)) for file, line in report["modules"])
            self.modules = tuple(place for place in running if not place[0].endswith(_STARTERS))
            self.has_stepped = bool(report["has_stepped"])
        if "fault" in report:
            error = report["fault"]
            warn_once(f"Stacks may be missing, as the probe has failed in a rank ({error}).")
        if "blind" in answer:
            warn_once(
                "Hangs will be explained from stacks alone, and collectives not compared: "
                f"no flight recorder ({answer['blind']})."
            )
        if "lacks" in answer:
            warn_once(
                "A hang may be explained but not ended: the flight recorder misses some calls "
                f"({answer['lacks']})."
            )
        if "crash" in report:
            self.crash = with_text(load(Crash, report["crash"]), line_at)
            self.crash_snapshot = self.snapshot
        if "exit" in report:
            self._note_exit_call(report)
        if "finalizing" in report:
            self.finalizing_since = time.monotonic()
        if "failing" in report:
            self.script_ended, self.failing = True, bool(report["failing"])
        if "reaped" in report:
            pid, status = int(report["reaped"]), int(report["status"])
            if status:
                self.failed_children.append(Reaped(pid, status, str(report["command"])))
            self.owner.note_reaped(pid, status)
        if "index" in report:
            self.local_rank = int(report["index"])
        if "registration" in report:
            registration = load(Registration, report["registration"])
            if registration.of_agent:
                self.agent_registration = registration
            else:
                self.registration = registration
        if report.keys() & {"failing", "index", "registration"}:
            self.owner.hear(self)
        self._answered.pop(question, asyncio.Event()).set()

    def _note_exit_call(self, report: dict[str, Any]) -> None:
        status, at = int(report["status"]), float(report["at"])
        # multiprocessing repeats its target's exit from a line of its own, so keep the first call.
        if not (self.exit_call and self.exit_call.status == status):
            progressed_at = at - float(report["since_progress"])
            self.exit_call = ExitCall(load(Crash, report["exit"]), status, at, progressed_at)


class ProbeServer:
    """The socket to which the probes connect. It hands each new link to its process tree."""

    def __init__(self, address: str) -> None:
        self._address = f"{address}/probe"
        # The process trees, by their `slot`, which each probe gives in its greeting.
        self.owners: dict[int, Owner] = {}
        self.measure: Measure | None = None

    async def open(self) -> None:
        await asyncio.start_unix_server(
            self._serve, f"\0{self._address}", limit=LINE_LIMIT, backlog=4096
        )

    def variables(self, slot: int, python_path: str, duties: str) -> dict[str, str]:
        """The variables that make every Python below a keeper load the bootstrap hook."""
        entries = python_path.split(os.pathsep) if python_path else []
        # The job's first entry stays first, unless its own `sitecustomize` would hide ours.
        shadowed = entries and any(Path(entries[0]).glob("sitecustomize*"))
        entries.insert(0 if shadowed else 1, bootstrap.SITE)
        return {
            "PYTHONPATH": os.pathsep.join(entries),
            bootstrap.VARIABLE: bootstrap.variable(slot, self._address, duties),
        }

    async def _serve(self, reader: asyncio.StreamReader, link: asyncio.StreamWriter) -> None:
        with suppress(OSError, ValueError, KeyError, TypeError):
            if (pid := peer_pid(link)) and (process := signals.find(pid)):
                ancestors = signals.ancestors(process)
                greeting = _message((await reader.readline()).removeprefix(MARK), {})
                owner, role = self.owners[greeting["slot"]], str(greeting["role"])
                is_top_python, writes = bool(greeting["is_first"]), WriteRate(process)
                probe = ProbeLink(process, owner, ancestors, role, is_top_python, writes, link=link)
                probe.began_in_background = signals.is_background(process)
                owner.admit(probe)
                # The process waits for this, so that it cannot exit before we have found its
                # parents.
                probe.order(RESUME)
                await probe.read(reader, self.measure)
        link.close()


def is_in_a_collective(counters: Counters) -> bool:
    if not counters.stack:
        return False
    # Under NCCL, any line that needs the GPU may wait for a collective that was issued earlier.
    if counters.pending == "nccl" or awaited_function(counters.stack):
        return True
    return bool(counters.pending) and synchronizes(counters.stack, line_at(counters.stack[-1]))


def line_at(frame: Frame) -> str:
    """The text of a frame's line. It is empty until a stalled disk has delivered the file."""
    _start_loading(frame.file)
    return linecache.getline(frame.file, frame.line) if frame.file in linecache.cache else ""


@cache
def warn_once(text: str) -> None:
    log.warning("%s", text)


@cache
def _start_loading(file: str) -> None:
    """Read a file into `linecache` in a thread, as the event loop must not wait for a disk."""
    briefly(lambda: linecache.getline(file, 1), "")


def _message(line: bytes, parts: dict[bytes, bytes]) -> Any:
    """Return the message that this line completes, if any. `parts` holds unfinished messages."""
    if not (found := _LINE.match(line)):
        return None
    serial, sign, part = found.groups()
    parts[serial] = parts.get(serial, b"") + part
    return None if sign == b"+" else json.loads(parts.pop(serial))
