"""Keeps what was imported ahead out of sight, until the script imports it."""

import copy
import os
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from trainlaunch.inrank import import_log as log
from trainlaunch.warm.ahead import Import, as_importlib, differing, package_of, put


class Hidden:
    """A finder and loader. `on_surprise` hears of what the script has changed unforeseen."""

    def __init__(self, imports: list[Import], on_surprise: Callable[[str], None]) -> None:
        self._waiting = list(imports)
        self._on_surprise = on_surprise
        self._homes = {name: done for done in imports for name in done.modules}
        self._packages = {done: done.packages for done in imports}
        self._lock = threading.RLock()
        for name in self._homes:
            sys.modules.pop(name, None)
        os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.RLock()))

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if not (done := self._homes.get(name)):
            return None
        own = getattr(done.modules[name], "__spec__", None)
        spec = copy.copy(own) if own and own.name == name else ModuleSpec(name, None)
        spec.loader = _Loader(self._reveal, spec.loader)
        return spec

    @as_importlib
    def _reveal(self, name: str) -> ModuleType:
        with self._lock:
            if done := self._homes.get(name):
                self._open(done)
        if name not in sys.modules:
            __import__(name)
        return sys.modules[name]

    def _open(self, wanted: Import) -> None:
        for earlier in self._needed_by(wanted):
            if earlier in self._waiting:
                self._open(earlier)
        if wanted not in self._waiting:
            return
        later = self._waiting[self._waiting.index(wanted) + 1 :]
        now = log.described(log.surroundings())
        changed = differing(now, wanted.met)
        self._use(wanted, changed)
        # A part may be reached as an attribute of its package, with no import to tell us.
        for done in later:
            if not done.is_part:
                break
            if done in self._waiting and not self._needed_by(done):
                self._use(done, changed)

    def _needed_by(self, done: Import) -> list[Import]:
        earlier = self._waiting[: self._waiting.index(done)]
        return [other for other in earlier if self._packages[other] & done.uses]

    def _use(self, done: Import, changed: set[str]) -> None:
        surprises = done.depends_on(changed)
        if log.PATH in changed and _is_shadowed(done):
            surprises.append(log.PATH)
        if surprises:
            self._on_surprise(surprises[0])
            if self._forget(done):
                return
            _warn(done.name, surprises[0].removeprefix("="))
        self._remove(done)
        sys.modules.update(done.modules)
        done.take_effect()

    def _forget(self, done: Import) -> bool:
        """Have the script import it anew, with all that builds on it. Native code loads once."""
        doomed, packages = [done], set(self._packages[done])
        for other in self._waiting[self._waiting.index(done) + 1 :]:
            if packages & other.uses:
                doomed.append(other)
                packages |= self._packages[other]
        if any(other.is_native for other in doomed) or not packages.isdisjoint(sys.modules):
            return False
        for other in doomed:
            self._remove(other)
        return True

    def _remove(self, done: Import) -> None:
        self._waiting.remove(done)
        for name in done.modules:
            self._homes.pop(name, None)


class _Loader:
    """Puts the hidden module in the place of the empty one that Python has made."""

    def __init__(self, reveal: Callable[[str], ModuleType], own: object) -> None:
        self._reveal, self._own = reveal, own

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_own"), name)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    @as_importlib
    def exec_module(self, empty: ModuleType) -> None:
        name = empty.__name__
        if sys.modules.get(name) is empty:
            del sys.modules[name]
        # Whoever loads by hand, as LazyLoader does, holds on to the empty one.
        vars(empty).update(getattr(self._reveal(name), "__dict__", {}))


def undo(given: dict[str, Any]) -> None:
    """Put the surroundings back as they were."""
    for key in differing(log.surroundings(), given):
        put(key, given.get(key))


def _is_shadowed(done: Import) -> bool:
    def origin(name: str, path: list[str] | None) -> str | None:
        spec = PathFinder.find_spec(name, path)
        return spec.origin if spec else None

    names = {*map(package_of, done.modules), *done.uses} - sys.modules.keys()
    return any(origin(name, None) != origin(name, done.met[log.PATH]) for name in names)


def _warn(module: str, what: str) -> None:
    text = (
        f"trainlaunch: warning: This rank had imported {module} ahead of the restart, and the "
        f"script has now changed {what} as it did not before. {module} does not see that change. "
        "Later restarts will leave it out. To have nothing imported ahead, set preload=none.\n"
    )
    os.write(2, text.encode(errors="backslashreplace"))
