"""Reads Python's tracebacks and stack dumps, and finds the user's line in them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

_START = "Traceback (most recent call last):"
_RANK_PREFIX = re.compile(r"^\[rank\d+\]: ?", re.MULTILINE)
_FRAME = re.compile(r'\s*File "(.+)", line (\d+)(?:,? in (.+))?')
_EXCEPTION = re.compile(r"([A-Za-z_][\w.<>]*)(?:: ?(.*))?", re.DOTALL)
_LIBRARY = re.compile(r"-packages/|/lib/python3|^<|/trainlaunch/rank/")


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str = ""


@dataclass(frozen=True)
class Crash:
    kind: str
    message: str
    # Outermost first.
    frames: tuple[Frame, ...]
    text: str


def last_traceback(output: str) -> Crash | None:
    """Return the last exception in some output, looking through a nested torchrun's summary."""
    blocks = _RANK_PREFIX.sub("", output).split(_START)[1:]
    for block in reversed(blocks):
        lines = block.splitlines()[1:]
        depth = next((i for i, line in enumerate(lines) if line[:1].strip()), len(lines))
        raised = _EXCEPTION.fullmatch("\n".join(lines[depth:]).strip()) or _EXCEPTION.fullmatch(
            "".join(lines[depth : depth + 1])
        )
        if raised and not (raised[1].endswith("ChildFailedError") and block is not blocks[0]):
            return Crash(raised[1], raised[2] or "", _frames(lines[:depth]), _START + block)
    return None


def dumped_stack(dump: str, thread: str | None = "Current thread") -> tuple[Frame, ...]:
    """Read one thread of a faulthandler dump. Failing that one, the main thread, which is last."""
    threads = [block for block in dump.split("\n\n") if "most recent call first" in block]
    chosen = [block for block in threads if thread and thread in block] or threads
    return _frames(chosen[-1].splitlines())[::-1] if chosen else ()


def _frames(lines: Sequence[str]) -> tuple[Frame, ...]:
    found = filter(None, map(_FRAME.fullmatch, lines))
    return tuple(Frame(match[1], int(match[2]), match[3] or "") for match in found)


def user_frames(frames: Sequence[Frame]) -> list[Frame]:
    return [frame for frame in frames if not _LIBRARY.search(frame.file)]


def place(frames: Sequence[Frame], code: str) -> str:
    """Name the innermost line in the code folder, else outside libraries, else anywhere."""
    own = user_frames(frames)
    submitted = [frame for frame in own if frame.file.startswith(f"{code}/")]
    candidates = submitted or own or frames
    return describe(candidates[-1], code) if candidates else ""


def describe(frame: Frame, code: str) -> str:
    file = frame.file.removeprefix(f"{code}/").rpartition("-packages/")[2]
    file = re.sub(r".*/lib/python3[.\d]*/", "", file)
    return f"{file}:{frame.line}" + (f" in {frame.function}" if frame.function else "")
