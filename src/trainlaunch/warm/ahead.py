"""Imports a module ahead of the script, and notes all that the import reads and does."""

import atexit
import builtins
import logging
import os
import signal
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib.machinery import EXTENSION_SUFFIXES
from traceback import walk_stack
from types import ModuleType
from typing import Any, cast

from trainlaunch.inrank import import_log as log
from trainlaunch.warm.forked import is_read_at_import
from trainlaunch.warm.shelf import as_importlib
from trainlaunch.warm.traces import ABSENT, Before, Binding, LoggerSetUp, names_of

# Any import may depend on these, and nothing would show it.
ALWAYS_READ = {log.FOLDER, log.CORES, log.HANDLERS, log.STDOUT, log.STDERR}
# Read by the native code of back ends that the template never loads.
_NATIVE_PREFIXES = ("NEURON_", "PJRT_", "TF_", "XLA_")
# These go through all variables, but only to find those of a prefix. Nearly every job has them.
_LISTERS = {"tqdm.utils": "TQDM_", "fsspec.config": "FSSPEC_"}
# An import adds to these, and leaves what is there.
_LISTS = (log.PATH, log.HANDLERS, log.FILTERS)

# A file, a line, and the name of its module.
Place = tuple[str, int, str]


def package_of(name: str) -> str:
    return name.partition(".")[0]


@dataclass(eq=False)
class Import:
    """One import that has been done ahead, with all that it imported in turn."""

    name: str
    place: Place
    # The surroundings that it met, described.
    met: dict[str, Any]
    # A library's function imports it, and may since have cached its answer and not do so again.
    may_go_unasked: bool
    modules: dict[str, ModuleType] = field(default_factory=dict)
    # The packages that it asked for, loaded or not.
    uses: set[str] = field(default_factory=set)
    reads: set[str] = field(default_factory=set)
    # Of the variables that it went through. The empty one stands for all.
    prefixes: tuple[str, ...] = ()
    # From what to what it changed the surroundings.
    changes: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    bindings: list[Binding] = field(default_factory=list)
    loggers: list[LoggerSetUp] = field(default_factory=list)
    output: list[bytes] = field(default_factory=list)
    warned: list[warnings.WarningMessage] = field(default_factory=list)
    at_exit: list["partial[object]"] = field(default_factory=list)

    @property
    def packages(self) -> set[str]:
        return set(map(package_of, self.modules))

    @property
    def is_native(self) -> bool:
        return any(str(file).endswith(tuple(EXTENSION_SUFFIXES)) for _, file in self._files())

    def depends_on(self, keys: Iterable[str]) -> list[str]:
        def is_read(key: str) -> bool:
            if key in self.reads or key in ALWAYS_READ or (key in self.changes.keys() - _LISTS):
                return True
            if (module := key.removeprefix(log.BLOCKED)) != key:
                return module in self.uses or module in self.modules
            if key.startswith(self.prefixes) and not key.startswith("="):
                return True
            return (is_read_at_import(key) or key.startswith(_NATIVE_PREFIXES)) and self.is_native

        return sorted(filter(is_read, keys))

    def take_effect(self) -> None:
        """Do now what the import did then."""
        now = log.surroundings()
        for binding in self.bindings:
            binding.redo()
        for logger in self.loggers:
            logger.redo()
        for number, data in enumerate(self.output, 1):
            if data:
                (sys.stdout, sys.stderr)[number - 1].flush()
                with open(number, "wb", closefd=False) as stream:
                    stream.write(data)
        for key, (old, new) in self.changes.items():
            put(key, _merged(now[key], old, new) if key in _LISTS else new)
        for function in self.at_exit:
            atexit.register(function.func, *function.args, **function.keywords)
        for one in self.warned:
            # Again, as the script may have filters of its own.
            warnings.warn_explicit(
                one.message, one.category, one.filename, one.lineno, self._module_at(one.filename)
            )

    def _module_at(self, file: str) -> str:
        names = (name for name, own in self._files() if own == file)
        return self.place[2] if file == self.place[0] else next(names, file)

    def _files(self) -> Iterator[tuple[str, object]]:
        return ((name, names_of(module).get("__file__")) for name, module in self.modules.items())


def put(key: str, value: Any) -> None:
    """Change one of the surroundings. None unsets a variable."""
    if key == log.FOLDER:
        os.chdir(value)
    elif key == log.CORES:
        os.sched_setaffinity(0, value)
    elif key == log.LEVEL:
        logging.root.setLevel(value)
    elif key == log.FILTERS:
        warnings.resetwarnings()  # It also makes Python forget what it has decided so far.
        vars(warnings)["filters"][:] = value
    elif key in (log.PATH, log.HANDLERS):
        (sys.path if key == log.PATH else logging.root.handlers)[:] = value
    elif key.startswith(log.SIGNAL):
        signal.signal(int(key.removeprefix(log.SIGNAL)), value)
    elif key.startswith(log.BLOCKED):
        name, modules = key.removeprefix(log.BLOCKED), cast("dict[str, object]", sys.modules)
        if value:
            modules.setdefault(name, None)
        elif modules.get(name) is None:
            modules.pop(name, None)
    elif key.startswith("=sys."):
        setattr(sys, key.removeprefix("=sys."), value)
    elif value is None:
        os.environ.pop(key, None)
    else:
        os.environ[key] = value


def differing(one: dict[str, Any], other: dict[str, Any]) -> set[str]:
    return {key for key in one.keys() | other.keys() if one.get(key) != other.get(key)}


def _merged(now: list[Any], old: list[Any], new: list[Any]) -> list[Any]:
    first_old = next((index for index, item in enumerate(new) if item in old), len(new))
    added = [item for item in new[first_old:] if item not in old]
    return [*new[:first_old], *now, *added]


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    own = getattr(owner, name, ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if own is ABSENT:
            delattr(owner, name)
        elif getattr(owner, name) is value:  # Else a library has wrapped it, and keeps it.
            setattr(owner, name, own)


class Importer:
    """Its stand-ins pass everything on between imports, as a library may have kept them."""

    def __init__(self, scratch: str) -> None:
        self._scratch = scratch
        self._current: Import | None = None
        self._import, self._register = builtins.__import__, atexit.register
        self._unregister = atexit.unregister
        importer = self

        class Variables(type(os.environ)):  # type: ignore[misc]
            def __getitem__(self, name: str) -> Any:
                importer._note_read(name)
                return super().__getitem__(name)

            def __setitem__(self, name: str, value: str) -> None:
                importer._note_read(name)  # To set what is there already leaves no other trace.
                super().__setitem__(name, value)

            def __iter__(self) -> Any:
                prefix = importer._note_listing()
                return (name for name in super().__iter__() if name.startswith(prefix))

        self._variables = Variables

    def load(self, name: str, place: Place, *, is_in_function: bool) -> Import:
        before, known, traces = log.surroundings(), set(sys.modules), Before()
        is_part = package_of(name) in known
        done = Import(name, place, log.described(before), is_part and is_in_function)
        # So that a warning points at the line that would have imported it.
        statement = compile("__import__(name)", place[0], "eval").replace(co_firstlineno=place[1])
        with ExitStack() as watching:
            for owner, attribute, stand_in in (
                (os.environ, "__class__", self._variables),
                (builtins, "__import__", self._noting_import),
                (atexit, "register", self._register_later),
                (atexit, "unregister", self._register_never),
                (warnings, "_showwarnmsg_impl", done.warned.append),
                (self, "_current", done),
            ):
                watching.enter_context(replaced(owner, attribute, stand_in))
            for number in (2, 1):
                watching.enter_context(_captured(number, self._scratch, done.output.append))
            eval(statement, {"name": name, "__name__": place[2]})
        after = log.surroundings()
        done.changes = {key: (before.get(key), after.get(key)) for key in differing(before, after)}
        done.bindings, done.loggers = list(traces.new_bindings()), traces.new_loggers()
        # The standard library's stay in sight, as we use them too.
        done.modules = {
            name: module
            for name, module in sys.modules.items()
            if name not in known and module is not None and not _is_standard(name)
        }
        return done

    def _note_read(self, name: str) -> None:
        if self._current:
            self._current.reads.add(name)

    def _note_listing(self) -> str:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(sys._getframe(2)))
        prefix = _LISTERS.get(next((name for name in modules if not _is_standard(name)), ""), "")
        if self._current:
            self._current.prefixes += (prefix,)
        return prefix

    @as_importlib
    def _noting_import(self, name: str, *arguments: Any, **options: Any) -> ModuleType:
        if self._current:
            self._current.uses.add(package_of(name))
        return self._import(name, *arguments, **options)

    def _register_later(self, function: Callable[..., Any], /, *given: Any, **named: Any) -> Any:
        if not self._current or _is_standard(sys._getframe(1).f_globals.get("__name__", "")):
            return self._register(function, *given, **named)
        self._current.at_exit.append(partial(function, *given, **named))
        return function

    def _register_never(self, function: Callable[..., Any]) -> None:
        self._unregister(function)
        if self._current:
            self._current.at_exit[:] = [f for f in self._current.at_exit if f.func != function]


def _is_standard(name: str) -> bool:
    return package_of(name) in sys.stdlib_module_names or name.startswith(("_sysconfigdata", "__"))


@contextmanager
def _captured(number: int, folder: str, keep: Callable[[bytes], None]) -> Iterator[None]:
    stream = (sys.stdout, sys.stderr)[number - 1]
    with tempfile.TemporaryFile(dir=folder) as file, open(os.dup(number), "wb") as own:
        os.dup2(file.fileno(), number)
        yield  # After an error, all stays hidden: the process then ends.
        stream.flush()
        os.dup2(own.fileno(), number)
        file.seek(0)
        keep(file.read())
