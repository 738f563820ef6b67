"""Reads from the user's source which variables it sets, without running it."""

import ast
import os
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

_NAME = re.compile(r"[A-Za-z_]\w*")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_WRITERS = {"setdefault", "pop", "update", "putenv", "unsetenv"}
# What gives the same answer in every attempt, as long as its arguments do.
_STEADY_NAMES = {"os", "sys", "json", "pathlib", "Path", "environ", "getenv", "multiprocessing"}
_STEADY_NAMES |= {"str", "int", "len", "max", "min", "dict", "range", "__file__", "__name__"}
_STEADY_ATTRIBUTES = {"environ", "getenv", "get", "argv", "cpu_count", "loads", "items", "Path"}
_STEADY_ATTRIBUTES |= {"path", "join", "dirname", "abspath", "realpath", "expanduser", "getcwd"}
_STEADY_ATTRIBUTES |= {"parent", "resolve", "pathsep", "format", "split", "strip", "lower", "index"}


@dataclass(frozen=True)
class Write:
    name: str
    line: int
    in_function: bool


@cache
def unsteady_writes(file: str) -> list[Write]:
    """The writes whose value, or whether they happen, may differ from one attempt to the next."""
    source = _Source(file)
    found = []
    for node in ast.walk(source.tree):
        if (write := _as_write(node)) and not source.is_steady(node, *filter(None, write)):
            in_function = any(isinstance(outer, _FUNCTIONS) for outer in source.around(node))
            line = getattr(node, "lineno", 0)
            found += [Write(name, line, in_function) for name in source.names_for(write[0])]
    return found


def set_before(packages: tuple[str, ...], script: str, *, surely: bool) -> Iterator[str]:
    """The variables that the script changes before it imports one of these packages.

    Any third party's package may import them. `surely` leaves out what is set inside a block.
    """
    changed: list[str] = []
    for statement in _top_level(Path(os.path.realpath(script)), set()):
        for package in _imported(statement):
            if package not in sys.stdlib_module_names:
                yield from changed
            if package in packages:
                return
        own = statement.value if isinstance(statement, ast.Expr) else statement
        for node in [own] if surely else ast.walk(statement):
            key, value = _as_write(node) or (None, None)
            if isinstance(key, ast.Constant) and isinstance(name := key.value, str):
                present = os.environ.get(name)
                is_kept = present is not None and _last_name(_callee(node)) == "setdefault"
                is_same = getattr(value, "value", ...) == present if value else present is None
                changed += [] if is_same or is_kept else [name]
            elif key:
                changed += _words(ast.walk(statement))


def _top_level(file: Path, seen: set[Path]) -> Iterator[ast.stmt]:
    """In the order in which they run, with those of the modules that lie beside the file."""
    seen.add(file)
    for statement in _parsed(str(file)).body:
        for package in _imported(statement):
            if (module := file.with_name(f"{package}.py")) not in seen and module.is_file():
                yield from _top_level(module, seen)
        yield statement


def _words(parts: Iterable[ast.AST]) -> set[str]:
    texts = (part.value for part in parts if isinstance(part, ast.Constant))
    return {text for text in texts if isinstance(text, str) and _NAME.fullmatch(text)}


def _callee(node: ast.AST) -> ast.AST:
    return node.func if isinstance(node, ast.Call) else node


def _imported(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.Import):
        return [alias.name.partition(".")[0] for alias in statement.names]
    if isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
        return [statement.module.partition(".")[0]]
    return []


def _parsed(file: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python gives them itself, with the file's name.
            return ast.parse(Path(file).read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])


def _last_name(node: ast.AST) -> str:
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


def _as_write(node: ast.AST) -> tuple[ast.expr, ast.expr | None] | None:
    """What names the variable, and what gives its value."""
    if isinstance(node, ast.Assign | ast.AugAssign | ast.Delete):
        value = getattr(node, "value", None)
        for target in [node.target] if isinstance(node, ast.AugAssign) else node.targets:
            if isinstance(target, ast.Subscript) and _last_name(target.value) == "environ":
                return target.slice, value
            if _last_name(target) == "environ" and value:
                return value, None
    if not isinstance(node, ast.Call) or (how := _last_name(node.func)) not in _WRITERS:
        return None
    given = [*node.args, *(keyword.value for keyword in node.keywords)]
    is_environ = how.endswith("env") or _last_name(getattr(node.func, "value", node)) == "environ"
    if not (given and is_environ):
        return None
    if how == "update":
        return ast.Tuple([*(ast.Constant(keyword.arg) for keyword in node.keywords), *given]), None
    return given[0], given[1] if given[1:] and how != "pop" else None


class _Source:
    """One file. A name is steady if every value that it gets, anywhere in the file, is."""

    def __init__(self, file: str) -> None:
        self.tree = _parsed(file)
        self._parents: dict[ast.AST, ast.AST] = {}
        self._bindings: dict[str, list[ast.AST]] = defaultdict(list)
        self._steady: dict[str, bool] = {}
        for node in ast.walk(self.tree):
            self._parents |= dict.fromkeys(ast.iter_child_nodes(node), node)
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                self._bindings[node.id].append(node)
            elif isinstance(node, ast.arg):
                self._bindings[node.arg].append(node)

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        while outer := self._parents.get(node):
            yield (node := outer)

    def is_steady(self, place: ast.AST, *values: ast.AST) -> bool:
        outer = list(self.around(place))
        # The condition of an `if` or a `while`, and the subject of a `for` or a `match`.
        deciding = [getattr(n, part, None) for n in outer for part in ("test", "iter", "subject")]
        parts = (part for value in (*values, *filter(None, deciding)) for part in ast.walk(value))
        is_handler = any(isinstance(node, ast.ExceptHandler) for node in outer)
        return not is_handler and all(map(self._is_steady_part, parts))

    def names_for(self, key: ast.expr) -> set[str]:
        """Where the name is computed too, any word of the file's may be it."""
        parts = list(ast.walk(key))
        is_literal = isinstance(key, ast.Constant) or any(isinstance(p, ast.Dict) for p in parts)
        return _words(parts if is_literal else [*parts, *self._parents])

    def _is_steady_part(self, part: ast.AST) -> bool:
        if isinstance(part, ast.Constant):
            return "TORCHELASTIC_" not in str(part.value)
        if isinstance(part, ast.Attribute):
            return part.attr in _STEADY_ATTRIBUTES
        return not isinstance(part, ast.Name) or self._is_steady_name(part.id)

    def _is_steady_name(self, name: str) -> bool:
        if name not in self._bindings:
            return name in _STEADY_NAMES
        if name not in self._steady:
            self._steady[name] = False  # While we look, for a name that depends on itself.
            self._steady[name] = all(map(self._is_steady_binding, self._bindings[name]))
        return self._steady[name]

    def _is_steady_binding(self, target: ast.AST) -> bool:
        outer = next(node for node in self.around(target) if not isinstance(node, ast.Tuple))
        if isinstance(outer, ast.Assign | ast.AnnAssign) and outer.value:
            return self.is_steady(outer, outer.value)
        return isinstance(outer, ast.For | ast.comprehension) and self.is_steady(outer, outer.iter)
