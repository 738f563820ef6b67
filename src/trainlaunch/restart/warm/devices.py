"""Keeps a ready rank's imports away from the devices, and from the attempt that is running."""

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

from trainlaunch.probe.import_hook import after_import

_DEVICES = ("/dev/nvidia", "/dev/neuron", "/dev/infiniband/", "/dev/kfd", "/dev/accel")


class DeviceGuard(ExitStack):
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

    def _guard(self, torch: Any) -> None:
        if self._is_over:
            return
        # Parts of torch have imported the first by its name, and those still go through the second.
        for module, name in ((torch.cuda, "_lazy_init"), (torch._C, "_cuda_init")):
            self._replace(module, name, lambda: self._refuse("it starts CUDA"))
        if c10d := sys.modules.get("torch.distributed.distributed_c10d"):
            self._replace(c10d, "rendezvous", lambda: self._refuse("it joins the process group"))
        # `is_available()` then asks NVML, as nvidia-smi does, and leaves CUDA alone.
        self._replace(torch.cuda, "_nvml_based_avail", lambda: True)
        before = _open_devices()
        torch.cuda.device_count()
        self._allowed = _open_devices() - before

    def _replace(self, module: Any, name: str, answer: Callable[[], object]) -> None:
        """A library may have kept or wrapped the stand-in, so afterwards it passes its calls on."""

        def stand_in(*arguments: object, **options: object) -> object:
            return own(*arguments, **options) if self._is_over else answer()

        def restore() -> None:
            if getattr(module, name) is stand_in:
                setattr(module, name, own)

        own: Any = getattr(module, name, None)
        if own:
            setattr(module, name, stand_in)
            self.callback(restore)


def _open_devices() -> set[str]:
    found = set()
    for number in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if (target := os.readlink(f"/proc/self/fd/{number}")).startswith(_DEVICES):
                found.add(f"{number} {target}")
    return found
