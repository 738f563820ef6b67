"""Describes the exception that ended the script, or that its main thread is handling.

A helper that has raised loads this file, so it imports no library that is written in Python.
"""

from __future__ import annotations

import itertools
import os
import sys

from .isolation import is_installed, main_thread, wall_time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType, FrameType, TracebackType
    from typing import Any

# Our own exceptions carry further fields of their `Crash` in this attribute.
EVIDENCE = "_trainlaunch_evidence"

_MESSAGE = 16_000
_TRACEBACK = 64_000
_FRAMES = 200
# A long chain of causes is cut down to this many exceptions from each end.
_CHAIN_END = 4
_AS_MAIN = "trainlaunch/probe/as_main.py"
_LIBRARY = os.path.dirname(os.__file__)
_MAIN_FRAMES = ("<module>", "_run_module_as_main")
# In a rank that is being ended, we number each exception in this attribute, to tell a retry's
# exception from the one before. `id` would not do, as Python reuses ids too soon.
_SERIAL = "_trainlaunch_serial"

_serials = itertools.count(1)
# This list holds the time of the latest training step, if there has been one.
last_step: list[float] = []
# These stand for the exceptions that were being handled at that step. Holding the exceptions
# themselves would keep their tensors alive.
_survived: set[tuple[int, ...]] = set()
os.register_at_fork(after_in_child=last_step.clear)


def describe(error: BaseException, *, with_text: bool = True) -> dict[str, object]:
    """Give the fields of a `diagnose.tracebacks.Crash`. The supervisor fills in a missing text."""
    text = _shorten(_format(error), _TRACEBACK) if with_text else ""
    return {**_describe(error, is_live=False, may_call=True), "text": text}


def describe_unfinished(*, numbered: bool) -> dict[str, object] | None:
    """From our own thread, describe what the main thread or its excepthook is handling."""
    error = uncaught()
    if is_live := error is None:
        found: Any = sys._current_exceptions().get(main_thread[0])
        error = found[1] if isinstance(found, tuple) else found  # It is a tuple before 3.12.
    if error is None:
        return None
    if numbered:
        vars(_chain(error)[-1]).setdefault(_SERIAL, next(_serials))
    return _describe(error, is_live=is_live, may_call=False)


def frames_by_link(error: BaseException) -> list[tuple[BaseException, list[FrameType]]]:
    """Give each exception of the chain with its frames, the outermost first."""
    return [(link, [frame for frame, _ in _walk(link)]) for link in _chain(error)]


def describe_frame(code: CodeType, line: int | None) -> dict[str, object]:
    names = {"function": code.co_name, "qualified": getattr(code, "co_qualname", "")}
    return {"file": code.co_filename, "line": line or 0, **names}


def uncaught() -> BaseException | None:
    """Return the exception that ended the script, if any.

    Debuggers and test runners also set `sys.last_value`, so its traceback must begin at the top.
    """
    error: BaseException | None = getattr(sys, "last_value", None)
    trace: TracebackType | None = getattr(sys, "last_traceback", None)
    if trace is None:
        return error if isinstance(error, SyntaxError) else None
    frame = trace.tb_frame
    outermost = frame.f_back is None or frame.f_back.f_code.co_filename.endswith(_AS_MAIN)
    return error if outermost and frame.f_code.co_name in _MAIN_FRAMES else None


def hook_may_have_exited() -> bool:
    """Say whether the script's excepthook may have exited, and so have chosen the exit code.

    When the hook returns, Python deletes `__main__.__file__` (except under `-m`), so a `__file__`
    that is still there points to an exit. Later releases of 3.13 delete it after an exit too, so
    there we look for the names of exit functions in the hook's code.
    """
    hook: Any = sys.excepthook
    while getattr(hook, "__name__", "") == "_distributed_excepthook":  # torch wraps the hook.
        hook = hook.__closure__[hook.__code__.co_freevars.index("old_hook")].cell_contents
    names = getattr(getattr(hook, "__code__", None), "co_names", ())
    if sys.version_info >= (3, 13) and not {"exit", "quit", "SystemExit"}.isdisjoint(names):
        return True
    return hook is not sys.__excepthook__ and "__file__" in vars(sys.modules["__main__"])


def note_step() -> None:
    """Note a training step. A script that trains in an `except` block has survived its error."""
    last_step[:] = [wall_time()]
    _survived.clear()
    error = sys.exc_info()[1]
    while error is not None and _identity(error) not in _survived:
        _survived.add(_identity(error))
        error = error.__context__


def _identity(error: BaseException) -> tuple[int, ...]:
    places = ((id(frame.f_code), line) for frame, line in _walk(error)[-1:])
    return id(error), id(type(error)), *next(places, ())


def _describe(error: BaseException, *, is_live: bool, may_call: bool) -> dict[str, object]:
    """`is_live` says that `error` is still being handled. `may_call` lets its `__str__` run."""
    chain, described = _chain(error), []
    for later, one in zip([None, *chain], chain):  # noqa: B905 (A shell may start Python 3.9.)
        implicit = later is not None and later.__cause__ is None and not _group_members(later)
        handler = _except_block(one, later) if implicit or (is_live and later is None) else None
        hidden = implicit and later is not None and later.__suppress_context__
        described.append({**_describe_one(one, may_call), "handler": handler, "hidden": hidden})
    del described[_CHAIN_END:-_CHAIN_END]
    for outer, inner in zip(described, described[1:]):  # noqa: B905, RUF007
        outer["origin"] = inner
    described[0]["serial"] = vars(chain[-1]).get(_SERIAL, -1)
    return described[0]


def _chain(error: BaseException) -> list[BaseException]:
    chain = [error]
    while (origin := _cause(chain[-1])) is not None and not any(origin is e for e in chain):
        chain.append(origin)
    return chain


def _format(error: BaseException) -> str:
    # Importing `traceback` runs `eval`, which makes Python forget that it is to die of SIGINT.
    if type(error) is KeyboardInterrupt:
        return ""
    import traceback

    return "".join(traceback.format_exception(type(error), error, error.__traceback__))


def _cause(error: BaseException) -> BaseException | None:
    if members := _group_members(error):
        return members[0]
    return error.__context__ if error.__cause__ is None else error.__cause__


def _group_members(error: BaseException) -> tuple[BaseException, ...]:
    is_group = any(base.__name__ == "BaseExceptionGroup" for base in type(error).__mro__)
    return getattr(error, "exceptions", ()) if is_group else ()


def _except_block(error: BaseException, later: BaseException | None) -> dict[str, object] | None:
    """Describe where the block that caught `error` led to `later`, or else where it is now."""
    if error.__traceback__ is None:
        return None
    catcher = error.__traceback__.tb_frame
    lines = [line for frame, line in _walk(later) if frame is catcher]
    return describe_frame(catcher.f_code, lines[-1] if lines else catcher.f_lineno)


def _describe_one(error: BaseException, may_call: bool) -> dict[str, object]:
    frames = [describe_frame(frame.f_code, line) for frame, line in _walk(error)]
    try:
        message = str(error) if may_call or _has_plain_message(error) else _plain_arguments(error)
    except Exception:
        message = "(its message cannot be shown)"
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        frames.append({"file": error.filename, "line": error.lineno})
        message = error.msg
    return {
        "kind": type(error).__name__,
        "module": str(type(error).__module__),
        "survived": _identity(error) in _survived,
        "message": _shorten(message, _MESSAGE),
        "frames": frames[-_FRAMES:],
        "text": "",
        **vars(error).get(EVIDENCE, {}),
    }


def _has_plain_message(error: BaseException) -> bool:
    """Say whether `str(error)` runs none of the script's code."""
    module = getattr(type(error).__str__, "__module__", "builtins")
    file = getattr(sys.modules.get(module), "__file__", None) or _LIBRARY
    is_plain = all(type(it).__module__ == "builtins" for it in error.args)
    return module != "__main__" and is_installed(file) and is_plain


def _plain_arguments(error: BaseException) -> str:
    return ", ".join(str(it) for it in error.args if type(it) in (str, int, float))


def _walk(error: BaseException | None) -> list[tuple[FrameType, int]]:
    steps, trace = [], None if error is None else error.__traceback__
    while trace:
        steps.append((trace.tb_frame, trace.tb_lineno))
        trace = trace.tb_next
    return steps


def _shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"
