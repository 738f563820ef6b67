"""Makes torch_xla's own launchers run their function once, in this rank, as part of the job.

Without these wrappers, under torchrun:
- `xmp.spawn` starts a process for each device again, in every rank;
- `torch_xla.launch` calls the function without turning replication on, as does
  `init_process_group("xla")`, unless it has `init_method="xla://"` and several ranks a host.
  Each rank then trains alone, and nothing says so.

This file is loaded by path, before the script, so its top imports only the standard library.
"""

from __future__ import annotations

import atexit
import functools
import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

GRACE_VARIABLE = "_TRAINLAUNCH_XLA"
_ESTABLISHED = "01"
_POLL = 0.1
# Ranks that end together need no line in the log.
_QUIET_WAIT = 3.0


def attach(after_import: Callable[[str, Callable[[Any], None]], None]) -> None:
    """Wrap torch_xla's launchers as they are imported. The bootstrap hook calls this."""
    grace = float(os.environ.pop(GRACE_VARIABLE))
    # torch_xla 2.2 chooses the GPU by these variables alone.
    os.environ["PJRT_LOCAL_PROCESS_RANK"] = os.environ["LOCAL_RANK"]
    os.environ["PJRT_LOCAL_PROCESS_COUNT"] = os.environ["LOCAL_WORLD_SIZE"]
    for module, (path, adapter) in _ADAPTERS.items():
        after_import(module, functools.partial(_adapt, path=path, adapter=adapter))
    if os.environ["RANK"] == "0":
        port = int(os.environ["XLA_COORDINATOR_PORT"])
        atexit.register(_outlast_other_ranks, os.getpid(), port, grace)


def _outlast_other_ranks(pid: int, port: int, grace: float) -> None:
    """Keep rank 0 alive until the other ranks have left XLA's coordinator.

    The coordinator ends with rank 0, and every rank that is still running then aborts. Up to 2.7,
    torch_xla makes the ranks wait for each other itself, at a later point in their exit.
    """
    version = getattr(sys.modules.get("torch_xla"), "__version__", "")
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    if release < (2, 8) or os.getpid() != pid or hasattr(sys, "last_value"):
        return

    def others_left_within(seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while (others := _count_clients(port) > 1) and time.monotonic() < deadline:
            time.sleep(_POLL)
        return not others

    # The wait is limited, since after a `sys.exit(1)` here the others would be waiting for this
    # rank.
    if not others_left_within(min(grace, _QUIET_WAIT)):
        sys.stderr.write(
            "trainlaunch: Rank 0 has finished. It keeps XLA's coordinator up for the other "
            f"ranks, for up to {grace:g} s (stop_grace).\n"
        )
        others_left_within(grace - _QUIET_WAIT)


def _count_clients(port: int) -> int:
    """Count the connections to `port`. A rank's Python may lack psutil, so this reads /proc."""
    sockets = []
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with suppress(OSError), open(table) as lines:
            sockets += [line.split() for line in lines]
    return sum(row[1].endswith(f":{port:04X}") and row[3] == _ESTABLISHED for row in sockets)


def _local_rank_and_size() -> tuple[int, int]:
    return int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])


@functools.cache
def _join() -> None:
    """Do what torch_xla does in each process that it spawns."""
    from torch_xla import runtime
    from torch_xla._internal import pjrt
    from torch_xla.core import xla_model

    pjrt.initialize_multiprocess(*_local_rank_and_size())
    for module in (runtime, xla_model):
        if hasattr(module, "_init_world_size_ordinal"):
            # If the script has already asked for the world's size, torch_xla has cached the answer
            # 1.
            module._WORLD_SIZE = module._ORDINAL = None
            module._init_world_size_ordinal()


def _spawn(_: Any, fn: Callable[..., Any], args: Sequence[Any] = (), *__: Any, **___: Any) -> None:
    from torch_xla import runtime
    from torch_xla._internal import pjrt

    _join()
    if runtime.addressable_device_count() == 1:
        # The function runs in the main thread, where it can handle signals.
        fn(runtime.global_ordinal(), *args)
    else:
        pjrt._run_thread_per_device(
            *_local_rank_and_size(), lambda: fn(runtime.global_ordinal(), *args), lambda *_: None
        )


def _launch(original: Any, fn: Callable[..., Any], *args: Any, **options: Any) -> Any:
    def joined(*arguments: Any) -> Any:
        _join()
        return fn(*arguments)

    return original(joined, *args, **options)


def _initialize_singleprocess(original: Any) -> None:
    from torch_xla import runtime

    if os.environ["WORLD_SIZE"] == "1" or runtime.is_spmd():
        original()
    else:
        _join()


def _make_group(original: Any, *args: Any, **options: Any) -> None:
    _join()
    original(*args, **options)


_ADAPTERS: dict[str, tuple[str, Callable[..., Any]]] = {
    "torch_xla.distributed.xla_multiprocessing": ("spawn", _spawn),
    "torch_xla.torch_xla": ("launch", _launch),
    "torch_xla.distributed.xla_backend": ("ProcessGroupXla.__init__", _make_group),
    "torch_xla._internal.pjrt": ("initialize_singleprocess", _initialize_singleprocess),
}


def _adapt(owner: Any, path: str, adapter: Callable[..., Any]) -> None:
    *classes, name = path.split(".")
    try:
        owner = functools.reduce(getattr, classes, owner)
        original = getattr(owner, name)
    except AttributeError:
        return  # Older releases of torch_xla lack some of these functions.

    @functools.wraps(original)
    def adapted(*args: Any, **options: Any) -> Any:
        return adapter(original, *args, **options)

    setattr(owner, name, adapted)
