"""Explains a failed allocation: what held the memory, and what to do about its largest part."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from trainlaunch.diagnose.cause import Cause
from trainlaunch.diagnose.shortage import JobMemory, who_has_grown
from trainlaunch.diagnose.tracebacks import Crash, Frame, Holder, Holdings, describe, place
from trainlaunch.job.text import readable_size
from trainlaunch.probe.post_mortem import device_out_of_memory

_SIZE = r"([\d.]+) (bytes|[KMGTPE]iB)"
_UNITS = ("bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")
# A variable that holds this many tensors is taken to collect them.
_MANY = 8
# Before this step, such a variable may just as well have been filled once.
_SETTLED = 3
_MOST_NAMED = 3
# A part is named from this share of the memory on.
_WORTH_NAMING = 0.01
# If the parts that we know come to less than this share, none of them is at fault.
_TOO_LITTLE = 0.25

_LEAK = (
    "`{}` holds many tensors, which looks like a leak. Keep numbers in their place (`.item()`), "
    "detach them and move them off the device, or clear it."
)
_SUM = (
    "`{}` adds up many losses and keeps the graph of each, which looks like a leak. Add up "
    "`loss.item()`, and evaluate under `torch.no_grad()`."
)
_DATA = (
    "`{}` holds many tensors. If they are your data, load them as they are needed. If a loop "
    "collects them, keep numbers in their place (`.item()`), or move them off the device."
)
_MODEL = (
    "The model is too large. Shard it with FSDP or ZeRO, use lower precision or a leaner "
    "optimizer, or choose an instance with more memory."
)
_BATCH = (
    "One batch needs too much. Lower the batch size or the sequence length, or checkpoint "
    "activations. Evaluate under `torch.no_grad()`. But if a variable above grows in "
    "each step, as through `torch.cat`, mend that."
)
_FRAGMENTED = (
    "The memory is fragmented. Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or pad "
    "batches to a few sizes."
)
_OTHERS = (
    "Another process uses this GPU. Check that each rank selects its own GPU before it uses one, "
    "and that `torch.load` has a `map_location`."
)
_UNKNOWN = "Most of it is in no tensor that a variable reaches, so look for other things that grow."


@dataclass(frozen=True)
class _Part:
    size: int
    what: str
    advice: str = ""


def is_failed_allocation(error: Crash) -> bool:
    return bool(device_out_of_memory(error.kind, error.message))


def explain(
    cause: Cause,
    error: Crash,
    held: Holdings | None,
    memory: JobMemory | None,
    code_folder: str,
) -> Cause:
    """Reword `cause`, whose `error` is a failed allocation, unless nothing more is known of it."""
    who, advice = f"Rank {cause.rank}", _account(error, held, cause.step, code_folder, cause.advice)
    if any(frame.function == "_worker_loop" for frame in error.frames):
        # The rank has only raised its worker's exception again, so its own variables say nothing.
        who = f"A data-loader worker of rank {cause.rank}"
        advice = who_has_grown(memory) if memory else ""
    elif advice == cause.advice:
        return cause
    where = place(error.frames, code_folder)
    headline = f"{who} ran out of {'GPU memory' if _is_on_gpu(error) else 'memory'}"
    headline += f" at step {cause.step}" * bool(cause.step)
    headline += f", asking for {readable_size(asked)}" if (asked := _asked_for(error)) else ""
    headline += f" at {re.split(',? in ', where)[0]}" * bool(where)
    return replace(cause, headline=f"{headline}.", place=where, advice=advice)


def _asked_for(error: Crash) -> int:
    return _size(rf"(?:[Tt]ried|Unable) to allocate {_SIZE}", error.message)


def _account(
    error: Crash, held: Holdings | None, step: int, code_folder: str, otherwise: str
) -> str:
    """Say what held the memory, the largest part first, and give the advice for that part."""
    parts = _parts_held(held, step, code_folder) if held else []
    in_tensors = held.model + held.variables if held else 0
    if _is_on_gpu(error):
        total, parts = _with_gpu_figures(error.message, parts, in_tensors if held else None)
    else:
        total = max(held.resident, in_tensors) if held else 0
        parts.append(_Part(total - in_tensors, "in Python, its libraries and other objects"))
    shown = sorted(parts, key=lambda part: (not part.advice, -part.size))
    named = [f"{readable_size(p.size)} {p.what}" for p in shown if p.size > _WORTH_NAMING * total]
    lines = [f"Of {readable_size(total)}: {', '.join(named)}."] if named else []
    if held and not held.is_complete:
        lines.append("The script has too many objects to search them all in time.")
    if held and held.ulimit and not _is_on_gpu(error):
        lines.append(f"Its address space is limited to {readable_size(held.ulimit)} (ulimit).")
    # Without the probe, only a part that outweighs all the tensors can be blamed.
    is_known = held or any(part.advice for part in parts if part.size > total / 2)
    lines.append(_advice(error, held, parts, total) if is_known else otherwise)
    return "\n".join(lines)


def _is_on_gpu(error: Crash) -> bool:
    return device_out_of_memory(error.kind, error.message) != "cpu"


def _parts_held(held: Holdings, step: int, code_folder: str) -> list[_Part]:
    parts = [_Part(held.model, "of weights, gradients and optimizer state", _MODEL)]
    rest = held.variables
    for holder in held.holders[:_MOST_NAMED]:
        advice = _SUM if holder.terms >= _MANY else _BATCH
        if holder.count >= _MANY:
            advice = _LEAK if step >= _SETTLED else _DATA
        parts.append(_Part(holder.size, _name(holder, code_folder), advice.format(holder.name)))
        rest -= holder.size
    return [*parts, _Part(rest, "in other variables", _BATCH)]


def _name(holder: Holder, code_folder: str) -> str:
    where = describe(Frame(holder.file, 0), code_folder).removesuffix(":0")
    where += f", in {holder.function}" * (holder.function != "<module>")
    where += f"; {holder.count} tensors" * (holder.count > 1)
    graph = " and its autograd graph" * (holder.in_graph > holder.size / 2)
    return f"in `{holder.name}`{graph} ({where})"


def _with_gpu_figures(
    message: str, parts: list[_Part], in_tensors: int | None
) -> tuple[int, list[_Part]]:
    """Add what torch's message says. Unlike a later reading, that is from the moment of failure."""
    total = _size(rf"total capaci?ty of {_SIZE}", message)
    if not total:
        return in_tensors or 0, parts
    free = _size(rf"{_SIZE} is free", message)
    allocated = _size(rf"{_SIZE} is allocated by PyTorch", message)
    unused = _size(rf"{_SIZE} is reserved by PyTorch but unallocated", message)
    others = sorted(_bytes(*found) for found in re.findall(rf"Process \d+ has {_SIZE}", message))
    if "this process has" not in message:
        # In a container, torch does not know its own process among those that the driver lists.
        own = next((size for size in others if size >= 0.99 * (allocated + unused)), None)
        others = [size for n, size in enumerate(others) if own and n != others.index(own)]
    tensors = _Part(allocated, "in tensors")
    if in_tensors is not None:
        tensors = _Part(allocated - in_tensors, "in tensors that no variable reaches", _BATCH)
    return total, [
        *parts,
        tensors,
        _Part(unused, "reserved by torch but free", _FRAGMENTED),
        _Part(sum(others), "in other processes", _OTHERS),
        _Part(total - free - allocated - unused - sum(others), "outside torch's allocator"),
        _Part(free, "free"),
    ]


def _advice(error: Crash, held: Holdings | None, parts: Sequence[_Part], total: int) -> str:
    """Parts with the same advice count together, and the failed request counts with its kind."""
    asked = _asked_for(error)
    sizes = {_MODEL if _is_for_the_model(error, held, asked) else _BATCH: asked}
    for part in parts:
        if part.advice:
            sizes[part.advice] = sizes.get(part.advice, 0) + max(0, part.size)
    if sum(sizes.values()) < _TOO_LITTLE * total:
        # The exception has freed a model that was half built.
        return _MODEL if _is_for_the_model(error, None, asked) else _UNKNOWN
    first = max(sizes, key=sizes.__getitem__)
    # A leak wants mending even if the request alone would never have fitted.
    largest = max((part for part in parts if part.advice), key=lambda part: part.size)
    is_leak = largest.advice.startswith("`") and largest.size > _TOO_LITTLE * total
    return f"{first} {largest.advice}" if is_leak and largest.advice != first else first


def _is_for_the_model(error: Crash, held: Holdings | None, asked: int) -> bool:
    """A gradient and an optimizer's state are as large as their weight. CUDA rounds sizes up."""
    if held and any(abs(size - asked) <= 0.01 * asked for size in held.weight_sizes):
        return True
    return any(
        "/torch/optim/" in frame.file
        or ("/torch/nn/" in frame.file and frame.function in ("__init__", "_apply"))
        for frame in error.frames
    )


def _size(pattern: str, message: str) -> int:
    found = re.search(pattern, message)
    return _bytes(*found.groups()) if found else 0


def _bytes(number: str, unit: str) -> int:
    return int(float(number) * 1024 ** _UNITS.index(unit))
