"""Tells from a sampled stack what the training thread was doing."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trainlaunch.diagnose.tracebacks import Frame, place, user_frames
from trainlaunch.diagnose.training import COMPUTE, INPUT, IO

# Beside the causes: it waits for other ranks. And it is in a backward pass, where it computes
# and, under DistributedDataParallel, waits too.
WAIT, BACKWARD = "wait", "backward"

_OURS = "/inrank/"
_WAITS_IN = (
    "/torch/distributed/distributed_c10d.py",
    "/torch/distributed/_functional_collectives.py",
    "/torch/nn/parallel/distributed.py",
    "/inrank/order_check.py",
)
_BACKWARD_IN = ("/torch/autograd/graph.py", "/torch/autograd/__init__.py")
_PASSES_ON = ("/torch/_ops.py", "/torch/futures/__init__.py")
# A native call has no frame, so only its line tells what it is. The capitals are mpi4py's.
_WAITING_CALL = re.compile(
    r"\.(wait|wait_tensor[.\w]*|I?([Aa]llreduce|[Aa]llgatherv?|[Bb]cast|[Bb]arrier)|Wait\w*|Recv)\("
)
_IO_CALL = re.compile(
    r"\b(open|p?read(lines?|into|_text|_bytes)?|p?write(lines|_text|_bytes)?|flush|f?sync|fdatasync"
    r"|recv(_into)?|send(all)?|print|listdir|scandir|stat|rename|unlink|remove)\("
)
_IO_MODULE = re.compile(
    r"/lib/python3[.\d]*/(socket|ssl|shutil|pathlib|tempfile|gzip|tarfile|zipfile|subprocess|glob"
    r"|logging|http|urllib|sqlite3)\b|-packages/(botocore|boto3|s3transfer|urllib3|fsspec)/"
    r"|/torch/serialization\.py|/numpy/lib/_?npyio"
)
_LOADER = "/torch/utils/data/"
_GIVES_INPUT = re.compile(
    r"__next__|__getitem__"
    r"|_?(get|next|load|fetch|read)_\w*(batch(es)?|data)(_samples|_(on|from|for)_\w+)?"
)
_TAKES_FROM_A_THREAD = re.compile(r"/queues?\.py get$|/concurrent/futures/_base\.py result$")
_COMPILER = ("/torch/_dynamo/convert_frame.py", "/torch/_inductor/compile_fx.py")
_CHORE = re.compile(r"(?i)(^|_)(save|checkpoint|ckpt|snapshot|eval|valid|val(_|$)|test(_|$))")


@dataclass(frozen=True)
class Spot:
    kind: str
    place: str
    # The line of the training loop from which it was called.
    site: Frame | None = None
    # It saves, evaluates or compiles. And it waits for a data-loader worker.
    is_chore: bool = False
    awaits_worker: bool = False
    # It waits for input, though not in a DataLoader, which is timed exactly.
    is_other_input: bool = False


@dataclass(frozen=True)
class Stack:
    # Outermost first.
    frames: tuple[Frame, ...] = ()
    generators: frozenset[Frame] = frozenset()


def spot_of(stack: Stack, anchor: Stack, code: str, source: Callable[[Frame], str]) -> Spot:
    """`anchor` is the stack from which the step is counted, and `source` gives a line's text."""
    frames = stack.frames
    depth = next(
        (
            i
            for i, pair in enumerate(zip(frames, anchor.frames, strict=False))
            if pair[0] != pair[1]
        ),
        len(frames),
    )
    below = frames[depth + 1 :]
    theirs = [frame for frame in frames if _OURS not in frame.file]
    in_loader = [frame for frame in frames if _LOADER in frame.file]
    kind = INPUT if in_loader else _native_kind(frames, source)
    if kind in (COMPUTE, IO) and below and _gives_input(below[0], stack):
        kind = INPUT
    elif kind == COMPUTE and any(_IO_MODULE.search(frame.file) for frame in _last_calls(frames)):
        kind = IO
    return Spot(
        kind,
        place(theirs, code),
        site=frames[depth] if frames[depth:] else None,
        is_chore=any(map(_is_chore, below)),
        awaits_worker=bool(in_loader) and not is_fetching(frames),
        is_other_input=kind == INPUT and not in_loader,
    )


def is_fetching(frames: Sequence[Frame]) -> bool:
    return any(frame.function == "fetch" and _LOADER in frame.file for frame in frames)


def _native_kind(frames: Sequence[Frame], source: Callable[[Frame], str]) -> str:
    leaf = next((frame for frame in reversed(frames) if not frame.file.endswith(_PASSES_ON)), None)
    if not leaf:
        return COMPUTE
    if leaf.file.endswith(_BACKWARD_IN):
        return BACKWARD
    line = source(leaf).partition("#")[0]
    # `threading` and `subprocess` wait too, though not for ranks.
    is_standard = "/lib/python3" in leaf.file and "-packages/" not in leaf.file
    if leaf.file.endswith(_WAITS_IN) or (_WAITING_CALL.search(line) and not is_standard):
        return WAIT
    return IO if _IO_CALL.search(line) else COMPUTE


def _gives_input(called: Frame, stack: Stack) -> bool:
    """For what the training loop calls, where it has no DataLoader."""
    is_generator = called in stack.generators and not called.function.startswith("<")
    is_queue = bool(_TAKES_FROM_A_THREAD.search(f"{called.file} {called.function}"))
    is_named = bool(_GIVES_INPUT.fullmatch(called.function))
    return (is_generator or is_queue or is_named) and "/torch/" not in called.file


def _last_calls(frames: Sequence[Frame]) -> Sequence[Frame]:
    """Those in libraries, below the user's innermost line."""
    own = user_frames(frames)
    return frames[frames.index(own[-1]) + 1 :] if own else frames[-1:]


def _is_chore(frame: Frame) -> bool:
    # Activation checkpointing and Dynamo's `eval_frame` are parts of a step.
    is_torch = "/torch/" in frame.file and not frame.function.endswith("save")
    return frame.file.endswith(_COMPILER) or (bool(_CHORE.search(frame.function)) and not is_torch)
