"""Notes what a rank imports, and in which surroundings, for the ready rank that may succeed it.

A rank loads this before its script, so it imports only what a new Python has loaded already.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import marshal
import os
import sys

from .own_faults import contained

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

# The file to append to. `scout` has this name too.
VARIABLE = "_TRAINLAUNCH_IMPORT_LOG"
# The engine gives each attempt a new one, and only `@record` reads it, when the script fails.
ERROR_FILE = "TORCHELASTIC_ERROR_FILE"
# Surroundings are the variables and these. No variable's name has a "=".
PATH, FOLDER, CORES = "=sys.path", "=the working directory", "=the CPU affinity"
HANDLERS, LEVEL = "=the root logger's handlers", "=the root logger's level"
FILTERS, SIGNAL = "=the warning filters", "=the handler of signal "
STDOUT, STDERR, HOOK = "=sys.stdout", "=sys.stderr", "=sys.excepthook"
BLOCKED = "=the module "
_WARNING = 30
_STANDARD = os.path.dirname(os.__file__)


def is_ours(variable: str) -> bool:
    return variable.startswith(("_TRAINLAUNCH_", "_trainlaunch_")) or variable == ERROR_FILE


def surroundings() -> dict[str, Any]:
    """What a script may change before an import, and what an import may read or change."""
    root = getattr(sys.modules.get("logging"), "root", None)
    modules = sys.modules.copy() if None in sys.modules.values() else {}
    return {
        **{f"{BLOCKED}{name}": "blocked" for name, module in modules.items() if module is None},
        **{name: value for name, value in os.environ.items() if not is_ours(name)},
        **{f"{SIGNAL}{number}": _signal.getsignal(number) for number in range(1, 32)},
        PATH: sys.path[:],
        FOLDER: os.getcwd(),
        CORES: sorted(os.sched_getaffinity(0)),
        HANDLERS: root.handlers[:] if root else [],
        LEVEL: root.level if root else _WARNING,
        FILTERS: getattr(sys.modules.get("warnings"), "filters", [])[:],
        STDOUT: sys.stdout,
        STDERR: sys.stderr,
        HOOK: sys.excepthook,
    }


def described(found: dict[str, Any]) -> dict[str, Any]:
    """Surroundings as plain data, which two processes can compare."""
    plain = {key: value if type(value) is str else _label(value) for key, value in found.items()}
    path = [entry for entry in found[PATH] if type(entry) is str]
    return plain | {PATH: path, CORES: found[CORES], HANDLERS: bool(found[HANDLERS]), FILTERS: None}


def _label(value: object) -> str:
    if isinstance(value, int):
        return str(int(value))
    if value is sys.__stdout__ or value is sys.__stderr__:
        return "stdout" if value is sys.__stdout__ else "stderr"
    # To ask any other object could run the script's code.
    named: Any = value if type(value) in (type(_label), type(len)) else type(value)
    return f"{named.__module__}.{named.__qualname__}"


def is_import(finder: FrameType) -> bool:
    """Libraries also ask finders what is installed."""
    caller = finder.f_back and finder.f_back.f_back
    return bool(caller and caller.f_code.co_name == "_find_and_load_unlocked")


def append(path: str, **record: object) -> None:
    with open(path, "ab") as file:
        file.write(marshal.dumps(record))


class ImportLog:
    """A finder that finds nothing. It holds no descriptor, as the script may close any."""

    def __init__(self, path: str, seeds: Any) -> None:
        self._seeds = seeds
        self._path = path
        self._owner = os.getpid(), _thread.get_ident()
        self._given = dict(os.environ)
        self._asked: list[str] = []

    def find_spec(self, name: str, *_: Any) -> None:
        with contained:  # After a fault, the next attempt imports it by itself.
            if self._owner == (os.getpid(), _thread.get_ident()) and is_import(sys._getframe()):
                self._note(name, sys._getframe(1))

    def _note(self, name: str, frame: FrameType) -> None:
        package = name.partition(".")[0]
        if package in sys.stdlib_module_names or package in ("trainlaunch", "_trainlaunch"):
            return
        importer = frame
        while importer.f_back and importer.f_code.co_name != "<module>":
            importer = importer.f_back
        if importer.f_globals.get("__name__", "").partition(".")[0] == package:
            os.utime(self._path)  # Ready ranks start once this has stopped.
        else:
            self._note_entry(name, frame)
        self._asked.append(name)

    def _note_entry(self, name: str, frame: FrameType | None) -> None:
        # The library's function that the nearest code of the user's has called, if any.
        stack, entered, is_in_library = [], "", True
        while frame:
            if not frame.f_code.co_filename.startswith("<"):
                file = frame.f_code.co_filename
                if "-packages/" in file and is_in_library:
                    entered = frame.f_code.co_name
                is_in_library &= "-packages/" in file or file.startswith(_STANDARD)
                module = frame.f_globals.get("__name__")
                stack.append((file, frame.f_lineno, module))
            frame = frame.f_back
        modules = [sys.modules.get(asked) for asked in self._asked]
        files = [vars(module).get("__file__") for module in modules if type(module) is type(sys)]
        self._asked = []
        now = described(surroundings())
        changed = {key: value for key, value in now.items() if self._given.get(key) != value}
        append(
            self._path,
            name=name,
            stack=stack[:1] + [place for place in stack[1:] if "-packages/" not in place[0]],
            files=[file for file in files if file and "-packages/" not in file],
            changed=changed | {key: None for key in self._given.keys() - now if not is_ours(key)},
            torch_is_set_up=_torch_is_set_up(),
            is_seeded=self._seeds.are_set(),
            is_in_function=entered not in ("", "<module>", "__getattr__"),
        )


def _torch_is_set_up() -> bool:
    try:
        torch = sys.modules["torch"]
        names = vars(torch)  # While torch loads, a name that is missing would start an import.
        is_joined = names["distributed"].is_initialized()
        return bool(is_joined or names["get_default_dtype"]() != names["float32"])
    except (KeyError, AttributeError):
        return False
