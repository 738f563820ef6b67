"""The probe itself, which tells the supervisor how the script ends and answers its questions.

docs/frameworks.md lists all that the probe adds to a process, and what it never does.
"""

from __future__ import annotations

import atexit
import ctypes
import faulthandler
import os
import sys
import threading
from collections.abc import Callable

from . import exits, post_mortem, raised, recorder, threads
from .isolation import contained, now, sleep, wall_time
from .link import COUNTERS, HISTORY_WITH_LINES, HOLD, IMPORTS, RESUME, STACK, STACK_SIGNAL, Link
from .meter import Meter
from .threads import FOR_EVER, OwnThread, thread_status

_GLOO_PATIENCE = _RESUME_PATIENCE = _FLUSH_PATIENCE = 2.0
_POLL = 0.001


class _FirstToRun(list):  # type: ignore[type-arg]
    """Keeps our hook last in threading's shutdown list, which Python runs backwards."""

    def append(self, function: object) -> None:
        self.insert(-1, function)


class Probe:
    """Answers questions and takes samples. Only a script's probe also calls `follow_script`."""

    def __init__(self, link: Link, *, in_worker: bool = False, samples: bool = False) -> None:
        self.link = link
        self.meter = Meter(link)
        # This is called when the script has ended, and is told whether it has ended well.
        self.at_end: Callable[[bool], None] = lambda _: None
        self._pid = os.getpid()
        self._in_worker, self._samples = in_worker, samples
        self._batches = 0
        self._is_held = self._has_ended = False
        self._fault_dump = exits.FaultDump(link.fd)
        # The stacks of all threads would overflow the link.
        faulthandler.register(STACK_SIGNAL, link.fd, all_threads=False)
        self._thread = OwnThread(link.fd, self._work, 0 if samples else FOR_EVER)

    def follow_script(self, *, is_first: bool) -> None:
        """Hook the script's end. `is_first` says that there is no other Python above this one."""
        self._is_first = is_first
        with contained:
            exits.watch_exits(self.note_exit)
        # These functions run before Python waits for threads. Ours must precede those of thread
        # pools, which wait for the pools' work.
        earlier = vars(threading).get("_threading_atexits", [])
        vars(threading)["_threading_atexits"] = _FirstToRun([*earlier, self.report_end])
        atexit.register(self._shut_down)

    def tell(self, **message: object) -> None:
        self.link.send(message)

    def note_batch(self) -> None:
        self._batches += 1
        if self._batches == 1:
            self.tell(has_loader=True)

    def note_child(self, pid: int, status: int, command: str) -> None:
        """Report a child's end. Under HOLD, keep this process from reacting to a failed child.

        The process may be a launcher, which would kill its other ranks while they are saving.
        """
        self.tell(reaped=pid, status=status, command=command)
        if status:
            self._await_resume(FOR_EVER)

    def note_exit(self, error: SystemExit, is_immediate: bool) -> None:
        """Report that the script has asked to exit with an error."""
        if os.getpid() != self._pid:
            return
        progress = list(raised.last_step)
        with contained:
            # Leave out the last collective, which may be a barrier just before the exit.
            progress += recorder.collective_times()[-2:-1]
        self.tell(
            exit=post_mortem.examine(error),
            status=error.code & 0xFF if isinstance(error.code, int) else 1,
            at=now(),
            since_progress=wall_time() - max(progress, default=0),
        )
        if is_immediate:
            self.report_end()

    def report_end(self, error: BaseException | None = None) -> None:
        """Report at once that the script has ended, as its threads and exit functions may hang."""
        if os.getpid() != self._pid or self._has_ended:
            return
        self._has_ended = self._is_held = True
        with contained:
            error = raised.uncaught() if error is None else error
            self.meter.flush(_FLUSH_PATIENCE)
            self.at_end(error is None)
            if error is None:
                self.tell(failing=False)
            else:
                answer, crash = self._answer(HISTORY_WITH_LINES), post_mortem.examine(error)
                self.tell(answer=answer, crash=crash, failing=not raised.hook_may_have_exited())
                _unblock_mpi_finalize()
        # Give the supervisor time to read this, and to look at the ranks that a launcher may kill
        # when we exit.
        if error is not None or not self._is_first:
            self._await_resume(_RESUME_PATIENCE)
        self._is_held = False

    def _await_resume(self, patience: float) -> None:
        deadline = now() + patience
        while self._is_held and self._thread.is_running and now() < deadline:
            sleep(_POLL)

    def _shut_down(self) -> None:
        """Stop our thread, which would abort the process if it were inside torch at shutdown."""
        if os.getpid() == self._pid:
            self._thread.stop()
            with contained:
                self.meter.flush()
                _let_gloo_finish()
                if (mpi := sys.modules.get("mpi4py.MPI")) and not mpi.Is_finalized():
                    self.tell(finalizing=True)

    # The methods below run in our own thread, where no signal handler of the script's can raise.
    # Only `_answer` is also called from `report_end`.

    def _work(self, has_order: bool) -> float | None:
        """Do one turn of our thread. Return the seconds until the next, or None to end it."""
        try:
            if not has_order or self._handle(self.link.receive()):
                if self._samples or raised.last_step:
                    return self.meter.sample(in_worker=self._in_worker)
                return FOR_EVER
        except Exception as error:
            self.tell(fault=repr(error))
            return FOR_EVER
        self._fault_dump.end()  # The link has ended, and the script may reuse its descriptor.
        return None

    def _handle(self, order: bytes) -> bool:
        """Carry out a command. An empty one means that the link has ended, and gives False."""
        if order in (HOLD, RESUME):
            self._is_held = order == HOLD
        elif order == IMPORTS:
            has_stepped = bool(raised.last_step)
            self.tell(
                question=order.decode(), modules=threads.running_modules(), has_stepped=has_stepped
            )
        elif order:
            self.tell(question=order.decode(), answer=self._answer(order))
        return bool(order)

    def _answer(self, question: bytes) -> dict[str, object]:
        answer: dict[str, object] = threads.main_stack()
        if question == COUNTERS:
            answer["batches"] = self._batches
        else:
            answer |= threads.snapshot()
            answer |= {"has_torch": "torch" in sys.modules, "has_stepped": bool(raised.last_step)}
            with contained:
                group = threads.local_variable("/distributed_c10d.py", "group")
                answer["called_with"] = recorder.ranks_in(group)
            with contained:
                answer["handling"] = raised.describe_unfinished(numbered=question == STACK)
        try:
            if question == COUNTERS:
                answer |= recorder.progress()
            elif question != STACK:
                answer["history"] = recorder.history(question == HISTORY_WITH_LINES)
        except Exception as error:
            answer["blind"] = repr(error)
        return answer


def _let_gloo_finish() -> None:
    """Wait for Gloo's threads, which may still be freeing a finished collective's tensors.

    They need the GIL for that, and abort the process if Python is already shutting down.
    """
    deadline = now() + _GLOO_PATIENCE
    gloo_threads = _gloo_threads()
    idle_checks = 0
    # A single check can miss a thread that sleeps only until it gets the GIL.
    while gloo_threads and idle_checks < 3 and now() < deadline:
        running = any(b") R " in thread_status(thread) for thread in gloo_threads)
        idle_checks = 0 if running else idle_checks + 1
        sleep(_POLL)


def _gloo_threads() -> list[str]:
    others = [thread for thread in os.listdir("/proc/self/task") if int(thread) != os.getpid()]
    if named := [thread for thread in others if b"(pt_gloo_runloop)" in thread_status(thread)]:
        return named
    # torch 2.9 does not name Gloo's threads, so any thread may be one.
    dist = sys.modules.get("torch.distributed")
    return others if dist and dist.is_initialized() and "gloo" in dist.get_backend_config() else []


def _unblock_mpi_finalize() -> None:
    """Make Open MPI's MPI_Finalize return at once, as the other ranks may never reach it."""
    if mpi := sys.modules.get("mpi4py.MPI"):
        ctypes.c_bool.in_dll(ctypes.CDLL(mpi.__file__), "ompi_async_mpi_finalize").value = True
