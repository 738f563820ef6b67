"""Reports this process's place in a process group, as a `diagnose.evidence.Registration`.

torch has no hook for that, so we wrap the functions with which a rendezvous begins and ends.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, urlparse

from .isolation import contained

if TYPE_CHECKING:
    Tell = Callable[[dict[str, object]], None]

# A launcher is recognised by this part of a file's path on the stack.
_LAUNCHERS = {"lightning": "Lightning", "torch/multiprocessing/spawn.py": "mp.spawn"}


def assigned() -> dict[str, object]:
    """Report what a launcher has put in a new process's environment. Lightning sets no RANK."""
    with suppress(KeyError, ValueError):
        registration = _registration(
            int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), "env://"
        )
        if registration["launcher"] and int(os.environ["LOCAL_RANK"]) >= 0:
            return {"registration": registration, "index": int(os.environ["LOCAL_RANK"])}
    with suppress(KeyError, ValueError):
        index = int(os.environ["LOCAL_RANK"])
        if 0 <= index < int(os.environ["WORLD_SIZE"]):
            return {"index": index}
    return {}


def watch_ranks(c10d: Any, tell: Tell) -> None:
    """Call `tell` when `init_process_group` begins to wait, and again when it has joined."""
    original, original_update = vars(c10d).get("rendezvous"), vars(c10d).get("_update_default_pg")
    if not (original and original_update):
        return
    # This list's one item is the URL of the rendezvous that is under way.
    urls = [""]

    def rendezvous(url: str, rank: int = -1, world_size: int = -1, **options: Any) -> Any:
        # Libraries borrow this function, for groups beside the default one.
        if sys._getframe(1).f_globals is vars(c10d):
            with contained:
                urls[:] = [url]
                given = dict(parse_qsl(urlparse(url).query))
                own = rank if rank >= 0 else int(given.get("rank") or os.environ["RANK"])
                size = world_size
                if size < 0:
                    size = int(given.get("world_size") or os.environ["WORLD_SIZE"])
                tell(_registration(own, size, url) | {"stage": "waiting"})
        return original(url, rank, world_size, **options)

    def update_default_pg(group: Any) -> None:
        original_update(group)
        with contained:
            url, urls[0] = urls[0], ""
            if group is not None and group.rank() >= 0:
                tell(_registration(group.rank(), group.size(), url) | {"stage": "joined"})

    c10d.rendezvous, c10d._update_default_pg = rendezvous, update_default_pg


def watch_agents(static: Any, tell: Tell) -> None:
    """Call `tell` before and after the static rendezvous of a torchrun that the script runs."""
    original = static.StaticTCPRendezvous.next_rendezvous

    def next_rendezvous(handler: Any) -> Any:
        def register(stage: str) -> None:
            with contained:
                url = f"tcp://{handler.master_addr}:{handler.master_port}"
                own = {"stage": stage, "launcher": "torchrun", "of_agent": True}
                tell(_registration(handler.rank, handler.world_size, url) | own)

        register("waiting")
        result = original(handler)
        register("joined")
        return result

    static.StaticTCPRendezvous.next_rendezvous = next_rendezvous


def _registration(rank: int, size: int, url: str) -> dict[str, object]:
    address = url.removeprefix("tcp://").partition("?")[0] if url.startswith("tcp://") else ""
    if url.startswith("env://"):
        address = f"{os.environ.get('MASTER_ADDR', '')}:{os.environ.get('MASTER_PORT', '')}"
    return {"rank": int(rank), "size": int(size), "address": address, "launcher": _launcher()}


def _launcher() -> str:
    frame: FrameType | None = sys._getframe()
    files = ""
    while frame:
        files, frame = files + frame.f_code.co_filename.partition("-packages/")[2], frame.f_back
    found = next((name for part, name in _LAUNCHERS.items() if part in files), "")
    if "CROSS_RANK" in os.environ:
        return "DeepSpeed"
    return "torchrun" if "TORCHELASTIC_RUN_ID" in os.environ and found != "mp.spawn" else found
