"""Reads Python's tracebacks and stack dumps, and finds the user's line in them."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import TYPE_CHECKING

_START = "Traceback (most recent call last):"
_DURING = "During handling of the above exception, another exception occurred:"
_BECAUSE = "The above exception was the direct cause of the following exception:"
_LINK = re.compile(
    r"(?m)^(The above exception was the|During handling of the) .* exception.*:\s*\Z"
)
_MOST_BLOCKS = 16
_RANK_PREFIX = re.compile(r"^\[rank\d+\]: ?", re.MULTILINE)
_FRAME = re.compile(r'\s*File "(.+)", line (\d+)(?:,? in (.+))?')
_EXCEPTION = re.compile(r"([A-Za-z_][\w.<>]*)(?:: ?(.*))?", re.DOTALL)
_LIBRARY = re.compile(
    r"-packages/|/lib/python3|^<|/trainlaunch/((probe|runners|stages|restart)/|start\.py)"
)


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str = ""
    # As "Class.method". Only the probe knows it, and its frames must equal the recorder's.
    qualified: str = field(default="", compare=False)


@dataclass(frozen=True)
class Refusal:
    """The collective at which `check_order` stopped a rank."""

    group: str
    number: int
    operation: str
    tensors: str
    signature: str


@dataclass(frozen=True)
class Blame:
    """Whom a check of ours blames, which need not be the rank that raises the fault."""

    advice: str
    host: str
    rank: int | None = None
    # The output of the rank that raised it is worth reading.
    with_output: bool = False


@dataclass(frozen=True)
class Crash:
    """An exception."""

    kind: str
    message: str
    # Outermost first.
    frames: tuple[Frame, ...]
    # The traceback of the whole chain.
    text: str
    # Of its class. Empty when it was read from a traceback, where `kind` has it.
    module: str = ""
    # The exception that led to this one.
    origin: "Crash | None" = None
    # The line of the `except`, `finally` or `with` block that was handling it. None if there was
    # none, or if the block went on to `raise ... from` it.
    handler: Frame | None = None
    # The script has made training steps while it handled this one.
    survived: bool = False
    # A later `raise ... from None` hid it.
    hidden: bool = False
    # Tells a chain that is being handled from the next one.
    serial: int = 0
    # What our own exceptions carry. See `probe.raised.EVIDENCE`.
    refusal: Refusal | None = None
    finding: Blame | None = None


def last_traceback(output: str) -> Crash | None:
    """Return the last exception in some output, looking through a nested torchrun's summary."""
    blocks = _RANK_PREFIX.sub("", output).split(_START)[1:]
    crashes: list[Crash] = []
    origin = None
    for block in blocks[-_MOST_BLOCKS:]:
        own, *link = _LINK.split(block)
        crash = _parse(own, origin)
        origin = crash if link else None
        # Python only says that it was being handled, so the script may have gone on from it.
        if origin and link[0].startswith("During"):
            origin = replace(origin, handler=Frame("", 0), survived=True)
        if crash and not (crash.kind.endswith("ChildFailedError") and block is not blocks[0]):
            crashes.append(crash)
    return crashes[-1] if crashes else None


def _parse(block: str, origin: Crash | None) -> Crash | None:
    lines = block.splitlines()[1:]
    depth = next((i for i, line in enumerate(lines) if line[:1].strip()), len(lines))
    raised = _EXCEPTION.fullmatch("\n".join(lines[depth:]).strip()) or _EXCEPTION.fullmatch(
        "".join(lines[depth : depth + 1])
    )
    if not raised:
        return None
    text = f"{origin.text if origin else ''}{_START}{block}"
    return Crash(raised[1], raised[2] or "", _frames(lines[:depth]), text, origin=origin)


def with_text(crash: Crash, source: Callable[[Frame], str]) -> Crash:
    """Write its traceback as Python would, unless the probe has sent one."""
    if crash.text or crash.kind == "KeyboardInterrupt":
        return crash
    lines = [_START] if crash.frames else []
    for frame in crash.frames:
        lines.append(
            f'  File "{frame.file}", line {frame.line}, in {frame.function}'.removesuffix(", in ")
        )
        lines += [f"    {text}"] if (text := source(frame).strip()) else []
    module = "" if crash.module in ("builtins", "__main__") else f"{crash.module}."
    lines.append(f"{module}{crash.kind}: {crash.message}".removesuffix(": "))
    if (origin := crash.origin) and not origin.hidden:
        link = _DURING if origin.handler else _BECAUSE
        lines.insert(0, f"{with_text(origin, source).text}\n{link}\n")
    return replace(crash, text="\n".join(lines) + "\n")


def dumped_stack(dump: str, thread: str | None = "Current thread") -> tuple[Frame, ...]:
    """Read one thread of a faulthandler dump. Failing that one, the main thread, which is last."""
    threads = [block for block in dump.split("\n\n") if "most recent call first" in block]
    chosen = [block for block in threads if thread and thread in block] or threads
    return _frames(chosen[-1].splitlines())[::-1] if chosen else ()


def _frames(lines: Sequence[str]) -> tuple[Frame, ...]:
    found = filter(None, map(_FRAME.fullmatch, lines))
    return tuple(Frame(match[1], int(match[2]), match[3] or "") for match in found)


def is_frame_line(line: str) -> bool:
    found = _FRAME.fullmatch(line := _RANK_PREFIX.sub("", line))
    return bool(found and line.startswith("  ") and "://" not in found[1])


def is_library(file: str) -> bool:
    return bool(_LIBRARY.search(file))


def user_frames(frames: Sequence[Frame]) -> list[Frame]:
    return [frame for frame in frames if not is_library(frame.file)]


def place(frames: Sequence[Frame], code: str) -> str:
    """Name the innermost line in the code folder, else outside libraries, else anywhere.

    Where that line hands over to a framework, name also what the framework was doing.
    """
    own = user_frames(frames)
    submitted = [frame for frame in own if frame.file.startswith(f"{code}/")]
    candidates = submitted or own or frames
    if not candidates:
        return ""
    line = candidates[-1]
    depth = max(index for index, frame in enumerate(frames) if frame is line)
    called_by_framework = telling_function(frames[:depth])
    if not called_by_framework and (function := telling_function(frames[depth + 1 :])):
        return f"{describe(replace(line, function=''), code)}, in {function}"
    return describe(line, code)


def describe(frame: Frame, code: str) -> str:
    file = frame.file.removeprefix(f"{code}/").rpartition("-packages/")[2]
    file = re.sub(r".*/lib/python3[.\d]*/", "", file)
    return f"{file}:{frame.line}" + (f" in {frame.function}" if frame.function else "")


# JOINED: Finds, among a training framework's frames, the function that says what it was doing.
if TYPE_CHECKING:
    pass

_FRAMEWORK = re.compile(
    r"-packages/(?:lightning|lightning_fabric|pytorch_lightning"
    r"|transformers|trl|accelerate|deepspeed)(/.+)"
)
_PLUMBING_FILE = re.compile(
    r"/(utils|utilities|comm|launchers?|commands|precision|profilers)/|/(call|launchers)\.py"
)
# What only passes a call on, and the collectives, which a reason names by itself.
_PLUMBING_FUNCTION = re.compile(
    r"^<|^__(?!init__|iter__|next__)|^_?(inner|closure|call_event)$"
    r"|wrap|decorat|backward|barrier|broadcast|reduce|gather|wait_for_everyone"
)
_CALLBACK_FILE = re.compile(r"callback|/integrations/")


def telling_function(frames: Sequence["Frame"]) -> str:
    """Name a callback's hook, else the innermost function that is not plumbing, else nothing."""
    telling = [frame for frame in frames if _tells(frame)]
    if not telling:
        return ""
    hooks = [f for f in telling if f.function.startswith("on_") and _CALLBACK_FILE.search(f.file)]
    frame = (hooks or telling)[-1]
    if "." in frame.qualified and "<" not in frame.qualified:
        return frame.qualified
    # The flight recorder and faulthandler know no classes, and the module says nearly as much.
    file = PurePath(frame.file)
    return f"{file.parent.name if file.stem == '__init__' else file.stem}.{frame.function}"


def _tells(frame: "Frame") -> bool:
    inside = _FRAMEWORK.search(frame.file)
    if not (inside and frame.function):
        return False
    return not (_PLUMBING_FILE.search(inside[1]) or _PLUMBING_FUNCTION.search(frame.function))
