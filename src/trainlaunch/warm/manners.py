"""Keeps an import in a ready rank from touching the devices, or the attempt that is running."""

import _thread
import os
import pickle
import random
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

from trainlaunch.inrank.import_hook import after_import
from trainlaunch.warm.ahead import replaced

_DEVICES = ("/dev/nvidia", "/dev/neuron", "/dev/infiniband/", "/dev/kfd", "/dev/accel")


class Manners(ExitStack):
    """While it is entered, it calls `refuse` with what an import is about to do, or has done."""

    def __init__(self, refuse: Callable[[str], NoReturn]) -> None:
        super().__init__()
        self._refuse = refuse
        self._allowed: set[str] = set()
        self._is_over = False
        self.callback(setattr, self, "_is_over", True)
        after_import("torch", self._guard)

    def check(self) -> None:
        torch = sys.modules.get("torch")
        if torch and torch.cuda.is_initialized():
            self._refuse("it starts CUDA")
        if opened := _open_devices() - self._allowed:
            self._refuse(f"it opens {min(opened).partition(' ')[2]}")
        if _thread._count():
            self._refuse("it starts a thread")
        with suppress(ChildProcessError):
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            self._refuse("it starts a process")

    def _guard(self, torch: Any) -> None:
        def forbid(owner: object, name: str, what: str) -> None:
            self.enter_context(replaced(owner, name, lambda *_, **__: self._refuse(what)))

        if self._is_over:
            return
        forbid(torch._C, "_cuda_init", "it starts CUDA")
        if c10d := sys.modules.get("torch.distributed.distributed_c10d"):
            forbid(c10d, "rendezvous", "it joins the process group")
        # `is_available()` then asks NVML, as nvidia-smi does, and leaves CUDA alone.
        self.enter_context(replaced(torch.cuda, "_nvml_based_avail", lambda: True))
        before = _open_devices()
        torch.cuda.device_count()
        self._allowed = _open_devices() - before


def random_states() -> dict[str, bytes]:
    """Of the generators that a script seeds."""
    states = {"random": pickle.dumps(random.getstate())}
    if numpy_random := sys.modules.get("numpy.random"):
        states["numpy"] = pickle.dumps(numpy_random.get_state())
    if torch := sys.modules.get("torch"):
        states["torch"] = bytes(torch.get_rng_state().tolist())
    return states


def _open_devices() -> set[str]:
    found = set()
    for number in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if (target := os.readlink(f"/proc/self/fd/{number}")).startswith(_DEVICES):
                found.add(f"{number} {target}")
    return found
