"""Reads from the script's source which kind of block a line is in, and so what comes after it."""

import ast
import warnings
from dataclasses import replace
from enum import Enum, auto
from functools import lru_cache
from pathlib import Path

from trainlaunch.diagnose.evidence import Snapshot
from trainlaunch.diagnose.tracebacks import Crash, Frame, user_frames

_EXITS = ("exit", "_exit", "quit", "abort")


class Block(Enum):
    """The innermost `except` or `finally` around a line."""

    NONE = auto()
    FINALLY = auto()
    # An `except` that always ends in `raise`, or in an exit with an error.
    FAILING = auto()
    HANDLING = auto()
    UNREADABLE = auto()


def block_at(frame: Frame) -> Block:
    spans = _spans(frame.file)
    if spans is None:
        return Block.UNREADABLE
    around = [(first, kind) for first, last, kind in spans if first <= frame.line <= last]
    return max(around, key=lambda span: span[0])[1] if around else Block.NONE


def with_fates(crash: Crash) -> Crash:
    """Mark the exceptions of a chain that the script deals with, or may, for all that we know."""
    block = block_at(crash.handler) if crash.handler else Block.NONE
    swallowed = block in (Block.HANDLING, Block.UNREADABLE)
    return replace(crash, swallowed=swallowed, origin=crash.origin and with_fates(crash.origin))


def is_cleaning_up(snapshot: Snapshot) -> bool:
    if snapshot.in_handler or snapshot.unwinding:
        return True
    handlers = [snapshot.handling.handler] if snapshot.handling else []
    for frame in filter(None, (*user_frames(snapshot.stack), *handlers)):
        block = block_at(frame)
        trains = block is Block.HANDLING and snapshot.has_trained_in(frame)
        if (frame in handlers or block not in (Block.NONE, Block.UNREADABLE)) and not trains:
            return True
    return False


@lru_cache(maxsize=256)
def _spans(file: str) -> list[tuple[int, int, Block]] | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(Path(file).read_bytes())
    except (OSError, ValueError, SyntaxError, RecursionError):
        return None
    spans = []
    for node in ast.walk(tree):
        if isinstance(node, ast.ExceptHandler):
            kind = Block.FAILING if any(map(_fails, node.body)) else Block.HANDLING
            spans.append((node.lineno, node.end_lineno or 0, kind))
        elif body := getattr(node, "finalbody", None):
            spans.append((body[0].lineno, body[-1].end_lineno, Block.FINALLY))
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            # One that is defined in a block can be called from anywhere.
            spans.append((node.body[0].lineno, node.end_lineno or 0, Block.NONE))
    return spans


def _fails(statement: ast.stmt) -> bool:
    match statement:
        case ast.Raise():
            return True
        case ast.Expr(ast.Call(ast.Name(name) | ast.Attribute(attr=name), arguments)):
            succeeds = name != "abort" and all(ast.unparse(code) == "0" for code in arguments)
            return name in _EXITS and not succeeds
    return False
