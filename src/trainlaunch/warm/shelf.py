"""Holds loaded modules out of `sys.modules`, to learn when the script imports them."""

import _imp
import copy
import os
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib import _bootstrap
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

from trainlaunch.inrank.import_log import ImportLog

F = TypeVar("F", bound=Callable[..., Any])


def as_importlib(function: F) -> F:
    """Warnings skip the frames of a file by such a name, when they look for who has imported."""
    function.__code__ = function.__code__.replace(co_filename="<importlib._bootstrap trainlaunch>")
    return function


class Shelf:
    """A finder. It calls `on_import` with a name, which is to `show` or `discard` that module."""

    def __init__(self, names: Iterable[str], on_import: Callable[[str], None]) -> None:
        self._modules = {name: sys.modules.pop(name) for name in names if name in sys.modules}
        self._on_import = on_import
        self._lock = threading.RLock()
        os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.RLock()))
        sys.meta_path.insert(isinstance(sys.meta_path[0], ImportLog), self)

    def show(self, names: Iterable[str]) -> None:
        """One that some thread is importing stays: Python would run it again if it appeared now."""
        _imp.acquire_lock()
        try:
            for name in (
                self._modules.keys() & set(names) - vars(_bootstrap)["_module_locks"].keys()
            ):
                sys.modules.setdefault(name, self._modules.pop(name))
        finally:
            _imp.release_lock()

    def discard(self, names: Iterable[str]) -> None:
        for name in names:
            self._modules.pop(name, None)

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if (module := self._modules.get(name)) is None:
            return None
        own = getattr(module, "__spec__", None)
        spec = copy.copy(own) if own and own.name == name else ModuleSpec(name, None)
        spec.loader = _Loader(self._take, spec.loader)
        return spec

    @as_importlib
    def _take(self, name: str) -> ModuleType:
        with self._lock:
            self._on_import(name)
        if (module := self._modules.pop(name, None)) is not None:
            return module
        if name not in sys.modules:
            __import__(name)
        return sys.modules[name]


class _Loader:
    """Gives Python the loaded module for a new one."""

    def __init__(self, take: Callable[[str], ModuleType], own: object) -> None:
        self._take, self._own = take, own
        self._spec: object = None

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_own"), name)

    @as_importlib
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        module = self._take(spec.name)
        self._spec = getattr(module, "__spec__", None)
        return module

    def exec_module(self, module: Any) -> None:
        with suppress(AttributeError):
            module.__spec__ = self._spec
