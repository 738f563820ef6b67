"""Tells from a thread's stack and the script's source what it is waiting for."""

import ast
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import dropwhile

from trainlaunch.diagnose.activity import Stance
from trainlaunch.diagnose.tracebacks import Frame
from trainlaunch.monitor.source import line_at, lines_of

_RENDEZVOUS = ("torch/distributed/rendezvous.py", "/static_tcp_rendezvous.py")
_COLLECTIVES = re.compile(
    r"/torch/(distributed/(distributed_c10d|_functional_collectives|utils)|nn/parallel/distributed)"
    r"\.py$"
)
_PICKLING = ("_object_to_tensor", "_tensor_to_object")
# A native call has no frame, so only its line shows it.
_WORK_WAIT = re.compile(r"\.wait\(\)")
_SIMPLE_QUEUE_WAIT = re.compile(r"\.get\(\)")
_SLEEPS_IN = re.compile(r"/lib/python3[.\d]*/(threading|queue)\.py$")
_BACKWARD = "/torch/autograd/"
# Calls that show no headway. In all likelihood they reach only the clock, files and processes.
_SLEEPS = re.compile(r"sleep|pause|wait|time|monotonic|perf_counter|range")
_LOOKS = re.compile(r"exists|is_?(file|dir|set|alive|completed)|poll|join|Path")


def stance_of(stack: Sequence[Frame]) -> Stance:
    if not stack:
        return Stance.FREE
    leaf = stack[-1]
    if any(frame.file.endswith(_RENDEZVOUS) for frame in stack):
        return Stance.MEETS
    if _COLLECTIVES.search(leaf.file):
        return Stance.FREE if leaf.function in _PICKLING else Stance.AWAITS_RANKS
    if _BACKWARD in leaf.file or any(map(_polls_workers, stack)):
        return Stance.AWAITS_WORKERS
    caller = next(dropwhile(lambda f: _SLEEPS_IN.search(f.file), reversed(stack)), leaf)
    line = line_at(leaf) if caller is leaf else ""
    if _WORK_WAIT.search(line):
        return Stance.AWAITS_RANKS
    return Stance.LOOKS if _SIMPLE_QUEUE_WAIT.search(line) else _stance_in(_loop_around(caller))


def _polls_workers(frame: Frame) -> bool:
    call = f"{frame.file} {frame.function}"
    return call.endswith(("/utils/data/dataloader.py _try_get_data", "/subprocess.py _wait"))


def _loop_around(frame: Frame) -> ast.For | ast.While | None:
    """The innermost, in the line's own function."""
    blocks = _blocks("".join(lines_of(frame.file)))
    around = [it for it in blocks if it.lineno <= frame.line <= (it.end_lineno or 0)]
    return around[-1] if around and isinstance(around[-1], ast.For | ast.While) else None


@lru_cache(maxsize=32)
def _blocks(source: str) -> list[ast.stmt]:
    """Its loops and functions, the outer ones first."""
    with suppress(ValueError, SyntaxError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        kinds = ast.For, ast.While, ast.FunctionDef, ast.AsyncFunctionDef
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, kinds)]
    return []


def _stance_in(loop: ast.For | ast.While | None) -> Stance:
    nodes = list(ast.walk(loop)) if loop else []
    called = [node.func for node in nodes if isinstance(node, ast.Call)]
    names = [getattr(function, "attr", getattr(function, "id", "")) for function in called]
    # What it iterates over, and a yield, may run any code.
    iterates = isinstance(loop, ast.For) and not isinstance(loop.iter, ast.Call)
    yields = any(isinstance(node, ast.Yield | ast.YieldFrom | ast.Await) for node in nodes)
    looks = [name for name in names if not _SLEEPS.fullmatch(name)]
    if not names or iterates or yields or not all(map(_LOOKS.fullmatch, looks)):
        return Stance.FREE
    is_endless = isinstance(loop, ast.While) and isinstance(loop.test, ast.Constant)
    ends = any(isinstance(node, ast.Break | ast.Return | ast.Raise) for node in nodes)
    return Stance.IDLES if is_endless and not (ends or looks) else Stance.LOOKS
