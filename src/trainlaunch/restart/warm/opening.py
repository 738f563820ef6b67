"""Lists a script's opening imports: all that it does before its first statement of another kind.

This reads source, and runs none of it.
"""

import ast
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from pathlib import Path

from trainlaunch.probe.as_main import PRELOAD_FILE, module_of


@dataclass(frozen=True)
class Import:
    """`import module`, or `from module import names`, and where that stands."""

    module: str
    names: tuple[str, ...]
    file: str
    line: int
    importer: str = "__main__"

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    @property
    def is_standard(self) -> bool:
        return self.package in sys.stdlib_module_names

    @property
    def statement(self) -> str:
        names = ", ".join(self.names)
        return f"from {self.module} import {names}" if names else f"import {self.module}"


def opening_imports(
    argv: Sequence[str],
    cwd: str,
    preload: Sequence[str],
    path: Sequence[str],
    follows: Callable[[str, str], bool],
) -> Iterator[Import]:
    """`argv` is a Python's command, `cwd` its working directory, and `path` its `sys.path`.

    `follows` gets a module's name and file. If it says yes, that module's own opening imports take
    its place in the list, and any other statement in it ends the list.
    """
    reader = _Reader(path, follows)
    with suppress(_OtherStatement):
        for name in preload:
            yield from reader.expand(Import(name, (), PRELOAD_FILE, 1))
        if module := module_of(argv):
            # The script's own package is read wherever it is installed.
            yield from reader.expand(Import(module, ("__main__",), "", 0), is_script=True)
        else:
            yield from reader.read(os.path.join(cwd, argv[1]), "__main__", package="")


class _OtherStatement(Exception):
    """Python would now do something that is not an import, or that we cannot read."""


class _Reader:
    def __init__(self, path: Sequence[str], follows: Callable[[str, str], bool]) -> None:
        self._path = list(path)
        self._follows = follows
        self._seen: set[str] = set()

    def read(self, file: str, name: str, package: str) -> Iterator[Import]:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Python gives them when it runs the file.
                tree = ast.parse(Path(file).read_bytes())
        except (OSError, SyntaxError, ValueError):
            raise _OtherStatement from None
        for node in tree.body[ast.get_docstring(tree) is not None :]:
            if isinstance(node, ast.Import):
                for alias in node.names:
                    yield from self.expand(Import(alias.name, (), file, node.lineno, name))
            elif isinstance(node, ast.ImportFrom):
                names = tuple(alias.name for alias in node.names)
                module = _absolute(node, package)
                yield from self.expand(Import(module, names, file, node.lineno, name))
            else:
                raise _OtherStatement

    def expand(self, wanted: Import, *, is_script: bool = False) -> Iterator[Import]:
        """Python imports each package on the way, and then those of the names that are modules."""
        name, folders = "", self._path
        for part in wanted.module.split("."):
            name = f"{name}.{part}".lstrip(".")
            if not (spec := PathFinder.find_spec(part, folders)):
                if is_script or name != part:
                    raise _OtherStatement
                yield wanted  # It is built in, or some other finder has it.
                return
            if spec.origin and not (is_script or self._follows(name, spec.origin)):
                yield wanted
                return
            folders = list(spec.submodule_search_locations or ())
            if spec.origin and name not in self._seen:
                self._seen.add(name)
                package = name if folders else name.rpartition(".")[0]
                yield from self.read(spec.origin, name, package)
        for part in wanted.names:
            if PathFinder.find_spec(part, folders):
                submodule = replace(wanted, module=f"{name}.{part}", names=())
                yield from self.expand(submodule, is_script=is_script)


def _absolute(node: ast.ImportFrom, package: str) -> str:
    try:
        return resolve_name("." * node.level + (node.module or ""), package)
    except ImportError:
        raise _OtherStatement from None
