"""What an import leaves in the modules and loggers that were there before it."""

import logging
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from operator import is_not
from types import FunctionType, ModuleType
from typing import Any

ABSENT = object()


def names_of(module: object) -> dict[str, Any]:
    """Without asking a lazy module, which might import."""
    is_module = issubclass(type(module), ModuleType)
    return object.__getattribute__(module, "__dict__") if is_module else {}


@dataclass(frozen=True, eq=False)
class Binding:
    """A name in another module, by which the script could get at the import without importing."""

    names: dict[str, Any]
    name: str
    old: object
    new: object

    def undo(self) -> None:
        self._swap(self.new, self.old)

    def redo(self) -> None:
        self._swap(self.old, self.new)

    def _swap(self, expected: object, value: object) -> None:
        if self.names.get(self.name, ABSENT) is not expected:
            return
        if value is ABSENT:
            del self.names[self.name]
        else:
            self.names[self.name] = value


@dataclass(frozen=True)
class LoggerSetUp:
    """The logger exists before the script begins, which may then configure or disable it."""

    logger: logging.Logger
    level: int
    propagates: bool
    handlers: list[logging.Handler]

    def redo(self) -> None:
        self.logger.disabled = False
        self.logger.propagate &= self.propagates
        self.logger.setLevel(self.level or self.logger.level)
        for handler in self.handlers:
            self.logger.addHandler(handler)


class Before:
    """A look at the third parties' modules and the loggers, to compare with after an import."""

    def __init__(self) -> None:
        self._loggers = set(_loggers())
        self._modules = [
            (name, module, dict(names_of(module)))
            for name, module in sys.modules.items()
            if name.partition(".")[0] not in sys.stdlib_module_names
        ]

    def new_loggers(self) -> list[LoggerSetUp]:
        new = (logger for logger in _loggers() if logger not in self._loggers)
        return [LoggerSetUp(one, one.level, one.propagate, one.handlers[:]) for one in new]

    def new_bindings(self) -> Iterator[Binding]:
        """Submodules, what a lazy module has cached, and patched functions. State is left alone."""
        for parent, module, old in self._modules:
            now = names_of(module)
            if len(now) == len(old) and not any(map(is_not, old.values(), now.values())):
                continue
            is_lazy = "__getattr__" in now or hasattr(type(module), "__getattr__")
            for name, value in now.items():
                if name not in old:
                    is_cached = is_lazy and callable(value)
                    if is_cached or sys.modules.get(f"{parent}.{name}", ABSENT) is value:
                        yield Binding(now, name, ABSENT, value)
                elif value is not old[name] and type(value) is type(old[name]) is FunctionType:
                    yield Binding(now, name, old[name], value)


def _loggers() -> list[logging.Logger]:
    known = logging.root.manager.loggerDict.values()
    return [logger for logger in known if isinstance(logger, logging.Logger)]
