"""Reads a chain of exceptions: which one set it off, and how to say so in one headline."""

import re
import signal
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile, takewhile

from trainlaunch.diagnose.native import complaint_of, without_frames
from trainlaunch.diagnose.tracebacks import Crash, Frame, dumped_stack, last_traceback, user_frames

# JOINED: Finds the data-loader worker behind a rank's exception, which torch raises wherever it stands.
_DEATH = re.compile(
    r"DataLoader worker \(pid(?:\(s\))? (\d+)[\d, ]*\) (?:is killed by signal: ([^.]+)\.(.*)"
    r"|exited unexpectedly(?: with exit code (\d+))?)"
)
_SIGNALS = {signal.strsignal(number): number for number in signal.Signals}


@dataclass(frozen=True)
class DeadWorker:
    pid: int
    # The exit code, or minus the signal. None if nobody has told.
    status: int | None
    # faulthandler's dump, and the worker's own part of the stack in it.
    fault: str
    frames: tuple[Frame, ...]
    # What torch adds, as it does of shared memory after SIGBUS.
    hint: str


def find_dead_worker(
    crash: Crash, statuses: Mapping[int, int], faults: Mapping[int, str]
) -> DeadWorker | None:
    """`statuses` and `faults` are those of the rank's children, by pid."""
    of_torch = (link for link in links(crash) if not user_frames(link.frames[-1:]))
    if not (deaths := [found for link in of_torch if (found := _DEATH.match(link.message))]):
        return None
    pid, name, hint, code = deaths[-1].groups("")
    status = -_SIGNALS[name] if name in _SIGNALS else int(code) if code else statuses.get(int(pid))
    fault = faults.get(int(pid), "").partition("Extension modules:")[0]
    # A fork's stack begins with that of its parent.
    stack = dumped_stack(fault)
    own = tuple(dropwhile(lambda frame: frame.function != "_worker_loop", stack)) or stack
    return DeadWorker(int(pid), status, fault, own, hint.strip())


# What subprocess, torchrun and mp.spawn raise when a child has failed, and torchrun for a signal.
_ABOUT_A_CHILD = (
    "CalledProcessError",
    "ChildFailedError",
    "ProcessExitedException",
    "ProcessRaisedException",
    "SignalException",
)


def links(crash: Crash) -> Iterator[Crash]:
    """The last exception first, then the one that led to it, and so on."""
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
    """The exception that set the chain off: the last one, or what that was raised `from`.

    An error about a peer counts wherever it stands, unless it only cut short the handling of an
    exception of the script's own.
    """
    chain = list(links(crash))
    start = max((index for index, link in enumerate(chain) if complaint_of(link)), default=None)
    if start is not None and any(not (it.survived or it.hidden) for it in chain[start + 1 :][:1]):
        start += 1
    first, *earlier = chain[start:]
    return [first, *takewhile(lambda link: not (link.handler or link.hidden), earlier)][-1]


def about_a_child(crash: Crash) -> Crash | None:
    """The exception of its chain that only passes on the end of another process."""
    link: Crash | None = crash
    while link and (link is crash or not link.survived):
        if link.kind.endswith(_ABOUT_A_CHILD):
            return link
        link = link.origin
    return None


def being_handled(latest: Crash, stack: Sequence[Frame]) -> list[Crash]:
    """The exceptions whose blocks are still running, and that the script has not survived."""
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
    """The headline, and the frames that hold the line at fault."""
    last, *earlier = links(crash)
    first = trigger(crash)
    if complaint_of(last) and not complaint_of(first):  # Its clean-up met the peers that it failed.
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
