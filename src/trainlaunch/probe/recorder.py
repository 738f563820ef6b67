"""Reads torch's flight recorders. All that we know about them is in this file.

It never imports torch, and only looks at what the script has loaded. The recorders' names are
private to torch, so anything here may raise, and the probe then goes on without them. Under a torch
older than 2.9 nothing is read, and the answer's `blind` field says so.

A dump has a status for each group, which is cheap to get: the numbers of the last call that was
enqueued and of the last that finished. It also has an entry for each recent call, which is slow to
get. NCCL's entries are read only to explain a stall or a failure.

Gloo retires an entry when its call has ended, even in an error. It records no sends or receives.

NCCL records a call when the CPU issues it, often long before the GPU gets there. It then hands the
call to its watchdog, which writes the status and retires the entry when the GPU is done.
- A call is not handed over while NCCL connects to its peers, nor if a CUDA graph captures it. Most
  captured calls have no entry, and a graph's replay never has one.
- Sends and receives have numbers of their own, but share the status. They finish in any order.
- The parts of a coalesced call are never retired. A closing entry without tensors follows them.
  After sends and receives, that entry looks like a collective with the last real one's number.
- The dump asks a CUDA event for each entry's `state`. An event that is not yet in use answers
  "completed". Asking can spoil a graph's capture, and can crash if the call has freed its event.

No other back end (XLA, Neuron, MPI, SMDDP) has a recorder that we know of.
"""

from __future__ import annotations

import json
import os
import pickle
import re
import sys
from typing import Any

from .isolation import allocate_lock, get_ident

# These set how many entries torch keeps. The first wins, and the second is deprecated.
SIZE_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_BLOCKING_VARIABLES = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
# These functions of torch's give a recorder's dump as a pickle. Each has a twin whose name ends in
# "_json", which is faster but leaves out the stacks.
_DUMPS = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}
# These are the oldest torch that we test, and the first whose recorder is on by default.
_OLDEST, _ON_BY_DEFAULT = (2, 9), (2, 10, 1)
# This matches "send 0->1" and "recv 1<-0", where the numbers are ranks within the group.
_TRANSFER = re.compile(r"(send|recv) \d+(?:->|<-)(\d+)")

# A history keeps this many calls on each side of the oldest unfinished one.
_WINDOW = 16
_FRAMES = 100

# This maps a group's `pg_id` to the numbers of its last enqueued and last finished call, or -1.
_Status = dict[str, tuple[int, int]]
_Entry = dict[str, Any]

# `_finished` has the last finished call of each back end's groups, as `progress` last saw them.
# `_changes` counts how often `progress` has found them changed.
_finished: dict[str, dict[str, int]] = {}
_changes = [0]
_dumping = allocate_lock()


def progress() -> dict[str, object]:
    """Give the counters, which are cheap to read.

    `completed` grows whenever a call has finished. `pending` is the back end of one that has not.
    """
    pending = ""
    for backend in _readable():
        status = _status(backend)
        finished = {group: done for group, (_, done) in status.items() if done > 0}
        has_moved = finished != _finished.get(backend, {})
        _finished[backend] = finished
        _changes[0] += has_moved
        # Gloo's status is wrong when calls finish out of order, so its entries must confirm it.
        is_sure = has_moved or backend == "nccl"
        if _lags(status) and (is_sure or any(entry["pending"] for entry in _entries(backend))):
            pending = backend
    return {"completed": _changes[0], "pending": pending, **_limits()}


def follows_nccl() -> bool:
    """Say whether the rank uses NCCL and we can see its calls."""
    return "nccl" in _backends() and "nccl" in _readable() and bool(_status("nccl"))


def nccl_is_pending() -> bool:
    return _lags(_status("nccl"))


def collective_times() -> list[float]:
    """List when the latest calls were made. This reads entries, so only an ending rank may ask."""
    return [entry["time_created_ns"] / 1e9 for entry in _all_entries()]


def ranks_in(group: object) -> list[int]:
    return list(_world().pg_group_ranks.get(group, ())) if _world() else []


def history(with_lines: bool) -> dict[str, object]:
    """Give the fields of a `diagnose.evidence.Snapshot` that come from the recorders."""
    members = _members()
    calls = [_call(entry, members) for entry in _all_entries(with_lines)]
    # The GPU may be hundreds of calls behind, so only the first pending call of each kind is sent
    # along with the window.
    firsts = {
        (call["backend"], call["group"], call["peer"], call["p2p"] and call["operation"]): index
        for index, call in reversed(list(enumerate(calls)))
        if call["pending"]
    }
    oldest = min(firsts.values(), default=len(calls))
    window = range(max(0, oldest - _WINDOW), min(len(calls), oldest + _WINDOW))
    group = calls[oldest]["group"] if firsts else "0"
    numbered = (call for call in calls if call["number"] and not call["p2p"])
    return {
        "calls": [calls[index] for index in sorted({*window, *firsts.values()})],
        "reached": {f"{call['backend']} {call['group']}": call["number"] for call in numbered},
        "groups": list(members),
        "peers": members.get(group, []) if group != "0" else [],
        "backends": _backends(),
        **_limits(),
    }


def _call(entry: _Entry, members: dict[str, list[int]]) -> dict[str, Any]:
    backend, _, operation = entry["profiling_name"].partition(":")
    group, peer = entry["process_group"][0], None
    if (transfer := _TRANSFER.fullmatch(operation)) and group in members:
        operation, peer = transfer[1], members[group][int(transfer[2])]
    return {
        "backend": backend,
        "group": group,
        "number": entry["collective_seq_id"] + entry["p2p_seq_id"] * entry["is_p2p"],
        "operation": operation,
        "inputs": entry["input_sizes"][:_WINDOW],
        "outputs": entry["output_sizes"][:_WINDOW],
        "dtype": "".join(entry["input_dtypes"][:1]),
        "p2p": entry["is_p2p"],
        "peer": peer,
        "pending": entry["pending"],
        "unlaunched": entry.get("unlaunched", False),
        "frames": [
            {"file": frame["filename"], "line": frame["line"], "function": frame["name"]}
            for frame in reversed(entry.get("frames", [])[:_FRAMES])
        ],
    }


def _status(backend: str) -> _Status:
    return _status_in(_dump(backend, with_entries=False))


def _status_in(dump: dict[str, Any]) -> _Status:
    return {
        group: (int(last["last_enqueued_collective"]), int(last["last_completed_collective"]))
        for group, last in dump.get("pg_status", {}).items()
    }


def _lags(status: _Status) -> bool:
    """Say whether some group has enqueued a call that has not finished."""
    return any(last > 0 and last != done for last, done in status.values())


def _all_entries(with_lines: bool = False) -> list[_Entry]:
    entries = (entry for backend in _readable() for entry in _entries(backend, with_lines))
    return sorted(entries, key=lambda entry: entry["time_created_ns"])


def _entries(backend: str, with_lines: bool = False) -> list[_Entry]:
    """List the entries, oldest first, and add the field `pending` to each."""
    dump = _dump_with_lines(backend) if with_lines else _dump(backend, with_entries=True)
    entries = [entry | {"pending": not entry["retired"]} for entry in dump.get("entries", [])]
    if backend != "nccl":
        return entries
    entries = _resolve_coalesced(entries)
    _find_finished(entries, _status_in(dump))
    return entries


def _resolve_coalesced(entries: list[_Entry]) -> list[_Entry]:
    """Keep one form of each coalesced call: a batch's sends and receives, or a collective's end."""
    closes = {
        _numbers(entry): entry
        for entry in entries
        if entry["profiling_name"].endswith("coalesced") and not entry["input_sizes"]
    }
    batches = {_numbers(entry) for entry in entries if entry["is_p2p"]}
    kept = []
    for entry in entries:
        close = closes.get(_numbers(entry))
        if close and entry["is_p2p"]:
            outcome = {name: close[name] for name in ("pending", "retired", "state")}
            kept.append(entry | outcome | {"batched": True})
        elif entry is close:
            # The oldest entry of a full recorder may have lost its parts.
            if _numbers(entry) not in batches and not (entry is entries[0] and entry["record_id"]):
                kept.append(entry)
        elif entry["profiling_name"].endswith("_oop"):
            # This is a part of an uneven all-gather or reduce-scatter, so its size differs from
            # that of the other parts. If a CUDA graph has captured it, no closing entry follows.
            continue
        elif not close or entry["record_id"] > close["record_id"]:
            kept.append(entry)
    return kept


def _find_finished(entries: list[_Entry], status: _Status) -> None:
    """Clear `pending` in the entries that are not retired only because they never will be."""
    has_captured = _has_captured()
    # Going back from the newest entry, we collect the groups whose last handed-over call we have
    # passed, and the communicators on which a later call has finished.
    handed_over, finished = set(), set()
    for entry in reversed(entries):
        group = str(entry["pg_id"])
        number = entry["p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"]
        if group not in status or entry["retired"] or number == status[group][0]:
            handed_over.add(group)
        is_single = entry["is_p2p"] and not entry.get("batched")
        communicator = group, entry["profiling_name"] if is_single else ""
        if entry["retired"]:
            finished.add(communicator)
        is_unused = entry["state"] == "completed" and not entry["retired"]
        entry["unlaunched"] = is_unused or group not in handed_over
        # Single transfers and fused collectives get an entry even while a graph captures them.
        is_fused = entry["profiling_name"].endswith("_coalesced") and entry["input_sizes"]
        may_be_captured = has_captured and (is_single or is_fused)
        if may_be_captured or entry["unlaunched"] or communicator in finished:
            entry["pending"] = False


def _numbers(entry: _Entry) -> tuple[int, int, int]:
    """These numbers are the same for the parts of a coalesced call and for its closing entry."""
    return entry["pg_id"], entry["collective_seq_id"], entry["p2p_seq_id"]


def _dump(backend: str, *, with_entries: bool) -> Any:
    return json.loads(getattr(_c10d(), f"{_DUMPS[backend]}_json")(with_entries, False))


def _dump_with_lines(backend: str) -> Any:
    """Dump the entries with their stacks, without letting torch import its compiler.

    To name the lines, torch looks up `torch._inductor`, which imports it. From our thread that
    takes seconds, and can break an import that the script is in the middle of. So during the dump,
    and for this thread alone, torch imports nothing on demand.
    """
    names, thread = vars(sys.modules["torch"]), get_ident()
    if "__getattr__" not in names:  # The script is still importing torch.
        return _dump(backend, with_entries=True)

    def unless_dumping(name: str) -> Any:
        if get_ident() == thread:
            raise AttributeError(name)
        return on_demand(name)

    with _dumping:
        on_demand, names["__getattr__"] = names["__getattr__"], unless_dumping
        try:
            return pickle.loads(getattr(_c10d(), _DUMPS[backend])(True, True, False))
        finally:
            names["__getattr__"] = on_demand


def _limits() -> dict[str, str]:
    """Say why recorders tell us nothing: in `blind` if that is all of them, else in `lacks`."""
    backends = _backends()
    obstacles = list(filter(None, map(_obstacle, backends)))
    if backends and len(obstacles) == len(backends):
        return {"blind": "; ".join(dict.fromkeys(obstacles))}
    return {"lacks": "; ".join(obstacles)} if obstacles else {}


def _obstacle(backend: str) -> str:
    """Say why this back end's recorder tells us nothing, or return "" if it works."""
    if why := _why_unreadable(backend):
        return why
    name = next((name for name in SIZE_VARIABLES if name in os.environ), SIZE_VARIABLES[0])
    size = os.environ.get(name, "1" if _release() >= _ON_BY_DEFAULT else "0")
    if re.fullmatch(r"\s*(0+|-\d+)\s*", size) and not _status(backend):
        return f"that of {backend} is switched off, so set {name}=2000"
    return ""


def _why_unreadable(backend: str) -> str:
    if _release() < _OLDEST:
        return f"reading it takes torch {_OLDEST[0]}.{_OLDEST[1]}, and this is {_version()}"
    if not (backend in _DUMPS and hasattr(_c10d(), _DUMPS[backend])):
        return f"we know of none for {backend} in torch {_version()}"
    # A blocking wait has no watchdog to retire entries, so they all point at freed CUDA events.
    name = next((name for name in _BLOCKING_VARIABLES if name in os.environ), "")
    if backend == "nccl" and name and os.environ[name].lower() in ("1", "y", "yes", "t", "true"):
        return f"under {name}, NCCL does not note which calls have finished"
    return ""


def _readable() -> list[str]:
    # torch binds this name only after its own set-up, so nothing is read while that runs.
    distributed = vars(sys.modules["torch"]).get("distributed") if "torch" in sys.modules else None
    if not (distributed and _c10d()):
        return []
    return [backend for backend in _DUMPS if not _why_unreadable(backend)]


def _has_captured() -> bool:
    """Say whether a CUDA graph was captured. A capture on the script's own stream may be missed."""
    context = getattr(sys.modules.get("torch.cuda.graphs"), "graph", None)
    return getattr(context, "default_capture_stream", None) is not None


def _backends() -> list[str]:
    """List the back ends of the script's groups. An old torch names NCCL even if it has none."""
    # A group's configuration looks like "cpu:gloo,cuda:nccl".
    configs = ",".join(dict(_world().pg_backend_config).values()) if _world() else ""
    names = set(re.findall(r":([^,]+)", configs))
    return sorted(names if hasattr(_c10d(), "ProcessGroupNCCL") else names - {"nccl"})


def _members() -> dict[str, list[int]]:
    """List the members of each group that this rank is in, in the order of their group ranks."""
    if not _world():
        return {}
    return {name: ranks_in(group) for group, name in dict(_world().pg_names).items()}


def _world() -> Any:
    return getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)


def _c10d() -> Any:
    return sys.modules.get("torch._C._distributed_c10d")


def _version() -> str:
    return str(vars(sys.modules["torch"]).get("__version__", ""))


def _release() -> tuple[int, ...]:
    """The third number is 0 for a nightly build such as 2.10.0a0, which precedes its release."""
    found = re.match(r"(\d+)\.(\d+)(\.0(a|\.dev))?", _version())
    return (int(found[1]), int(found[2]), not found[3]) if found else _ON_BY_DEFAULT
