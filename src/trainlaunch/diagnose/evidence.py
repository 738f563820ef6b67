"""What is known of where each rank stands: its stack and its last collectives."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from trainlaunch.diagnose.tracebacks import Crash, Frame, describe, place, user_frames

DEFAULT_GROUP = "0"
_STACK = 12
_ORDER_CHECK = "rank/order_check.py"
# As `rank.order_check` words it.
_REFUSAL = re.compile(r"check_order: .*? #(\d+) of group (\S+)\. .*? (\w+)\((.*)\) <(.*)>")


@dataclass(frozen=True)
class Recorded:
    """One entry of torch's flight recorder, as the probe sends it."""

    backend: str
    group: str
    number: int
    operation: str
    inputs: tuple[tuple[int, ...], ...] = ()
    outputs: tuple[tuple[int, ...], ...] = ()
    dtype: str = ""
    p2p: bool = False
    pending: bool = False
    frames: tuple[Frame, ...] = ()


@dataclass(frozen=True)
class Snapshot:
    """A probe's answer."""

    stack: tuple[Frame, ...] = ()
    calls: tuple[Recorded, ...] = ()
    reached: dict[str, int] = field(default_factory=dict)
    groups: tuple[str, ...] = ()


@dataclass(frozen=True)
class Call:
    # Back end and group, as "gloo 0". Each numbers its collectives by itself.
    stream: str
    number: int
    operation: str
    # "float[4, 2]"
    tensors: str = ""
    # What all ranks must agree on. Empty for a send or a receive.
    signature: str = ""
    pending: bool = False
    place: str = ""

    @property
    def group(self) -> str:
        return self.stream.partition(" ")[2]


@dataclass(frozen=True)
class RankState:
    rank: int
    host: str
    # "running", "stopped", "holds the GIL", "failed", "exited" or, without a probe, "unknown".
    state: str = "running"
    place: str = ""
    # Outermost first.
    stack: tuple[str, ...] = ()
    # The function of torch.distributed that its stack ends in, such as "init_process_group".
    inside: str = ""
    calls: tuple[Call, ...] = ()
    # The last number in each stream, and the groups that it belongs to.
    reached: dict[str, int] = field(default_factory=dict)
    groups: tuple[str, ...] = ()
    # Where its data-loader workers and other forked children are.
    workers: tuple[str, ...] = ()
    # The call at which check_order stopped it.
    refused: Call | None = None

    @property
    def awaited(self) -> Call | None:
        return next((call for call in self.calls if call.pending), None)


def rank_state(
    base: RankState,
    snapshot: Snapshot,
    crash: Crash | None,
    code: str,
    redact: Callable[[str], str],
) -> RankState:
    frames = crash.frames if crash else snapshot.stack
    # Under check_order, a rank can fail in the wait before its call, which is not recorded yet.
    before_call = bool(frames) and frames[-1].file.endswith(_ORDER_CHECK)
    frames = tuple(frame for frame in frames if not frame.file.endswith(_ORDER_CHECK))
    here = redact(place(frames, code))
    calls = [_call(recorded, code, here) for recorded in snapshot.calls]
    failed_in_call = base.state == "failed" and not before_call
    if failed_in_call and calls and not any(call.pending for call in calls):
        # The recorder counts a collective that failed as finished.
        calls[-1] = replace(calls[-1], pending=True, place=calls[-1].place or here)
    own = user_frames(frames)
    shown = [*own[-_STACK:], *([frames[-1]] if frames and frames[-1:] != tuple(own[-1:]) else [])]
    return replace(
        base,
        place=here,
        stack=tuple(redact(describe(frame, code)) for frame in shown),
        inside=_inside(frames),
        calls=tuple(calls),
        reached=snapshot.reached,
        groups=snapshot.groups,
        refused=_refused(crash.message, here) if crash else None,
    )


def _call(recorded: Recorded, code: str, here: str) -> Call:
    operation, dtype = recorded.operation, recorded.dtype.lower()
    if "all_to_all" in operation:  # Uneven splits are legal.
        signature = f"{operation} {dtype}"
    elif operation in ("gather", "scatter") or "coalesced" in operation:  # The root's differ.
        signature = operation
    else:
        # Ranks may view the same elements in other shapes, and gather pieces of unequal size.
        sizes = recorded.outputs if "gather" in operation else recorded.inputs
        signature = f"{operation} {dtype} {sum(map(math.prod, sizes))}"
    return Call(
        stream=f"{recorded.backend} {recorded.group}",
        number=recorded.number,
        operation=operation,
        tensors=dtype + " ".join(str(list(shape)) for shape in recorded.inputs[:3]),
        # Under TORCH_DISTRIBUTED_DEBUG=DETAIL, groups have no names to tell them apart.
        signature="" if recorded.p2p or not recorded.group else signature,
        pending=recorded.pending,
        place=place(recorded.frames, code) or (here if recorded.pending else ""),
    )


def _refused(message: str, here: str) -> Call | None:
    found = _REFUSAL.search(message)
    if not found:
        return None
    number, group, operation, tensors, signature = found.groups()
    return Call(f"checked {group}", int(number), operation, tensors, signature, True, here)


def _inside(frames: Sequence[Frame]) -> str:
    if not (frames and "torch/distributed/" in frames[-1].file):
        return ""
    public = (f.function for f in frames if f.file.endswith("distributed_c10d.py"))
    return next(public, frames[-1].function)
