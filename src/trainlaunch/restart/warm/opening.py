"""Finds out what a script imports first, and whether each module is the user's or a library's.

The opening imports are all that a script does before its first statement of another kind. This file
reads source, and runs none of it. The supervisor, forks and ready ranks all use it.
"""

import ast
import json
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from pathlib import Path

from trainlaunch.probe import bootstrap
from trainlaunch.probe.as_main import PRELOAD_FILE, module_of, script_folder

_INSTALLED = (".dist-info", ".egg-info", ".egg-link", ".pth", ".py", ".so")


@dataclass(frozen=True)
class Import:
    """One `import module` or `from module import names`, and its place in the source."""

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
    """List the opening imports of the Python command `argv`, whose `sys.path` is `path`.

    `follows` gets a module's name and file. If it says yes, that module's own opening imports take
    its place in the list, and any other statement in that module ends the list.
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


def code_folders(argv: Sequence[str], env: Mapping[str, str], cwd: str) -> list[str]:
    """List the entries that a rank has on `sys.path` and that our own Pythons do not."""
    first = [e for e in env.get("PYTHONPATH", "").split(os.pathsep) if e != bootstrap.SITE][:1]
    # The code folder comes first on PYTHONPATH, except in a job of ModelTrainer's.
    code = [entry for entry in first if entry and os.path.realpath(entry) == cwd]
    return [cwd if module_of(argv) else script_folder(None, os.path.join(cwd, argv[1])), *code]


def enter_code(argv: Sequence[str]) -> str | None:
    """Put the user's code on `sys.path`. If it shadows a module that is loaded, say so."""
    sys.path[:0] = folders = code_folders(argv, os.environ, os.getcwd())
    loaded = sys.modules.keys() - {"__main__"} | {"sitecustomize"}
    for folder in folders:
        for file in os.listdir(folder):
            is_package = os.path.exists(os.path.join(folder, file, "__init__.py"))
            if file.removesuffix(".py") in loaded and (is_package or file.endswith(".py")):
                return f"the code has its own {file}"
    return None


class Ownership:
    """Tells the user's own modules from libraries.

    A library is anything that was installed, unless it was installed from the job's folders. A
    package that is only on the path counts as a library if it is outside those folders and `named`.
    """

    def __init__(
        self, job_folders: Sequence[str], named: Sequence[str], path: Sequence[str]
    ) -> None:
        own = [os.path.realpath(folder) for folder in job_folders]
        path = [os.path.realpath(entry) for entry in path]
        outside = [entry for entry in path if not _is_in(entry, own)]
        packages = {name.partition(".")[0] for name in named}
        self._libraries = [
            *(entry for entry in path if entry.endswith("-packages")),
            # `pip install --target` leaves such a folder.
            *(entry for entry in outside if any(Path(entry).glob("*.dist-info"))),
            *(f"{at}/{name}{end}" for at in outside for name in packages for end in ("", ".py")),
            *(entry for entry in path if entry.endswith("lib-dynload")),
            os.path.dirname(os.path.realpath(os.__file__)),
        ]
        self._own = [*own, *_installed_from(own)]

    def is_users(self, file: str) -> bool:
        """The nearest folder decides, as the user's and a library's may lie inside each other."""
        path = Path(os.path.realpath(file))
        for folder in map(str, (path, *path.parents)):
            if folder in self._own or folder in self._libraries:
                return folder in self._own
        # An environment may consist of links into a package store, so try the unresolved path too.
        return not _is_in(file, self._libraries)

    def installed(self) -> list[set[str]]:
        """List the libraries. The list changes when a package is installed, upgraded or removed."""
        listings = map(os.listdir, filter(os.path.isdir, self._libraries))
        return [{name for name in names if name.endswith(_INSTALLED)} for names in listings]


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
                warnings.simplefilter("ignore")  # Python warns again when it runs the file.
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
        """Follow an import as Python does: each package on the way, then any named submodules."""
        name, folders = "", self._path
        for part in wanted.module.split("."):
            name = f"{name}.{part}".lstrip(".")
            if not (spec := PathFinder.find_spec(part, folders)):
                if is_script or name != part:
                    raise _OtherStatement
                yield wanted  # The module is built in, or another finder provides it.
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


def _is_in(path: str, folders: list[str]) -> bool:
    return any(Path(path).is_relative_to(folder) for folder in folders)


def _installed_from(folders: list[str]) -> Iterator[str]:
    """List the files of the projects that were installed from the user's source."""
    # These are imported here because the fork server loads this file, and has no use for them.
    from importlib import metadata
    from urllib.parse import unquote, urlparse

    for distribution in metadata.distributions():
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        source = os.path.realpath(unquote(urlparse(origin.get("url", "")).path))
        if "dir_info" in origin and _is_in(source, folders):
            yield from (os.path.realpath(str(file.locate())) for file in distribution.files or ())
