"""Keeps what was imported ahead out of sight, until the script imports it."""

import os
import sys
from collections.abc import Callable
from importlib.machinery import PathFinder
from typing import Any

from trainlaunch.inrank import import_log as log
from trainlaunch.warm.ahead import Import, differing, put
from trainlaunch.warm.shelf import Shelf


class Hidden:
    """`on_surprise` hears of what the script has changed unforeseen."""

    def __init__(self, imports: list[Import], on_surprise: Callable[[str], None]) -> None:
        self._waiting = list(imports)
        self._on_surprise = on_surprise
        self._homes = {name: done for done in imports for name in done.modules}
        self._packages = {done: done.packages for done in imports}
        for binding in reversed([binding for done in imports for binding in done.bindings]):
            binding.undo()
        self._shelf = Shelf(self._homes, lambda name: self._open(self._homes[name]))

    def _open(self, wanted: Import) -> None:
        for earlier in self._needed_by(wanted) if wanted in self._waiting else ():
            if earlier in self._waiting:
                self._open(earlier)
        if wanted not in self._waiting:
            return
        later = self._waiting[self._waiting.index(wanted) + 1 :]
        now = log.described(log.surroundings())
        changed = differing(now, wanted.met)
        self._use(wanted, changed)
        for done in later:
            if not done.may_go_unasked:
                break
            if done in self._waiting and not self._needed_by(done):
                self._use(done, changed)

    def _needed_by(self, done: Import) -> list[Import]:
        earlier = self._waiting[: self._waiting.index(done)]
        return [other for other in earlier if self._packages[other] & done.uses]

    def _use(self, done: Import, changed: set[str]) -> None:
        taken = {f"{log.BLOCKED}{name}" for name in done.modules.keys() & sys.modules.keys()}
        surprises = done.depends_on(changed | taken)
        if log.PATH in changed and _is_shadowed(done):
            surprises.append(log.PATH)
        if surprises:
            self._on_surprise(surprises[0])
            if self._forget(done):
                return
            _warn(done.name, surprises[0].removeprefix("="))
        self._waiting.remove(done)
        done.take_effect()
        self._shelf.show(done.modules)

    def _forget(self, done: Import) -> bool:
        """Have the script import it anew, with all that builds on it. Native code loads once."""
        doomed, packages = [done], set(self._packages[done])
        for other in self._waiting[self._waiting.index(done) + 1 :]:
            if packages & other.uses:
                doomed.append(other)
                packages |= self._packages[other]
        # A part of a package may have registered itself with the rest.
        own = {name for other in doomed for name in other.modules}
        is_alone = packages <= own or (doomed == [done] and set(done.modules) == {done.name})
        if any(other.is_native for other in doomed) or not is_alone:
            return False
        for other in doomed:
            self._waiting.remove(other)
            self._shelf.discard(other.modules)
        return True


def undo(given: dict[str, Any]) -> None:
    """Put the surroundings back as they were."""
    for key in differing(log.surroundings(), given):
        put(key, given.get(key))


def _is_shadowed(done: Import) -> bool:
    def origin(name: str, path: list[str] | None) -> str | None:
        spec = PathFinder.find_spec(name, path)
        return spec.origin if spec else None

    names = (done.packages | done.uses) - sys.modules.keys()
    return any(origin(name, None) != origin(name, done.met[log.PATH]) for name in names)


def _warn(module: str, what: str) -> None:
    text = (
        f"trainlaunch: warning: This rank had imported {module} ahead of the restart, and the "
        f"script has now changed {what} as it did not before. {module} does not see that change. "
        "Later restarts will leave it out. To have nothing imported ahead, set preload=none.\n"
    )
    os.write(2, text.encode(errors="backslashreplace"))
