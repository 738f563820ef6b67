"""Runs inside a rank's Python. It tells the supervisor what happens, and where the rank stands.

docs/probe.md lists all that it adds to a process, and what it never does. It goes into whichever
Python the script starts, from 3.9 on: keep this folder to the standard library.
"""

from __future__ import annotations

import atexit
import ctypes
import faulthandler
import os
import sys
import threading

from . import exits, raised, recorder, threads
from .isolation import contained, now, sleep, wall_time
from .link import COUNTERS, HISTORY_WITH_LINES, HOLD, IMPORTS, RESUME, STACK, STACK_SIGNAL, Link
from .meter import Meter
from .threads import FOR_EVER, OwnThread, thread_status

_GLOO_PATIENCE = _RESUME_PATIENCE = _FLUSH_PATIENCE = 2.0
_POLL = 0.001


class _FirstToRun(list):  # type: ignore[type-arg]
    """For exit functions, which run from last to first. Ours stays last."""

    def append(self, function: object) -> None:
        self.insert(-1, function)


class Probe:
    """Answers questions and takes samples. A data-loader worker's does no more."""

    def __init__(self, link: Link, *, in_worker: bool = False, samples: bool = False) -> None:
        self.link = link
        self.meter = Meter(link)
        self._pid = os.getpid()
        self._in_worker, self._samples = in_worker, samples
        self._batches = 0
        self._is_held = self._has_ended = False
        self._fault_dump = exits.FaultDump(link.fd)
        # The stacks of all threads would overflow the link.
        faulthandler.register(STACK_SIGNAL, link.fd, all_threads=False)
        self._thread = OwnThread(link.fd, self._work, 0 if samples else FOR_EVER)

    def follow_script(self, *, is_first: bool) -> None:
        """Report how the script ends. No Python stands between the first and its keeper."""
        self._is_first = is_first
        with contained:
            exits.watch_exits(self.note_exit)
        # These run before Python waits for threads. Those of thread pools wait for their work.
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
        """A launcher kills its other ranks when one has failed. Under HOLD they may be saving."""
        self.tell(reaped=pid, status=status, command=command)
        if status:
            self._await_resume(FOR_EVER)

    def note_exit(self, error: SystemExit, is_immediate: bool) -> None:
        """The script has asked to exit with an error."""
        if os.getpid() != self._pid:
            return
        progress = list(raised.last_step)
        with contained:
            # The very last one may be a barrier between the script's message and its exit.
            progress += recorder.collective_times()[-2:-1]
        self.tell(
            exit=raised.describe(error),
            status=error.code & 0xFF if isinstance(error.code, int) else 1,
            at=now(),
            since_progress=wall_time() - max(progress, default=0),
        )
        if is_immediate:
            self.report_end()

    def report_end(self, error: BaseException | None = None) -> None:
        """The script has ended. Its threads and exit functions may take long, or for ever."""
        if os.getpid() != self._pid or self._has_ended:
            return
        self._has_ended = self._is_held = True
        with contained:
            error = raised.uncaught() if error is None else error
            self.meter.flush(_FLUSH_PATIENCE)
            if error is None:
                self.tell(failing=False)
            else:
                answer, crash = self._answer(HISTORY_WITH_LINES), raised.describe(error)
                self.tell(answer=answer, crash=crash, failing=not raised.hook_may_have_exited())
                _unblock_mpi_finalize()
        # The supervisor takes our last words, and looks at the ranks that our exit may get killed.
        if error is not None or not self._is_first:
            self._await_resume(_RESUME_PATIENCE)
        self._is_held = False

    def _await_resume(self, patience: float) -> None:
        deadline = now() + patience
        while self._is_held and self._thread.is_running and now() < deadline:
            sleep(_POLL)

    def _shut_down(self) -> None:
        """A thread that is inside torch when Python shuts down would abort the process."""
        if os.getpid() == self._pid:
            self._thread.stop()
            with contained:
                self.meter.flush()
                _let_gloo_finish()
                if (mpi := sys.modules.get("mpi4py.MPI")) and not mpi.Is_finalized():
                    self.tell(finalizing=True)

    # The rest runs in our own thread, where no handler of the script's can raise.

    def _work(self, has_order: bool) -> float | None:
        try:
            if not has_order or self._handle(self.link.receive()):
                if self._samples or raised.last_step:
                    return self.meter.sample(in_worker=self._in_worker)
                return FOR_EVER
        except Exception as error:
            self.tell(fault=repr(error))
            return FOR_EVER
        self._fault_dump.end()  # From now on, nobody would notice the script take its descriptor.
        return None

    def _handle(self, order: bytes) -> bool:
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
    """Gloo's threads free a collective's tensors after the call has returned, and need the GIL."""
    deadline = now() + _GLOO_PATIENCE
    gloo_threads = _gloo_threads()
    idle_checks = 0
    # One look can miss a thread that sleeps only until it gets the GIL.
    while gloo_threads and idle_checks < 3 and now() < deadline:
        running = any(b") R " in thread_status(thread) for thread in gloo_threads)
        idle_checks = 0 if running else idle_checks + 1
        sleep(_POLL)


def _gloo_threads() -> list[str]:
    others = [thread for thread in os.listdir("/proc/self/task") if int(thread) != os.getpid()]
    if named := [thread for thread in others if b"(pt_gloo_runloop)" in thread_status(thread)]:
        return named
    # torch 2.9 does not name them.
    dist = sys.modules.get("torch.distributed")
    return others if dist and dist.is_initialized() and "gloo" in dist.get_backend_config() else []


def _unblock_mpi_finalize() -> None:
    """Let Open MPI's MPI_Finalize return at once. The other ranks may be waiting for this one."""
    if mpi := sys.modules.get("mpi4py.MPI"):
        ctypes.c_bool.in_dll(ctypes.CDLL(mpi.__file__), "ompi_async_mpi_finalize").value = True
