"""Runs inside a rank's Python. It tells the supervisor how the rank ends, and where it stands.

It holds up no signal. The scout loads it by path, into whichever Python the script starts: keep it
to the standard library.
"""

from __future__ import annotations

import _thread
import atexit
import faulthandler
import json
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

# Makes faulthandler dump the main thread's stack, even while the GIL is held. Those of all threads
# would overflow the link.
STACK_SIGNAL = signal.SIGRTMAX - 3
# The questions: a pulse; the stack and the exception; those and the recorder; that with its lines.
PULSE, STACK, HISTORY, HISTORY_WITH_LINES = b"p", b"s", b"h", b"l"
# What the training thread waits for; and that with the bytes through Python's sockets.
INSIGHT, INSIGHT_WITH_TRAFFIC = b"i", b"t"
# Orders, which get no answer: to wait when a child has failed, and to go on.
HOLD, RESUME = b"w", b"r"
_HIGHEST_DESCRIPTOR = 2**14
_GLOO_PATIENCE = 2
_ANSWER_PATIENCE = 5
_RESUME_PATIENCE = 2
_WELCOME_PATIENCE = 30


class Link:
    """A socket to the supervisor.

    The script may close any descriptor, and open a file of its own under the same number. So the
    link takes a number far above those that files get, and checks that it still has it.
    """

    def __init__(
        self, address: str, greeting: str, *, blocking: bool, awaits_welcome: bool = False
    ) -> None:
        with socket.socket(socket.AF_UNIX) as link:
            link.settimeout(None)
            link.connect(f"\0{address}")
            link.sendall(f"{greeting}\n".encode())
            if awaits_welcome:
                link.settimeout(_WELCOME_PATIENCE)
                with suppress(OSError):
                    link.recv(1)
            link.setblocking(blocking)
            numbers = reversed(range(min(os.sysconf("SC_OPEN_MAX"), _HIGHEST_DESCRIPTOR)))
            free = next(number for number in numbers if _identity(number) is None)
            self.fd = os.dup2(link.fileno(), free, inheritable=False)
        self._identity = _identity(self.fd)

    def is_ours(self) -> bool:
        return _identity(self.fd) == self._identity

    @contextmanager
    def borrow(self) -> Iterator[socket.SocketType]:
        """Neither the kernel nor `traffic` counts what a bare socket moves as the rank's I/O."""
        if not self.is_ours():
            raise OSError("the script has closed the link")
        link = socket.SocketType(fileno=self.fd)
        try:
            link.settimeout(None)
            yield link
        finally:
            link.detach()


class _FirstToRun(list):  # type: ignore[type-arg]
    """For exit functions, which run from last to first. Ours stays last."""

    def append(self, function: object) -> None:
        self.insert(-1, function)


class Probe:
    def __init__(
        self, slot: int, address: str, load: Callable[[str], Any], *, is_first: bool, listens: bool
    ) -> None:
        """One that only has an exception to report does not listen for questions."""
        self._pid = os.getpid()
        self._is_first, self._listens, self._has_left = is_first, listens, False
        self._inspector, self._recorder = load("inspector"), load("recorder")
        self._raised = load("raised")
        self._speaking = threading.RLock()
        self._resting, self._resumed = threading.Event(), threading.Event()
        self._resumed.set()
        self._patience = _ANSWER_PATIENCE
        purpose = "reports" if listens else "epitaph"
        self._reports = Link(address, f"{slot} {purpose} {is_first:d}", blocking=True)
        if not listens:
            return
        # Now, as our thread must not add to `sys.modules` while the script goes through it.
        self._awaited, self._traffic = load("awaited"), load("traffic").Counter()
        # A supervisor that does not read must not keep a process from dying.
        greeting = f"{slot} faults {is_first:d}"
        self._faults = Link(address, greeting, blocking=False, awaits_welcome=True)
        self._fault_dump = load("fault_dump").FaultDump(self._faults.fd)
        with suppress(Exception):
            load("exits").watch(self.note_exit)
        faulthandler.register(STACK_SIGNAL, self._faults.fd, all_threads=False)
        # These run before Python waits for threads. Those of thread pools wait for their work.
        earlier = vars(threading).get("_threading_atexits", [])
        vars(threading)["_threading_atexits"] = _FirstToRun([*earlier, self.leave])
        atexit.register(self._retire)
        start_thread(self._answer_questions)
        # faulthandler can crash on a thread that is running, so it must rest before the script.
        self._resting.wait(_ANSWER_PATIENCE)

    def tell(self, **news: object) -> None:
        with suppress(Exception):
            if os.getpid() == self._pid and self._speaking.acquire(timeout=self._patience):
                try:
                    self._send(**news)
                finally:
                    self._speaking.release()

    def note_child(self, pid: int, status: int, command: str) -> None:
        """A launcher kills its other ranks when one has failed. Under HOLD they may be saving."""
        self.tell(reaped=pid, status=status, command=command)
        if status:
            self._resumed.wait()

    def note_exit(self, error: SystemExit, is_immediate: bool) -> None:
        """The script has asked to exit with an error."""
        if os.getpid() != self._pid:
            return
        progress = list(self._raised.last_step)
        with suppress(Exception):
            # The very last one may be a barrier between the script's message and its exit.
            progress += [at for at, _ in self._recorder.recent_collectives()[0][-2:-1]]
        self.tell(
            exit=self._raised.describe(error),
            status=error.code & 0xFF if isinstance(error.code, int) else 1,
            at=time.monotonic(),
            since_progress=time.time() - max(progress, default=0),
        )
        if is_immediate:
            self.leave()

    def forsake(self) -> None:
        """In a forked child, which must not keep its parent's link open."""
        if self._reports.is_ours():
            os.close(self._reports.fd)

    def leave(self, error: BaseException | None = None) -> None:
        """The script has ended. Its threads and exit functions may take long, or for ever."""
        with suppress(Exception):
            if os.getpid() != self._pid or self._has_left:
                return
            self._has_left = True
            error = self._raised.uncaught() if error is None else error
            if self._speaking.acquire(timeout=_ANSWER_PATIENCE):
                with suppress(Exception):
                    self._resumed.clear()
                    self._send(**self._last_report(error))
                self._speaking.release()
            if error is not None:
                _leave_mpi_alone()
        with suppress(Exception):
            if error is not None or not self._is_first:
                self._await_supervisor()
        self._resumed.set()

    def _await_supervisor(self) -> None:
        """It takes our last words, and looks at the ranks that our exit may get killed."""
        if not self._listens:
            with self._reports.borrow() as link:
                link.settimeout(_RESUME_PATIENCE)
                while link.recv(1) not in (RESUME, b""):
                    pass
        elif self._resting.is_set():
            self._resumed.wait(_RESUME_PATIENCE)

    def _send(self, **message: object) -> None:
        line = json.dumps(message).encode() + b"\n"
        with self._reports.borrow() as link:
            link.sendall(line, socket.MSG_NOSIGNAL)

    def _receive(self) -> bytes:
        with self._reports.borrow() as link:
            self._resting.set()
            return link.recv(1)

    def _answer_questions(self) -> None:
        with suppress(Exception):
            while question := self._receive():
                if not self._faults.is_ours():
                    self._fault_dump.end()
                if question == HOLD:
                    self._resumed.clear()
                elif question == RESUME:
                    self._resumed.set()
                else:
                    with self._speaking:
                        self._send(question=question.decode(), answer=self._answer(question))
        self._resting.clear()
        self._resumed.set()
        self._fault_dump.end()  # From now on, nobody would notice the script take its descriptor.

    def _answer(self, question: bytes) -> dict[str, object]:
        inspector, raised = self._inspector, self._raised
        if question in (INSIGHT, INSIGHT_WITH_TRAFFIC):
            return self._insight(question)
        if question == PULSE:
            answer: dict[str, object] = {"batches": inspector.batches[0]}
            self._traffic.lapse()
        else:
            answer = {"stack": inspector.stack(), "position": inspector.position()}
            answer |= {"has_torch": "torch" in sys.modules, "has_stepped": bool(raised.last_step)}
            answer |= inspector.handler()
            with suppress(Exception):
                answer["called_with"] = self._recorder.ranks_in(inspector.given_group())
            with suppress(Exception):
                if (error := raised.uncaught()) is not None:  # Its excepthook is running.
                    answer["handling"] = raised.describe(error)
                elif (error := raised.being_handled()) is not None:
                    answer["handling"] = raised.describe(error, live=True)
        try:
            if question == PULSE:
                answer |= self._recorder.progress()
            elif question != STACK:
                answer["history"] = self._recorder.history(question == HISTORY_WITH_LINES)
        except Exception as error:
            answer["blind"] = repr(error)
        return answer

    def _insight(self, question: bytes) -> dict[str, object]:
        """With no answer in it, all that the rank does counts as its own work."""
        with suppress(Exception):
            answer: dict[str, object] = self._inspector.insight(self._awaited)
            if question == INSIGHT_WITH_TRAFFIC:
                answer["socket_bytes"] = self._traffic.keep_counting()
            return answer
        return {}

    def _last_report(self, error: BaseException | None) -> dict[str, object]:
        if error is None:
            return {"failing": False}
        return {
            "answer": self._answer(HISTORY_WITH_LINES),
            "crash": self._raised.describe(error),
            "failing": not self._raised.hook_may_have_exited(),
        }

    def _retire(self) -> None:
        """A thread that is inside torch when Python shuts down would abort the process."""
        if os.getpid() == self._pid:
            self._speaking.acquire(timeout=_ANSWER_PATIENCE)
            self._patience = 0
            with suppress(Exception):
                _let_gloo_finish()
                if (mpi := sys.modules.get("mpi4py.MPI")) and not mpi.Is_finalized():
                    self._send(finalizing=True)


def start_thread(work: Callable[[], None]) -> None:
    """One that `threading` does not list. It inherits a mask, so no signal ever lands in it."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        _thread.start_new_thread(work, ())
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def show_worker(connect: Callable[[], Link], inspector: Any) -> None:
    """In a data-loader worker: answer with its stack. A signal could interrupt its reads."""

    def answer() -> None:
        with suppress(Exception):
            link = connect()
            while True:
                with link.borrow() as questions:
                    if not questions.recv(64):
                        return
                with link.borrow() as answers:
                    answers.sendall(
                        f"{json.dumps(inspector.stack())}\n".encode(), socket.MSG_NOSIGNAL
                    )

    start_thread(answer)


def _identity(fd: int) -> tuple[int, int] | None:
    with suppress(OSError):
        status = os.fstat(fd)
        return status.st_dev, status.st_ino
    return None


def _let_gloo_finish() -> None:
    """Gloo's threads free a collective's tensors after the call has returned, and need the GIL."""
    deadline = time.monotonic() + _GLOO_PATIENCE
    threads = _gloo_threads()
    calm_looks = 0
    # One look can miss a thread that sleeps only until it gets the GIL.
    while threads and calm_looks < 3 and time.monotonic() < deadline:
        running = any(b") R " in _stat(thread) for thread in threads)
        calm_looks = 0 if running else calm_looks + 1
        time.sleep(0.001)


def _gloo_threads() -> list[str]:
    others = [thread for thread in os.listdir("/proc/self/task") if int(thread) != os.getpid()]
    if named := [thread for thread in others if b"(pt_gloo_runloop)" in _stat(thread)]:
        return named
    # torch 2.9 does not name them.
    dist = sys.modules.get("torch.distributed")
    return others if dist and dist.is_initialized() and "gloo" in dist.get_backend_config() else []


def _stat(thread: str) -> bytes:
    with suppress(OSError), open(f"/proc/self/task/{thread}/stat", "rb") as stat:
        return stat.read()
    return b""


def _leave_mpi_alone() -> None:
    """Let Open MPI's MPI_Finalize return at once. The other ranks may be waiting for this one."""
    if mpi := sys.modules.get("mpi4py.MPI"):
        import ctypes

        ctypes.c_bool.in_dll(ctypes.CDLL(mpi.__file__), "ompi_async_mpi_finalize").value = True
