"""What is known of where each rank stands: its stack and its last collectives."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from trainlaunch.diagnose import exceptions
from trainlaunch.diagnose.cause import clip
from trainlaunch.diagnose.native import Complaint, complaint_in, complaint_of, timed_out_operation
from trainlaunch.diagnose.tracebacks import Crash, Frame, Refusal, describe, place, user_frames

DEFAULT_GROUP = "0"
_STACK = 12
_MESSAGE = 200
# Others in torch.distributed write checkpoints.
_WAITING_FILES = ("/distributed_c10d.py", "/rendezvous.py", "/_functional_collectives.py")
# DDP calls its collectives from these, past torch.distributed's own functions.
_WAITING_FUNCTIONS = {
    "_verify_param_shape_across_processes": "DDP's constructor",
    "_sync_params_and_buffers": "DDP's broadcast",
    "_distributed_broadcast_coalesced": "DDP's broadcast",
}
# Where a collective that was issued earlier, or by autograd, holds the CPU up.
_SYNCHRONIZING_FUNCTIONS = ("synchronize", "replay", "backward", "_engine_run_backward")
_SYNCHRONIZING_CALL = re.compile(r"\.(item|cpu|tolist|wait)\(\)")
# A native call has no frame, so only its line tells what it is. The capitals are mpi4py's.
_WAITING_CALL = re.compile(
    r"\.(wait|wait_tensor[.\w]*|I?([Aa]llreduce|[Aa]llgatherv?|[Bb]cast|[Bb]arrier)|Wait\w*|Recv)\("
)
_EAGER_SET_UP = ".eager_connect_single_device("
_ORDER_CHECK = "trainlaunch/probe/order_check.py"
_DIRECTIONS = {"send": "to", "recv": "from"}


@dataclass(frozen=True)
class Recorded:
    """One entry of torch's flight recorder, as the probe sends it."""

    backend: str
    group: str
    # The calls of a batch share theirs. 0 if it cannot be compared with other ranks'.
    number: int
    operation: str
    inputs: tuple[tuple[int, ...], ...] = ()
    outputs: tuple[tuple[int, ...], ...] = ()
    dtype: str = ""
    p2p: bool = False
    pending: bool = False
    frames: tuple[Frame, ...] = ()
    # The rank at the other end of a send or a receive.
    peer: int | None = None
    # It has not gone to the GPU: NCCL is still connecting, or a CUDA graph has captured it.
    unlaunched: bool = False


@dataclass(frozen=True)
class Counters:
    """A probe's cheap answer."""

    # It grows when a collective has finished.
    completed: int = 0
    # The back end of an unfinished collective.
    pending: str = ""
    batches: int = 0
    stack: tuple[Frame, ...] = ()
    position: int = 0


@dataclass(frozen=True)
class Snapshot:
    """A probe's answer."""

    stack: tuple[Frame, ...] = ()
    calls: tuple[Recorded, ...] = ()
    reached: dict[str, int] = field(default_factory=dict)
    groups: tuple[str, ...] = ()
    # The ranks in the group of its oldest unfinished call. Empty for the whole world.
    peers: tuple[int, ...] = ()
    # Likewise for the call that its stack ends in, which may not be recorded.
    called_with: tuple[int, ...] = ()
    # Of the threads that its main thread may be waiting for.
    threads: tuple[tuple[Frame, ...], ...] = ()
    # It changes whenever the main thread has moved.
    position: int = 0
    has_torch: bool = False
    has_stepped: bool = False
    # Where its handler of SIGTERM is defined, and whether the main thread is running it.
    handler_file: str = ""
    in_handler: bool = False
    # It has replaced the handler that raises KeyboardInterrupt.
    catches_sigint: bool = False
    # The exception that its main thread is handling.
    handling: Crash | None = None
    # Of its groups, and why none of their recorders can be read.
    backends: tuple[str, ...] = ()
    blind: str = ""
    # The text of its innermost line.
    source: str = ""

    @property
    def is_handling(self) -> bool:
        """It handles an exception, and has made no step since that was raised."""
        return bool(self.handling and exceptions.being_handled(self.handling, self.stack))

    @property
    def unwinding(self) -> Crash | None:
        """The error that it handles. What never reached the script's code is a library's affair."""
        handled = exceptions.being_handled(self.handling, self.stack) if self.handling else []
        errors = (
            link for link in handled if exceptions.is_error(link) and user_frames(link.frames)
        )
        return next((link for link in errors if not self.has_trained_in(link.handler)), None)

    def has_trained_in(self, block: Frame | None) -> bool:
        """Collectives have finished inside this block, as in `except NoCheckpoint: train()`."""
        return any(block in call.frames and not call.pending for call in self.calls)


@dataclass(frozen=True)
class Registration:
    """The place in a process group that a process has been given, has asked for, or has got."""

    rank: int
    size: int
    # Of the group's store, as "algo-1:7777". Empty if it is a file, or the script's own object.
    address: str = ""
    # "assigned" by its launcher, "waiting" in the rendezvous, or "joined".
    stage: str = "assigned"
    # Who chose the rank, where that is known: "torchrun", "DeepSpeed", "Lightning" or "mp.spawn".
    launcher: str = ""
    # It is torchrun's agent, which meets the other hosts' agents. `rank` and `size` count hosts.
    of_agent: bool = False


@dataclass(frozen=True)
class Call:
    # Back end and group, as "gloo 0". Each numbers its collectives by itself.
    stream: str
    number: int
    operation: str
    # "float[4, 2]"
    tensors: str = ""
    # What all ranks must agree on. Empty for a send or a receive, and where there is no number.
    signature: str = ""
    pending: bool = False
    place: str = ""
    # The rank at the other end of a send or a receive.
    peer: int | None = None

    @property
    def group(self) -> str:
        return self.stream.partition(" ")[2]

    @property
    def is_nccl(self) -> bool:
        return self.stream.startswith("nccl ")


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
    # The exception that it is cleaning up after, with its place.
    handling: str = ""
    # It died in a collective whose tensors were larger on another rank, and its recorder with it.
    overrun: bool = False
    claim: Registration | None = None
    # The ranks in the group of the call that it awaits. Empty for the whole world.
    peers: tuple[int, ...] = ()
    # It stands where a rank waits for others: in a collective, in `.item()` or in `backward()`.
    held_up: bool = False
    uses_nccl: bool = False
    # It is in a function of torch.distributed, and NCCL has yet to finish its first call.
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
    handling = _handling(crash or snapshot.handling, snapshot, code, redact)
    if not crash and (victim := snapshot.unwinding) and complaint_of(exceptions.trigger(victim)):
        crash = victim
    # A victim stands where it lost its peer, whatever it has done since.
    lost = [link for link in exceptions.links(crash) if complaint_of(link)][-1:] if crash else []
    crash = lost[0] if lost else crash
    frames = crash.frames if crash else snapshot.stack
    # Under check_order, a rank can fail in the wait before its call, which is not recorded yet.
    before_call = bool(frames) and frames[-1].file.endswith(_ORDER_CHECK)
    frames = tuple(frame for frame in frames if not frame.file.endswith(_ORDER_CHECK))
    here = place(frames, code)
    calls = [_call(_qualified(recorded, frames), code, here) for recorded in snapshot.calls]
    if lost and not before_call and calls and not any(call.pending for call in calls):
        # The recorder counts a collective that failed as finished.
        calls[-1] = replace(calls[-1], pending=True, place=calls[-1].place or here)
    inside = _inside(frames)
    if inside and not any(call.pending for call in calls):
        calls = _with_unlaunched(calls, snapshot.calls, here)
    is_eager = _EAGER_SET_UP in snapshot.source
    uses_nccl = is_eager or "nccl" in snapshot.backends
    # Any call that NCCL has finished, or that Gloo has not, says that it is busy with other things.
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
    """A rank that aborts takes its recorder along. Its last message may say where it waited."""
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


def synchronizes(frames: Sequence[Frame], source: str) -> bool:
    in_torch = bool(frames) and "/torch/" in frames[-1].file
    if in_torch and frames[-1].function in _SYNCHRONIZING_FUNCTIONS:
        return True
    return bool(_SYNCHRONIZING_CALL.search(source))


def calls_a_wait(frames: Sequence[Frame], source: str) -> bool:
    """Its line waits for other ranks. `threading` and `subprocess` wait for other things."""
    file = frames[-1].file if frames else ""
    is_standard = "/lib/python3" in file and "-packages/" not in file
    return not is_standard and bool(_WAITING_CALL.search(source.partition("#")[0]))


def _qualified(recorded: Recorded, stack: Sequence[Frame]) -> Recorded:
    """The recorder does not know the classes of methods, but the stack may."""
    known = {frame: frame for frame in stack}
    return replace(recorded, frames=tuple(known.get(frame, frame) for frame in recorded.frames))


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


def awaited_function(frames: Sequence[Frame]) -> str:
    """The function of torch.distributed in which a stack waits for other ranks, if any."""
    return _inside(frames) if frames and frames[-1].file.endswith(_WAITING_FILES) else _ddp(frames)


def _ddp(frames: Sequence[Frame]) -> str:
    in_torch = frames and "/torch/" in frames[-1].file
    return _WAITING_FUNCTIONS.get(frames[-1].function, "") if in_torch else ""


def _inside(frames: Sequence[Frame]) -> str:
    if _ddp(frames) or not (frames and "torch/distributed/" in frames[-1].file):
        return _ddp(frames)
    public = (f.function for f in frames if f.file.endswith("distributed_c10d.py"))
    return next(public, frames[-1].function)
