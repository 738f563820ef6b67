"""Tells from a sampled stack what the thread was doing, and where."""

import re
from collections.abc import Callable, Sequence
from itertools import dropwhile

from trainlaunch.diagnose.evidence import calls_a_wait, synchronizes
from trainlaunch.diagnose.tracebacks import Frame, place, user_frames
from trainlaunch.diagnose.training import COMPUTE, INPUT, IO

# Beside the causes: it waits for other ranks, or is at a line that waits for its own GPU.
WAIT, SYNC = "wait", "sync"

_OURS = "/trainlaunch/probe/"
_LOADER = "/torch/utils/data/"
_WAITS_IN = (
    "/torch/distributed/distributed_c10d.py",
    "/torch/distributed/_functional_collectives.py",
    "/torch/nn/parallel/distributed.py",
    "/trainlaunch/probe/order_check.py",
)
_PASSES_ON = ("/torch/_ops.py", "/torch/futures/__init__.py")
_IO_CALL = re.compile(
    r"\b(open|p?read(lines?|into|_text|_bytes)?|p?write(lines|_text|_bytes)?|flush|f?sync|fdatasync"
    r"|recv(_into)?|send(all)?|print|listdir|scandir|stat|rename|unlink|remove)\("
)
_IO_MODULE = re.compile(
    r"/lib/python3[.\d]*/(socket|ssl|shutil|pathlib|tempfile|gzip|tarfile|zipfile|subprocess|glob"
    r"|logging|http|urllib|sqlite3)\b|-packages/(botocore|boto3|s3transfer|urllib3|fsspec)/"
    r"|/torch/serialization\.py|/numpy/lib/_?npyio"
)


def kind_of(stack: Sequence[Frame], source: Callable[[Frame], str]) -> str:
    """`source` gives a line's text."""
    if any(_LOADER in frame.file for frame in stack):
        return INPUT
    leaf = next((frame for frame in reversed(stack) if not frame.file.endswith(_PASSES_ON)), None)
    if not leaf:
        return COMPUTE
    line = source(leaf).partition("#")[0]
    if leaf.file.endswith(_WAITS_IN) or calls_a_wait([leaf], line):
        return WAIT
    own = user_frames(stack)
    libraries = stack[stack.index(own[-1]) + 1 :] if own else stack[-1:]
    if _IO_CALL.search(line) or any(_IO_MODULE.search(frame.file) for frame in libraries):
        return IO
    return SYNC if synchronizes(stack, line) else COMPUTE


def place_of(stack: Sequence[Frame], code: str) -> str:
    return place([frame for frame in stack if _OURS not in frame.file], code)


def fetching(worker: Sequence[Frame]) -> list[Frame]:
    """The part of a data-loader worker's stack in which it makes a batch. Empty if it is idle.

    A fork's stack begins with that of its parent, whose lines are not the worker's.
    """
    own = dropwhile(lambda frame: frame.function != "_worker_loop", worker)
    return list(dropwhile(lambda f: not (f.function == "fetch" and _LOADER in f.file), own))
