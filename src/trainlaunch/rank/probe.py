"""Runs inside a rank's Python. It tells the supervisor how the rank failed, and where it stands.

It replaces no hook and wraps no function, so the script cannot tell. It is loaded by path, into
whichever Python the entry point starts: keep it to the standard library.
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
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType
from typing import Any

VARIABLE = "_TRAINLAUNCH_PROBE"
SITE = os.path.join(os.path.dirname(__file__), "site")
# Makes faulthandler dump every stack, even while the GIL is held.
STACK_SIGNAL = signal.SIGRTMAX - 3
_MESSAGE = 16_000
_TRACEBACK = 64_000
_FRAMES = 200
_GLOO_PATIENCE = 2
_MAIN_FRAMES = ("<module>", "_run_module_as_main")


def attach(order: str, load: Callable[[str], Any]) -> None:
    rank, address, *parts = order.split(" ")
    Probe(int(rank), address, load("inspector") if "inspector" in parts else None)
    if "order_check" in parts:
        load("order_check").attach()


class Probe:
    def __init__(self, rank: int, address: str, inspector: Any) -> None:
        self._pid = os.getpid()
        self._inspector = inspector
        self._link = _connect(address, f"{rank} reports")
        self._identity = os.fstat(self._link).st_ino
        self._speaking = threading.Lock()
        faults = _connect(address, f"{rank} faults")
        # What a forked child dumps would be taken for its parent's.
        os.register_at_fork(after_in_child=faulthandler.disable)
        if inspector:
            _linger_on_abort()
            faulthandler.register(STACK_SIGNAL, faults)
        faulthandler.enable(faults)
        # Unlike atexit, this runs before Python waits for other threads, which can be for ever.
        getattr(threading, "_register_atexit", atexit.register)(self._report_crash)
        atexit.register(self._retire)
        if inspector:
            # The thread inherits this mask, so the script's signals never land in it.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            _thread.start_new_thread(self._answer_questions, ())
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _socket(self) -> socket.socket:
        # The script may have closed our descriptor, and opened a file of its own under its number.
        if os.getpid() != self._pid or os.fstat(self._link).st_ino != self._identity:
            raise OSError("the link is gone")
        link = socket.socket(fileno=os.dup(self._link))
        link.settimeout(None)
        return link

    def _send(self, **message: object) -> None:
        with self._socket() as link:
            link.sendall(json.dumps(message).encode() + b"\n", socket.MSG_NOSIGNAL)

    def _answer_questions(self) -> None:
        with suppress(Exception):
            while True:
                link = self._socket()
                question = link.recv(1)
                link.close()
                if not question:
                    return
                with self._speaking:
                    self._send(**self._answer(question))

    def _answer(self, question: bytes) -> dict[str, object]:
        inspector = self._inspector
        asks_pulse = question == b"p"
        answer = inspector.pulse() if asks_pulse else {"stack": inspector.stack()}
        try:
            answer |= inspector.progress() if asks_pulse else inspector.history(question == b"l")
        except Exception as error:
            answer["blind"] = repr(error)
        return {"pulse" if asks_pulse else "snapshot": answer}

    def _report_crash(self) -> None:
        error = getattr(sys, "last_value", None)
        with suppress(Exception):
            if os.getpid() == self._pid and error is not None and _ended_the_script(error):
                with self._speaking:
                    last = self._answer(b"l") if self._inspector else {}
                    self._send(crash=_describe(error), **last)
                _leave_mpi_alone()

    def _retire(self) -> None:
        """A thread that is inside torch when Python shuts down would abort the process."""
        if os.getpid() == self._pid:
            self._speaking.acquire(timeout=5)
            with suppress(Exception):
                _let_gloo_finish()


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


def _connect(address: str, greeting: str) -> int:
    link = socket.socket(socket.AF_UNIX)
    link.connect(f"\0{address}")
    link.sendall(f"{greeting}\n".encode())
    return link.detach()


def _linger_on_abort() -> None:
    """Gloo aborts on a tensor of the wrong size, and NCCL on a timeout, taking the recorder along.

    With libc's `sleep` as the handler, the process waits for 6 s (SIGABRT's number). The supervisor
    sees faulthandler's dump, reads the recorder, and ends it.
    """
    if os.getsid(0) == os.getpid():
        import ctypes

        libc = ctypes.CDLL(None)
        libc.signal(signal.SIGABRT, libc.sleep)
        os.register_at_fork(after_in_child=lambda: libc.signal(signal.SIGABRT, None))


def _ended_the_script(error: BaseException) -> bool:
    """Debuggers and test runners set `sys.last_value` too, for exceptions that they handled."""
    trace: TracebackType | None = getattr(sys, "last_traceback", None)
    if trace is None:
        return isinstance(error, SyntaxError)
    frame = trace.tb_frame
    outermost = frame.f_back is None or frame.f_back.f_code.co_filename.endswith("rank/forked.py")
    return outermost and frame.f_code.co_name in _MAIN_FRAMES


def _describe(error: BaseException) -> dict[str, object]:
    import traceback

    trace = error.__traceback__
    frames = [
        {"file": frame.f_code.co_filename, "line": line or 0, "function": frame.f_code.co_name}
        for frame, line in traceback.walk_tb(trace)
    ]
    try:
        message = str(error)
    except Exception:
        message = "(its message cannot be shown)"
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        frames.append({"file": error.filename, "line": error.lineno})
        message = error.msg
    text = "".join(traceback.format_exception(type(error), error, trace))
    return {
        "kind": type(error).__name__,
        "message": _shorten(message, _MESSAGE),
        "frames": frames[-_FRAMES:],
        "text": _shorten(text, _TRACEBACK),
    }


def _shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"
