"""The one reader of a process's own stacks."""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Iterator
from functools import partial
from itertools import accumulate, chain, repeat, starmap, takewhile
from operator import attrgetter
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

from .originals import get_ident, main_thread
from .own_faults import FOLDER

_FRAMES, _THREADS = 100, 16
# We stand between the script and torch under check_order, and around its data loaders.
_BETWEEN = (f"{FOLDER}/order_check.py", f"{FOLDER}/steps.py")
_PLACE = attrgetter("f_code", "f_lineno", "f_lasti")

# Innermost first: the code, the line and the instruction.
Stack = list[tuple[CodeType, int, int]]


def read(thread: int) -> Stack:
    """No bytecode runs while this holds a frame, so the script cannot leave that frame meanwhile.

    If it did, the frame's locals would be freed here, and their finalizers would run in our thread.
    """
    return list(map(_PLACE, _frames(thread)))


def main() -> dict[str, object]:
    """The main thread's stack, and a number that changes whenever that thread has moved."""
    stack = read(main_thread[0])
    position = hash(tuple((id(code), instruction) for code, _, instruction in stack))
    return {"stack": _described(stack), "position": position}


def modules() -> list[tuple[str, int]]:
    """The file and line of each module that the main thread is running, from the script inwards."""
    running = (it for it in reversed(read(main_thread[0])) if it[0].co_name == "<module>")
    return [(code.co_filename, line or 0) for code, line, _ in running]


def snapshot() -> dict[str, object]:
    """The other fields of a `diagnose.evidence.Snapshot` that come from stacks."""
    stack = read(main_thread[0])
    handler: Any = signal.getsignal(signal.SIGTERM)
    handler = handler.func if type(handler) is partial else handler
    code = (
        getattr(handler, "__code__", None) if type(handler) in (FunctionType, MethodType) else None
    )
    return {
        "threads": [_described(read(thread)) for thread in _awaited_threads(stack)],
        "handler_file": code.co_filename if code else "",
        "catches_sigint": signal.getsignal(signal.SIGINT) is not signal.default_int_handler,
        "in_handler": any(running is code for running, _, _ in stack),
    }


def argument(file: str, name: str) -> object:
    """A local of the library's function that the main thread is in, if that is in `file`."""
    stack = read(main_thread[0])
    if not (stack and stack[0][0].co_filename.endswith(file)):
        return None
    locals_: Iterator[dict[str, object]] = map(attrgetter("f_locals"), _frames(main_thread[0]))
    return next(locals_, {}).get(name)


def _frames(thread: int) -> Iterator[FrameType]:
    innermost = map(dict.get, starmap(sys._current_frames, [()]), [thread])
    links: Iterator[Any] = chain(innermost, repeat("f_back"))
    return takewhile(bool, accumulate(links, getattr))


def _awaited_threads(stack: Stack) -> list[int]:
    """The one that the main thread joins. If it waits for a queue or a future, all the others."""
    if not (stack and stack[0][0].co_filename == threading.__file__):
        return []
    if issubclass(type(joined := argument(threading.__file__, "self")), threading.Thread):
        return [vars(joined)["_ident"]]
    others = (
        it for it in list(vars(threading)["_active"]) if it not in (get_ident(), *main_thread)
    )
    return list(others)[-_THREADS:]


def _described(stack: Stack) -> list[dict[str, object]]:
    return [
        {
            "file": code.co_filename,
            "line": line or 0,
            "function": code.co_name,
            "qualified": getattr(code, "co_qualname", ""),
        }
        for code, line, _ in reversed(stack[:_FRAMES])
        if code.co_filename not in _BETWEEN
    ]
