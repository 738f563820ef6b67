"""Turns a probe's snapshot into a `RankState`: where the rank stands, and its last collectives."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from trainlaunch.diagnose import exceptions
from trainlaunch.diagnose.cause import clip
from trainlaunch.diagnose.native import Complaint, complaint_in, complaint_of, timed_out_operation
from trainlaunch.diagnose.tracebacks import (
    ORDER_CHECK,
    Crash,
    Frame,
    Refusal,
    awaited_function,
    calls_a_wait,
    describe,
    distributed_function,
    place,
    synchronizes,
    user_frames,
)

DEFAULT_GROUP = "0"
_STACK = 12
_MESSAGE = 200
_EAGER_SET_UP = ".eager_connect_single_device("
_DIRECTIONS = {"send": "to", "recv": "from"}


@dataclass(frozen=True)
class Recorded:
    """One entry of torch's flight recorder, as the probe sends it."""

    backend: str
    group: str
    # The calls of a batch share one number. It is 0 if it cannot be compared between ranks.
    number: int
    operation: str
    inputs: tuple[tuple[int, ...], ...] = ()
    outputs: tuple[tuple[int, ...], ...] = ()
    dtype: str = ""
    p2p: bool = False
    pending: bool = False
    frames: tuple[Frame, ...] = ()
    # This is the rank at the other end of a send or a receive.
    peer: int | None = None
    # True if the call has not reached the GPU: NCCL is still connecting, or a graph captured it.
    unlaunched: bool = False


@dataclass(frozen=True)
class Counters:
    """What a probe can tell cheaply, so that a running rank can be asked for it."""

    # This number grows whenever a collective finishes.
    completed: int = 0
    # If a collective is unfinished, this names its back end.
    pending: str = ""
    batches: int = 0
    stack: tuple[Frame, ...] = ()
    position: int = 0


@dataclass(frozen=True)
class Snapshot:
    """All that a probe can tell about its process at one moment."""

    stack: tuple[Frame, ...] = ()
    calls: tuple[Recorded, ...] = ()
    reached: dict[str, int] = field(default_factory=dict)
    groups: tuple[str, ...] = ()
    # These list the group of the oldest unfinished call, and that of the call which the stack ends
    # in and which may not be recorded. An empty list stands for all ranks.
    peers: tuple[int, ...] = ()
    called_with: tuple[int, ...] = ()
    # These are the stacks of the threads that the main thread may be waiting for.
    threads: tuple[tuple[Frame, ...], ...] = ()
    # This number changes whenever the main thread moves.
    position: int = 0
    has_torch: bool = False
    has_stepped: bool = False
    # These say which file defines the SIGTERM handler, and whether the handler is running.
    handler_file: str = ""
    in_handler: bool = False
    # True if the script has replaced the handler that raises KeyboardInterrupt.
    catches_sigint: bool = False
    # The main thread is handling this exception.
    handling: Crash | None = None
    # The groups use these back ends. If no flight recorder can be read, `blind` says why.
    backends: tuple[str, ...] = ()
    blind: str = ""
    # This is the text of the stack's innermost line.
    source: str = ""

    @property
    def is_handling(self) -> bool:
        """True if the rank is handling an exception, and has made no step since it was raised."""
        return bool(self.handling and exceptions.being_handled(self.handling, self.stack))

    @property
    def unwinding(self) -> Crash | None:
        """The error that the rank is handling, unless that never reached the script's own code."""
        handled = exceptions.being_handled(self.handling, self.stack) if self.handling else []
        errors = (
            link for link in handled if exceptions.is_error(link) and user_frames(link.frames)
        )
        return next((link for link in errors if not self.has_trained_in(link.handler)), None)

    def has_trained_in(self, block: Frame | None) -> bool:
        """True if collectives have finished in this block, as in `except NoCheckpoint: train()`."""
        return any(block in call.frames and not call.pending for call in self.calls)


@dataclass(frozen=True)
class Registration:
    """The place in a process group that a process has been given, has asked for, or has got."""

    rank: int
    size: int
    # The group's store is at an address like "algo-1:7777". A file or a custom store has none.
    address: str = ""
    # A rank is first "assigned" by its launcher, then "waiting" in the rendezvous, then "joined".
    stage: str = "assigned"
    # If known, this says who chose the rank: "torchrun", "DeepSpeed", "Lightning" or "mp.spawn".
    launcher: str = ""
    # True for torchrun's agent, which meets the other agents. `rank` and `size` then count hosts.
    of_agent: bool = False


@dataclass(frozen=True)
class Call:
    """One collective, send or receive of one rank."""

    # A stream is a back end and a group, as in "gloo 0". Each stream numbers its own collectives.
    stream: str
    number: int
    operation: str
    # An example is "float[4, 2]".
    tensors: str = ""
    # All ranks must agree on the signature. Sends, receives and unnumbered calls have none.
    signature: str = ""
    pending: bool = False
    place: str = ""
    # This is the rank at the other end of a send or a receive.
    peer: int | None = None

    @property
    def group(self) -> str:
        return self.stream.partition(" ")[2]

    @property
    def is_nccl(self) -> bool:
        return self.stream.startswith("nccl ")


@dataclass(frozen=True)
class RankState:
    """Where one rank stands. The leader compares these to explain a hang."""

    rank: int
    host: str
    # A rank is "running", "stopped", "holds the GIL", "failed", "exited" or (no probe) "unknown".
    state: str = "running"
    place: str = ""
    # The outermost frame comes first.
    stack: tuple[str, ...] = ()
    # The stack ends in this function of torch.distributed, such as "init_process_group".
    inside: str = ""
    calls: tuple[Call, ...] = ()
    # The rank has reached this number in each stream, and belongs to these groups.
    reached: dict[str, int] = field(default_factory=dict)
    groups: tuple[str, ...] = ()
    # The rank's data-loader workers and other forked children are at these places.
    workers: tuple[str, ...] = ()
    # `check_order` stopped the rank at this call.
    refused: Call | None = None
    # This names the exception that the rank is cleaning up after, and its place.
    handling: str = ""
    # True if Gloo aborted the rank because a peer sent larger tensors. Its calls are then unknown.
    overrun: bool = False
    registration: Registration | None = None
    # These ranks form the group of the awaited call. An empty list stands for all ranks.
    peers: tuple[int, ...] = ()
    # True at a line where a rank waits for others: a collective, `.item()` or `backward()`.
    held_up: bool = False
    uses_nccl: bool = False
    # True if the rank waits in torch.distributed, and NCCL has yet to finish its first call.
    connects: bool = False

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
    """Fill `base` in from a snapshot, and from the exception that ended the rank, if one did."""
    handling = _handling(crash or snapshot.handling, snapshot, code, redact)
    if not crash and (handled := snapshot.unwinding) and complaint_of(exceptions.trigger(handled)):
        crash = handled
    # A rank that lost a peer is shown where that happened, whatever the rank has done since.
    lost = [link for link in exceptions.links(crash) if complaint_of(link)][-1:] if crash else []
    crash = lost[0] if lost else crash
    frames = crash.frames if crash else snapshot.stack
    # Under check_order, a rank can fail in the wait before its call, which is not recorded yet.
    before_call = bool(frames) and frames[-1].file.endswith(ORDER_CHECK)
    frames = tuple(frame for frame in frames if not frame.file.endswith(ORDER_CHECK))
    here = place(frames, code)
    calls = [_call(_qualified(recorded, frames), code, here) for recorded in snapshot.calls]
    if lost and not before_call and calls and not any(call.pending for call in calls):
        # The recorder counts a collective that failed as finished.
        calls[-1] = replace(calls[-1], pending=True, place=calls[-1].place or here)
    inside = distributed_function(frames)
    if inside and not any(call.pending for call in calls):
        calls = _with_unlaunched(calls, snapshot.calls, here)
    is_eager = _EAGER_SET_UP in snapshot.source
    uses_nccl = is_eager or "nccl" in snapshot.backends
    # The rank is not waiting for NCCL to connect if NCCL has finished a call, or Gloo has one open.
    is_first = not snapshot.blind and all(call.is_nccl == call.pending for call in calls)
    waits = bool(awaited_function(frames))
    own, source = user_frames(frames), "" if crash else snapshot.source
    shown = [*own[-_STACK:], *([frames[-1]] if frames and frames[-1:] != tuple(own[-1:]) else [])]
    return replace(
        base,
        place=here,
        stack=tuple(describe(frame, code) for frame in shown),
        inside=inside,
        calls=tuple(calls),
        reached=snapshot.reached,
        groups=snapshot.groups,
        refused=_refused(crash.refusal, here) if crash and crash.refusal else None,
        handling=handling,
        peers=snapshot.peers,
        held_up=waits or synchronizes(frames, source) or calls_a_wait(frames, source),
        uses_nccl=uses_nccl,
        connects=is_eager or (uses_nccl and waits and is_first),
    )


def aborted_state(state: RankState, dying_words: str) -> RankState:
    """An aborted rank's flight recorder is gone, but its last message may say where it waited."""
    if operation := timed_out_operation(dying_words):
        return replace(state, inside=state.inside or operation)
    return replace(state, overrun=complaint_in(dying_words) is Complaint.MISMATCH)


def _handling(
    crash: Crash | None, snapshot: Snapshot, code: str, redact: Callable[[str], str]
) -> str:
    own = [link for link in exceptions.links(crash) if not complaint_of(link)] if crash else []
    for link in own:
        if link.handler and not (link.survived or snapshot.has_trained_in(link.handler)):
            message = clip(redact(exceptions.name(link)).partition("\n")[0], _MESSAGE)
            return f"{message} ({place(link.frames, code)})"
    return ""


def _with_unlaunched(calls: list[Call], recorded: Sequence[Recorded], here: str) -> list[Call]:
    """A rank that is still inside its last call waits there for NCCL to connect."""
    return [
        replace(call, pending=True, place=call.place or here)
        if entry.unlaunched and (call.stream, call.number) == (calls[-1].stream, calls[-1].number)
        else call
        for call, entry in zip(calls, recorded, strict=True)
    ]


def _qualified(recorded: Recorded, stack: Sequence[Frame]) -> Recorded:
    """The recorder does not know the classes of methods, but the stack may."""
    known = {frame: frame for frame in stack}
    return replace(recorded, frames=tuple(known.get(frame, frame) for frame in recorded.frames))


def _call(recorded: Recorded, code: str, here: str) -> Call:
    operation, dtype = recorded.operation, recorded.dtype.lower()
    if "all_to_all" in operation:  # Uneven splits are legal.
        signature = f"{operation} {dtype}"
    elif operation in ("gather", "scatter") or "coalesced" in operation:
        # The root's tensors differ from those of the other ranks.
        signature = operation
    else:
        # Ranks may view the same elements in other shapes, and gather pieces of unequal size.
        sizes = recorded.outputs if "gather" in operation else recorded.inputs
        signature = f"{operation} {dtype} {sum(map(math.prod, sizes))}"
    if recorded.peer is not None:
        operation = f"{operation} {_DIRECTIONS[operation]} rank {recorded.peer}"
    return Call(
        stream=f"{recorded.backend} {recorded.group}",
        number=recorded.number,
        operation=operation,
        tensors=dtype + " ".join(str(list(shape)) for shape in recorded.inputs[:3]),
        # Under TORCH_DISTRIBUTED_DEBUG=DETAIL, groups have no names to tell them apart.
        signature=signature if recorded.group and recorded.number and not recorded.p2p else "",
        pending=recorded.pending,
        place=place(recorded.frames, code) or (here if recorded.pending else ""),
        peer=recorded.peer,
    )


def _refused(call: Refusal, here: str) -> Call:
    stream = f"checked {call.group}"
    return Call(stream, call.number, call.operation, call.tensors, call.signature, True, here)
