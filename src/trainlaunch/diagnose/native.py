"""Tells the errors that a rank gets from its peers from those that are its own.

Only a transport's own messages are read. Nothing that the script wrote counts, whatever its words.
"""

import re
from enum import Enum

from trainlaunch.diagnose.tracebacks import Crash


class Complaint(Enum):
    """What a transport says about another rank."""

    MISMATCH = r"gloo::EnforceNotMet|op\.preamble\.length <= op\.nbytes"
    TIMEOUT = r"(?i)timed out|(operation|socket|wait|application) timeout|pass monitoredBarrier"
    LOST_PEER = (
        r"(?i)connection (was likely )?(closed|reset|refused)|broken pipe|remote process exit|"
        r"socket (unexpectedly )?closed|Read error|failed to recv|communicator was aborted|"
        r"ncclRemoteError|connectFullMesh failed|no route to host|received errors while waiting"
    )


# How the messages of each transport begin.
_OPENINGS = {
    "Gloo": r"\[(enforce fail at )?[^\] ]*gloo/[^\]]+\] |Gloo connectFullMesh failed",
    "torch's C++ log": r"\[[^\]]*(ProcessGroup(NCCL|Gloo)|TCPStore|socket)\.cpp[^\]]*\] ",
    "NCCL": r"NCCL (error in|communicator was aborted)",
    "an uncaught C++ exception": r"terminate called after throwing .* '(gloo::|c10::Dist)",
    "an uncaught watchdog": r"\s*what\(\): +\[[^\]]*Rank \d+\] ",
    "torch's exceptions, printed": r"(torch\.distributed\.)?Dist(Backend|Network|Store)?Error: ",
    "Open MPI": r"\[[\w.:-]+\]\S* ?\S*(btl_tcp|PMIX|pmix)|MPI_ERR_",
    "XLA's coordinator": r"while calling /tensorflow\.CoordinationService/"
    r"|[EF]\d{4} .*(coordination_service\w*\.cc|client\.h):\d+\] |:UNKNOWN:Error received from",
}
_OPENING = re.compile(rf"(\[rank\d+\]: ?)?(RuntimeError: )?({'|'.join(_OPENINGS.values())})")
_TRANSPORT_TYPE = re.compile(
    r"(torch[\w.]*\.|)Dist(Backend|Network|Store)?Error|mpi4py\.MPI\.Exception"
)
_TRANSPORT_FILES = (
    "torch/distributed/distributed_c10d.py",
    "torch/distributed/rendezvous.py",
    "trainlaunch/inrank/order_check.py",
)
_WATCHDOG = re.compile(r"WorkNCCL\(SeqNum=\d+, OpType=_?(\w+)")


def complaint_in(message: str) -> Complaint | None:
    """For text whose origin is unknown, such as the last words of a process that aborted."""
    lines = message.splitlines()
    start = next((n for n, line in enumerate(lines) if _OPENING.match(line)), len(lines))
    return _classify("\n".join(lines[start:]))


def complaint_of(crash: Crash) -> Complaint | None:
    if crash.refusal:
        return Complaint.MISMATCH
    name = f"{crash.module}.{crash.kind}" if crash.module else crash.kind
    plain = name in ("RuntimeError", "builtins.RuntimeError")
    in_transport = any(frame.file.endswith(_TRANSPORT_FILES) for frame in crash.frames[-1:])
    # Native code has no frame: the error of `work.wait()` seems to come from the script's line.
    native = plain and (in_transport or _OPENING.match(crash.message))
    return _classify(crash.message) if native or _TRANSPORT_TYPE.fullmatch(name) else None


def timed_out_operation(message: str) -> str:
    """The collective for which NCCL's watchdog aborted a rank."""
    return "".join(_WATCHDOG.findall(message)[:1]).lower()


def _classify(message: str) -> Complaint | None:
    return next((kind for kind in Complaint if re.search(kind.value, message)), None)
