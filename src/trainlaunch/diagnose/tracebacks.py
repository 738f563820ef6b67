"""Reads Python's tracebacks and stack dumps.

For any stack, this file also says which line is the user's, and whether it waits for other ranks.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath

_START = "Traceback (most recent call last):"
_DURING = "During handling of the above exception, another exception occurred:"
_BECAUSE = "The above exception was the direct cause of the following exception:"
_LINK = re.compile(
    r"(?m)^(The above exception was the|During handling of the) .* exception.*:\s*\Z"
)
_MOST_BLOCKS = 16
RANK_PREFIX = re.compile(r"^\[rank\d+\]: ?", re.MULTILINE)
_FRAME = re.compile(r'\s*File "(.+)", line (\d+)(?:,? in (.+))?')
_EXCEPTION = re.compile(r"([A-Za-z_][\w.<>]*)(?:: ?(.*))?", re.DOTALL)
_LIBRARY = re.compile(
    r"-packages/|/lib/python3|^<|/trainlaunch/((probe|runners|stages|restart)/|start\.py)"
)

_FRAMEWORK = re.compile(
    r"-packages/(?:lightning|lightning_fabric|pytorch_lightning"
    r"|transformers|trl|accelerate|deepspeed)(/.+)"
)
_PLUMBING_FILE = re.compile(
    r"/(utils|utilities|comm|launchers?|commands|precision|profilers)/|/(call|launchers)\.py"
)
# These functions only pass a call on, or are collectives, which the message names anyway.
_PLUMBING_FUNCTION = re.compile(
    r"^<|^__(?!init__|iter__|next__)|^_?(inner|closure|call_event)$"
    r"|wrap|decorat|backward|barrier|broadcast|reduce|gather|wait_for_everyone"
)
_CALLBACK_FILE = re.compile(r"callback|/integrations/")

# This is the one list of the frames in which a rank waits for other ranks. The other files of
# torch.distributed are left out on purpose, as they also do work, such as writing checkpoints.
ORDER_CHECK = "trainlaunch/probe/order_check.py"
_C10D = "torch/distributed/distributed_c10d.py"
_WAITING_FILES = (
    _C10D,
    "torch/distributed/rendezvous.py",
    "torch/distributed/_functional_collectives.py",
    ORDER_CHECK,
)
# DDP calls its collectives from these functions directly, so no frame of those files shows.
_WAITING_IN_DDP = {
    "_verify_param_shape_across_processes": "DDP's constructor",
    "_sync_params_and_buffers": "DDP's broadcast",
    "_distributed_broadcast_coalesced": "DDP's broadcast",
}
# A native call has no frame, so only the text of its line shows it. The capitals are mpi4py's.
_WAITING_CALL = re.compile(
    r"\.(wait|wait_tensor[.\w]*|I?([Aa]llreduce|[Aa]llgatherv?|[Bb]cast|[Bb]arrier)|Wait\w*|Recv)\("
)
# Here the CPU waits for the GPU, and so for any collective that was issued earlier or by autograd.
_SYNCHRONIZING_FUNCTIONS = ("synchronize", "replay", "backward", "_engine_run_backward")
_SYNCHRONIZING_CALL = re.compile(r"\.(item|cpu|tolist|wait)\(\)")


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str = ""
    # Only the probe knows this "Class.method". Comparisons skip it, so that the probe's frames
    # equal those of the flight recorder.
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
    """The host or rank that a preflight test blames. Another rank may be the one that raises."""

    advice: str
    host: str
    rank: int | None = None
    # True if the message should show the output of the rank that raised.
    with_output: bool = False


@dataclass(frozen=True)
class Holder:
    """A variable of `function`, or an attribute below one, and the memory that it keeps alive."""

    name: str
    file: str
    function: str
    size: int
    # It has `count` tensors or arrays. Of its bytes, `in_graph` are saved for their backward pass.
    count: int
    in_graph: int = 0
    # It is a sum of this many numbers, whose graphs it keeps.
    terms: int = 0


@dataclass(frozen=True)
class Holdings:
    """The bytes that a rank held on the device where an allocation failed."""

    # `model` counts weights, gradients and optimizer state, and `variables` all other finds.
    model: int
    variables: int
    # These are the largest of the variables, and the sizes of the model's largest tensors.
    holders: tuple[Holder, ...] = ()
    weight_sizes: tuple[int, ...] = ()
    is_complete: bool = True
    # These two are about the CPU's memory. A `ulimit` of 0 means that there is none.
    resident: int = 0
    ulimit: int = 0


@dataclass(frozen=True)
class Crash:
    """An exception, as the probe reported it or as it was read from a traceback."""

    kind: str
    message: str
    # The outermost frame comes first.
    frames: tuple[Frame, ...]
    # This is the printed traceback of the whole chain of exceptions.
    text: str
    # This is the module of the exception's class. A parsed traceback has it in `kind` instead.
    module: str = ""
    # This is the exception's `__cause__` or `__context__`.
    origin: "Crash | None" = None
    # This is the line of the `except`, `finally` or `with` block that was handling the exception.
    # It is None if there was no such block, or if the block went on to `raise ... from`.
    handler: Frame | None = None
    # True if the script made training steps while it was handling this exception.
    survived: bool = False
    # True if a later `raise ... from None` hid this exception.
    hidden: bool = False
    # The probe numbers the chains that a rank handles, so that a new one can be recognized.
    serial: int = 0
    # Our own exceptions carry these, in the attribute that the probe calls EVIDENCE.
    refusal: Refusal | None = None
    finding: Blame | None = None
    # The probe adds these to the exception that ends a rank. Any of `paths` may name a file that
    # was being written, relative to `cwd`.
    holdings: Holdings | None = None
    paths: tuple[str, ...] = ()
    cwd: str = ""


def last_traceback(output: str) -> Crash | None:
    """Return the last exception in some output, looking through a nested torchrun's summary."""
    blocks = RANK_PREFIX.sub("", output).split(_START)[1:]
    crashes: list[Crash] = []
    origin = None
    for block in blocks[-_MOST_BLOCKS:]:
        own, *link = _LINK.split(block)
        crash = _parse(own, origin)
        origin = crash if link else None
        # A traceback does not show whether the script recovered from `origin`, so assume it did.
        if origin and link[0].startswith("During"):
            origin = replace(origin, handler=Frame("", 0), survived=True)
        if crash and not (crash.kind.endswith("ChildFailedError") and block is not blocks[0]):
            crashes.append(crash)
    return crashes[-1] if crashes else None


def with_text(crash: Crash, source: Callable[[Frame], str]) -> Crash:
    """Fill in the traceback as Python would print it, unless the probe has sent one."""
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
    """Read a thread from faulthandler's dump. The default is the main thread, which comes last."""
    threads = [block for block in dump.split("\n\n") if "most recent call first" in block]
    chosen = [block for block in threads if thread and thread in block] or threads
    return _frames(chosen[-1].splitlines())[::-1] if chosen else ()


def is_frame_line(line: str) -> bool:
    found = _FRAME.fullmatch(line := RANK_PREFIX.sub("", line))
    return bool(found and line.startswith("  ") and "://" not in found[1])


def is_library(file: str) -> bool:
    return bool(_LIBRARY.search(file))


def user_frames(frames: Sequence[Frame]) -> list[Frame]:
    return [frame for frame in frames if not is_library(frame.file)]


def place(frames: Sequence[Frame], code: str) -> str:
    """Name the innermost line in the code folder, else outside libraries, else anywhere.

    If that line calls a framework such as Lightning, also name what the framework was doing.
    """
    own = user_frames(frames)
    submitted = [frame for frame in own if frame.file.startswith(f"{code}/")]
    candidates = submitted or own or frames
    if not candidates:
        return ""
    line = candidates[-1]
    depth = max(index for index, frame in enumerate(frames) if frame is line)
    called_by_framework = _framework_function(frames[:depth])
    if not called_by_framework and (function := _framework_function(frames[depth + 1 :])):
        return f"{describe(replace(line, function=''), code)}, in {function}"
    return describe(line, code)


def describe(frame: Frame, code: str) -> str:
    file = frame.file.removeprefix(f"{code}/").rpartition("-packages/")[2]
    file = re.sub(r".*/lib/python3[.\d]*/", "", file)
    return f"{file}:{frame.line}" + (f" in {frame.function}" if frame.function else "")


def is_wait(frame: Frame) -> bool:
    """True if a stack that ends in this frame waits for other ranks."""
    return frame.file.endswith(_WAITING_FILES) or bool(_ddp_wait(frame))


def awaited_function(frames: Sequence[Frame]) -> str:
    """Name the function of torch.distributed in which a stack waits for other ranks, if any."""
    return distributed_function(frames) if frames and is_wait(frames[-1]) else ""


def distributed_function(frames: Sequence[Frame]) -> str:
    """Name the function of torch.distributed that a stack ends in, whether it waits or works."""
    if not frames:
        return ""
    if (in_ddp := _ddp_wait(frames[-1])) or "torch/distributed/" not in frames[-1].file:
        return in_ddp
    public = (frame.function for frame in frames if frame.file.endswith(_C10D))
    return next(public, frames[-1].function)


def calls_a_wait(frames: Sequence[Frame], source: str) -> bool:
    """True if the innermost line, whose text is `source`, waits for other ranks in native code."""
    file = frames[-1].file if frames else ""
    # `threading` and `subprocess` also call `.wait()`, for other things.
    is_standard = "/lib/python3" in file and "-packages/" not in file
    return not is_standard and bool(_WAITING_CALL.search(source.partition("#")[0]))


def synchronizes(frames: Sequence[Frame], source: str) -> bool:
    """True if the innermost line, whose text is `source`, waits for the rank's own GPU."""
    in_torch = bool(frames) and "/torch/" in frames[-1].file
    if in_torch and frames[-1].function in _SYNCHRONIZING_FUNCTIONS:
        return True
    return bool(_SYNCHRONIZING_CALL.search(source))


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


def _frames(lines: Sequence[str]) -> tuple[Frame, ...]:
    found = filter(None, map(_FRAME.fullmatch, lines))
    return tuple(Frame(match[1], int(match[2]), match[3] or "") for match in found)


def _ddp_wait(frame: Frame) -> str:
    return _WAITING_IN_DDP.get(frame.function, "") if "/torch/" in frame.file else ""


def _framework_function(frames: Sequence[Frame]) -> str:
    """Name a callback's hook, else the innermost function that is not plumbing, else nothing."""
    working = [frame for frame in frames if _is_framework_work(frame)]
    if not working:
        return ""
    hooks = [f for f in working if f.function.startswith("on_") and _CALLBACK_FILE.search(f.file)]
    frame = (hooks or working)[-1]
    if "." in frame.qualified and "<" not in frame.qualified:
        return frame.qualified
    # The flight recorder and faulthandler give no class, so the module's name stands in for it.
    file = PurePath(frame.file)
    return f"{file.parent.name if file.stem == '__init__' else file.stem}.{frame.function}"


def _is_framework_work(frame: Frame) -> bool:
    inside = _FRAMEWORK.search(frame.file)
    if not (inside and frame.function):
        return False
    return not (_PLUMBING_FILE.search(inside[1]) or _PLUMBING_FUNCTION.search(frame.function))
