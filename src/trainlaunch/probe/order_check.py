"""The `check_order` setting: before each collective, its ranks compare what they are calling.

The check sits in torch's dispatcher, which eager, functional, compiled and DDP's own calls all go
through. torch's own check (TORCH_DISTRIBUTED_DEBUG=DETAIL) is of no use on Gloo: it refuses a
correct job after a send, and in 2.13 it crashes DistributedDataParallel.
"""

from __future__ import annotations

import sys
from collections import Counter
from datetime import timedelta
from functools import partial
from typing import Any

# Each operator has its usual name, the index of the argument to show, and the index of the argument
# whose size must be the same in all ranks.
_OPERATORS = {
    "allreduce_": ("all_reduce", 0, 0),
    "allreduce_coalesced_": ("all_reduce", 0, 0),
    "broadcast_": ("broadcast", 0, 0),
    "reduce_": ("reduce", 0, 0),
    "allgather_": ("all_gather", 1, 0),
    "_allgather_base_": ("all_gather", 1, 0),
    "allgather_coalesced_": ("all_gather", 1, 0),
    "allgather_into_tensor_coalesced_": ("all_gather", 1, 0),
    "reduce_scatter_": ("reduce_scatter", 1, 1),
    "_reduce_scatter_base_": ("reduce_scatter", 1, 1),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", 1, 1),
    "gather_": ("gather", 1, 1),
    "scatter_": ("scatter", 0, 0),
    "alltoall_": ("all_to_all", 1, None),
    "alltoall_base_": ("all_to_all", 1, None),
    "barrier": ("barrier", None, None),
}
# Every call passes this dispatch key, in inference mode too.
_KEY = "BackendSelect"
_DEFAULT_TIMEOUT = timedelta(minutes=30)

_counts: Counter[str] = Counter()
# We hold on to the library, as its registrations end when it is collected.
_libraries: list[Any] = []


def install(torch: Any) -> None:
    try:
        _libraries.append(library := torch.library.Library("c10d", "IMPL"))
        for name in _OPERATORS:
            if hasattr(torch.ops.c10d, name):
                library.impl(name, partial(_checked, torch, name), _KEY, with_keyset=True)
    except Exception as error:
        sys.stderr.write(f"trainlaunch: warning: check_order cannot work here: {error!r}\n")


def _checked(torch: Any, name: str, keys: Any, *arguments: Any, **options: Any) -> Any:
    boxed = next(argument for argument in arguments if isinstance(argument, torch.ScriptObject))
    group = torch.distributed.ProcessGroup.unbox(boxed)
    operation, shown, compared = _OPERATORS[name]
    tensors = _flat(arguments[shown]) if shown is not None else []
    # Tensors that torch.compile only traces with are not sent.
    if group.size() > 1 and not any(map(torch._subclasses.fake_tensor.is_fake, tensors)):
        dtype = "".join(str(tensor.dtype).removeprefix("torch.") for tensor in tensors[:1])
        size = 0 if compared is None else sum(t.numel() for t in _flat(arguments[compared]))
        shapes = " ".join(str(list(tensor.shape)) for tensor in tensors[:3])
        _agree(torch, group, operation, f"{dtype}{shapes}", f"{operation} {dtype} {size}")
    below = keys & torch._C._dispatch_keyset_full_after(getattr(torch._C.DispatchKey, _KEY))
    return getattr(torch.ops.c10d, name).default.redispatch(below, *arguments, **options)


def _agree(torch: Any, group: Any, operation: str, tensors: str, signature: str) -> None:
    """Wait in the group's store for all of its ranks, and raise if their signatures differ."""
    store = torch.distributed.distributed_c10d._get_process_group_store(group)
    _counts[group.group_name] += 1
    number = _counts[group.group_name]
    key = f"trainlaunch/order/{number}"
    if store.compare_set(f"{key}/first", "", signature).decode() != signature:
        store.add(f"{key}/odd", 1)
    if store.add(f"{key}/arrived", 1) == group.size():
        store.set(f"{key}/all", "")
        for part in ("first", "odd", "arrived", "all"):
            store.delete_key(f"trainlaunch/order/{number - 1}/{part}")
    # Wait for as long as the collective itself would.
    store.wait([f"{key}/all"], _timeout(group))
    if store.add(f"{key}/odd", 0):
        error = RuntimeError(
            f"check_order: ranks disagree on collective #{number} of group {group.group_name}. "
            f"This one called {operation}({tensors})."
        )
        call = {"operation": operation, "tensors": tensors, "signature": signature}
        refusal = {"group": group.group_name, "number": number, **call}
        vars(error)["_trainlaunch_evidence"] = {"refusal": refusal}  # See `raised.EVIDENCE`.
        raise error


def _timeout(group: Any) -> timedelta:
    try:
        timeouts = (group._get_backend(device).options._timeout for device in group._device_types)
        return max(timeouts, default=_DEFAULT_TIMEOUT)
    except AttributeError:  # A plug-in's back end has no options.
        return _DEFAULT_TIMEOUT


def _flat(tensors: Any) -> list[Any]:
    is_list = isinstance(tensors, (list, tuple))
    return [tensor for item in tensors for tensor in _flat(item)] if is_list else [tensors]
