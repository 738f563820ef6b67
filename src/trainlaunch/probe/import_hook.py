"""Runs our code just before or after the script imports a module.

If we imported torch ourselves, it would miss the variables that the script sets first. Every Python
of a job loads this file, so it imports only what a new Python has loaded already.
"""

from __future__ import annotations

import sys
from _frozen_importlib_external import PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from typing import Any

_before: dict[str, Callable[[], object]] = {}
_after: dict[str, list[Callable[[Any], None]]] = {}


def before_import(name: str, act: Callable[[], object]) -> None:
    _before[name] = act
    _install()


def after_import(name: str, act: Callable[[Any], None]) -> None:
    if name in sys.modules:
        act(sys.modules[name])
    else:
        _after.setdefault(name, []).append(act)
        _install()


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        # Python holds its global import lock here, so an action that imports could deadlock. The
        # actions therefore run later, when the module is executed.
        spec = PathFinder.find_spec(name, path) if name in _before or name in _after else None
        if not (spec and spec.loader):
            return None
        execute = spec.loader.exec_module

        def execute_and_act(module: Any) -> None:
            if module.__name__ in _before:
                _before.pop(module.__name__)()
            execute(module)
            for act in _after.get(module.__name__, ()):
                act(module)

        spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec


def _install() -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
