"""Adds to the exception that ends a rank what only that rank can tell: its memory and its files."""

from __future__ import annotations

import os
import re
import resource
import sys
from collections.abc import Iterator
from io import BufferedRandom, BufferedWriter, FileIO, TextIOWrapper
from itertools import islice
from types import FrameType
from typing import cast

from . import holders, raised
from .isolation import contained

_ON_A_GPU = r"CUDA out of memory\. |CUDA error: (out of memory|CUBLAS_STATUS_ALLOC_FAILED)"
_ON_THE_CPU = r"DefaultCPUAllocator: can't allocate memory|std::bad_alloc"
_MOST_PATHS, _LONGEST_PATH = 200, 1000


def device_out_of_memory(kind: str, message: str) -> str:
    """If an exception is a failed allocation, name its device, like "cpu", "cuda" or "cuda:1"."""
    if re.search(_ON_A_GPU, message):
        return ":".join(["cuda", *re.findall(r"\bGPU (\d+)", message)[:1]])
    is_pythons = re.search(r"(^|Array|Arrow)MemoryError$", kind)
    return "cpu" if is_pythons or re.search(_ON_THE_CPU, message) else ""


def examine(error: BaseException) -> dict[str, object]:
    """Give the fields of a `diagnose.tracebacks.Crash`."""
    crash, chain = raised.describe(error), raised.frames_by_link(error)
    frames = [frame for _, own in chain for frame in own]
    with contained:
        crash["paths"] = list(islice(_paths([link for link, _ in chain], frames), _MOST_PATHS))
        crash["cwd"] = os.getcwd()
    with contained:
        messages = ((type(link).__name__, _text_of(link)) for link, _ in chain)
        device = next(filter(None, (device_out_of_memory(*it) for it in messages)), "")
        if device and "torch" in sys.modules:
            crash["holdings"] = holders.account(frames, device) | _own_memory()
    return crash


def _text_of(error: BaseException) -> str:
    return " ".join(it for it in error.args if type(it) is str)


def _own_memory() -> dict[str, object]:
    with FileIO("/proc/self/statm") as pages:
        resident = int(pages.read(256).split()[1]) * resource.getpagesize()
    limits = [resource.getrlimit(it)[0] for it in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return {"resident": resident, "ulimit": min((it for it in limits if it > 0), default=0)}


def _name_in(value: object) -> object:
    """A path object names a file, and so does a file object, even when it has been closed."""
    if type(value).__module__.startswith("pathlib"):
        return str(value)
    if any(type(value) is it for it in (TextIOWrapper, BufferedWriter, BufferedRandom, FileIO)):
        with contained:
            return cast(FileIO, value).name
    return value


def _paths(errors: list[BaseException], frames: list[FrameType]) -> Iterator[str]:
    """Give all that may name the file being written, the likeliest first.

    The supervisor finds out which of them do, as a look at a stalled disk would hang the rank.
    """
    values = [it for e in errors if isinstance(e, OSError) for it in (e.filename2, e.filename)]
    for frame in reversed(frames):
        values += frame.f_locals.values() if type(frame.f_locals).__module__ == "builtins" else ()
    for value in values:
        text = _name_in(value)
        if type(text) is str and 0 < len(text) < _LONGEST_PATH and text.isprintable():
            yield text
    for fd in os.listdir("/proc/self/fd"):
        with contained:
            if (path := os.readlink(f"/proc/self/fd/{fd}")).startswith("/"):
                yield path
