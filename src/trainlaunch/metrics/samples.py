"""Tells from a sampled stack what the thread was doing, and at which line of the script."""

import re
from collections.abc import Callable, Sequence
from itertools import dropwhile

from trainlaunch.diagnose.tracebacks import (
    Frame,
    calls_a_wait,
    is_wait,
    place,
    synchronizes,
    user_frames,
)
from trainlaunch.record.format import COMPUTE, INPUT, IO

# A sample is of kind INPUT, COMPUTE, IO, WAIT (for other ranks) or SYNC (with the rank's own GPU).
WAIT, SYNC = "wait", "sync"

_PROBE = "/trainlaunch/probe/"
_LOADER = "/torch/utils/data/"
# Frames in these files only pass a call on, so their caller says what the call is.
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


def classify(
    stack: Sequence[Frame], code: str, source: Callable[[Frame], str], *, in_worker: bool
) -> tuple[str, str]:
    """Give a sample's kind and place. `code` is the script's folder, and `source` reads a line."""
    if in_worker:
        stack = fetching(stack)
        kind = INPUT if stack else ""
    else:
        kind = _kind(stack, source)
    return kind, place([frame for frame in stack if _PROBE not in frame.file], code)


def fetching(worker: Sequence[Frame]) -> list[Frame]:
    """Give the frames in which a data-loader worker makes a batch, or none if it is idle.

    The stack of a forked worker begins with its parent's frames, which are skipped.
    """
    own = dropwhile(lambda frame: frame.function != "_worker_loop", worker)
    return list(dropwhile(lambda f: not (f.function == "fetch" and _LOADER in f.file), own))


def _kind(stack: Sequence[Frame], source: Callable[[Frame], str]) -> str:
    if any(_LOADER in frame.file for frame in stack):
        return INPUT
    leaf = next((frame for frame in reversed(stack) if not frame.file.endswith(_PASSES_ON)), None)
    if not leaf:
        return COMPUTE
    line = source(leaf).partition("#")[0]
    if is_wait(leaf) or calls_a_wait([leaf], line):
        return WAIT
    own = user_frames(stack)
    libraries = stack[stack.index(own[-1]) + 1 :] if own else stack[-1:]
    if _IO_CALL.search(line) or any(_IO_MODULE.search(frame.file) for frame in libraries):
        return IO
    return SYNC if synchronizes(stack, line) else COMPUTE
