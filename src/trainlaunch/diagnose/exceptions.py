"""Reads a chain of exceptions: which one set it off, and how to say so in one headline."""

import re
import signal
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile, takewhile

from trainlaunch.diagnose.native import complaint_of, without_frames
from trainlaunch.diagnose.tracebacks import Crash, Frame, dumped_stack, last_traceback, user_frames

# torch raises this in a rank, at whatever line it is, when one of its data-loader workers dies.
_DEATH = re.compile(
    r"DataLoader worker \(pid(?:\(s\))? (\d+)[\d, ]*\) (?:is killed by signal: ([^.]+)\.(.*)"
    r"|exited unexpectedly(?: with exit code (\d+))?)"
)
_SIGNALS = {signal.strsignal(number): number for number in signal.Signals}
# subprocess, torchrun and mp.spawn raise these when a child fails or torchrun gets a signal.
_ABOUT_A_CHILD = (
    "CalledProcessError",
    "ChildFailedError",
    "ProcessExitedException",
    "ProcessRaisedException",
    "SignalException",
)


@dataclass(frozen=True)
class DeadWorker:
    pid: int
    # The status is the exit code or minus the signal, and None if it is unknown.
    status: int | None
    # These are faulthandler's dump, and the worker's own frames from that dump.
    fault: str
    frames: tuple[Frame, ...]
    # torch may add a hint, such as the one about shared memory after SIGBUS.
    hint: str


def links(crash: Crash) -> Iterator[Crash]:
    """Yield the last exception, then the one that led to it, and so on."""
    link: Crash | None = crash
    while link:
        # A data loader and multiprocessing both quote their worker's traceback in their own.
        quoted = None if user_frames(link.frames[-1:]) else last_traceback(link.message)
        if quoted:
            link = replace(
                link,
                kind=quoted.kind,
                module="",
                message=quoted.message.removesuffix('"""').strip(),
                frames=(*link.frames, *quoted.frames),
                origin=quoted.origin or link.origin,
            )
        yield link
        link = link.origin


def trigger(crash: Crash) -> Crash:
    """Give the exception that set the chain off: the last one, or the one it was raised `from`.

    An error about a peer is the trigger wherever it stands in the chain, unless that error only
    interrupted the handling of one of the script's own exceptions.
    """
    chain = list(links(crash))
    start = max((index for index, link in enumerate(chain) if complaint_of(link)), default=None)
    if start is not None and any(not (it.survived or it.hidden) for it in chain[start + 1 :][:1]):
        start += 1
    first, *earlier = chain[start:]
    return [first, *takewhile(lambda link: not (link.handler or link.hidden), earlier)][-1]


def about_a_child(crash: Crash) -> Crash | None:
    """Find an exception in the chain that only reports the end of another process."""
    link: Crash | None = crash
    while link and (link is crash or not link.survived):
        if link.kind.endswith(_ABOUT_A_CHILD):
            return link
        link = link.origin
    return None


def being_handled(latest: Crash, stack: Sequence[Frame]) -> list[Crash]:
    """Give the exceptions whose handlers are still running, and have made no training step."""
    found = []
    link: Crash | None = latest
    while link:
        if (link is latest or link.handler in stack) and not link.survived:
            found.append(replace(link, text=latest.text))
        link = link.origin
    return found


def is_error(crash: Crash) -> bool:
    succeeds = crash.kind == "SystemExit" and crash.message in ("", "0", "None")
    return not succeeds and crash.kind != "GeneratorExit"


def summarize(crash: Crash) -> tuple[str, tuple[Frame, ...]]:
    """Give the headline, and the frames that hold the line at fault."""
    last, *earlier = links(crash)
    first = trigger(crash)
    if complaint_of(last) and not complaint_of(first):
        # The rank failed by itself, and lost its peers only while it was cleaning up.
        return name(first), first.frames
    shown = list(takewhile(lambda link: not link.hidden, earlier))
    if not shown:
        return name(last), last.frames
    root = shown[-1]
    top, newline, rest = name(last).partition("\n")
    cause = name(root).partition("\n")[0]
    if cause != top:
        top += f" ({'while handling' if root.handler else 'caused by'} {cause})"
    at_fault = first if user_frames(first.frames) and not complaint_of(first) else last
    return top + newline + rest, at_fault.frames


def name(crash: Crash) -> str:
    return f"{crash.kind}: {without_frames(crash.message)}".strip().removesuffix(":")


def find_dead_worker(
    crash: Crash, statuses: Mapping[int, int], faults: Mapping[int, str]
) -> DeadWorker | None:
    """Find the worker whose death raised `crash`. The mappings' keys are the children's pids."""
    of_torch = (link for link in links(crash) if not user_frames(link.frames[-1:]))
    if not (deaths := [found for link in of_torch if (found := _DEATH.match(link.message))]):
        return None
    pid, name, hint, code = deaths[-1].groups("")
    status = -_SIGNALS[name] if name in _SIGNALS else int(code) if code else statuses.get(int(pid))
    fault = faults.get(int(pid), "").partition("Extension modules:")[0]
    # The stack of a forked worker begins with its parent's frames.
    stack = dumped_stack(fault)
    own = tuple(dropwhile(lambda frame: frame.function != "_worker_loop", stack)) or stack
    return DeadWorker(int(pid), status, fault, own, hint.strip())
