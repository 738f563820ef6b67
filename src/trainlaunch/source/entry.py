"""Turns the name of an entry point into the command that runs it. Nothing here writes a file."""

import difflib
import itertools
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from unicodedata import normalize

from trainlaunch.errors import JobError
from trainlaunch.job.text import for_os, os_fault
from trainlaunch.source.commands import check_python_source, command_argv, is_python_script

_MAX_FILES_SEARCHED = 20_000
# This finds the folder in a setup.py's package_dir={"": "lib"}.
_PACKAGE_ROOT = re.compile(r"""(?:""|'')\s*:\s*["']([\w./-]+)["']""")
_SET_PROGRAM = "Set sagemaker_program (the estimator's entry_point) to"


@dataclass(frozen=True)
class Entry:
    """How the job's entry point is started."""

    argv: tuple[str, ...]
    """The command to run in the code folder, without the script's arguments."""
    python_args: tuple[str, ...] | None
    """This is `(SCRIPT,)` or `("-m", MODULE)`, or None if the entry point is not Python."""


def shell_entry(command: str, *, has_arguments: bool) -> Entry:
    return Entry(
        ("/bin/bash", "-ec", f'{command} "$@"' if has_arguments else command, "bash"), None
    )


def find_entry(
    code: Path, program: str | None, module: str | None, *, heeds_setup: bool = True
) -> Entry:
    """Find the entry point, or raise a JobError that says what is wrong with its name.

    With `heeds_setup`, a script beside a setup.py runs as a module, as under sagemaker-training.
    """
    name = module or program
    if not name or not name.strip():
        raise JobError(
            f"The job names no entry point. {_SET_PROGRAM} a script in the code folder, "
            "or the setting 'module' to a Python module."
        )
    if fault := os_fault(name):
        raise JobError(f"The entry point {name!r} holds {fault}. Correct the name.")
    try:
        if module:
            return _module_entry(code, _inside(code, module))
        return _program_entry(code, _inside(code, name), heeds_setup)
    except OSError as error:
        raise JobError(
            f"Cannot read the entry point {name!r} in {code}: {error.strerror}. "
            "Check its name and permissions."
        ) from None


def _inside(code: Path, name: str) -> str:
    """Return the name relative to the code folder, however it was spelled."""
    tidied = name.strip().replace("\\", "/")
    # macOS stores an accent apart from its letter, and finds the file by either spelling.
    spellings = [for_os(name), *(for_os(normalize(form, tidied)) for form in ("NFC", "NFD"))]
    spelled = next((one for one in spellings if os.path.lexists(code / one)), for_os(tidied))
    for root in (code.absolute(), code.resolve()):
        relative = os.path.relpath(root / spelled, root)
        if relative.split("/")[0] != "..":
            return relative
    raise JobError(
        f"The entry point {name!r} is outside the code folder {code}. "
        f"{_SET_PROGRAM} a path inside it, such as train.py or bin/train.sh."
    )


def _program_entry(code: Path, name: str, heeds_setup: bool) -> Entry:
    is_file = (code / name).is_file()
    if heeds_setup and (code / "setup.py").is_file() and not name.endswith(".sh"):
        if name.endswith(".py"):
            if _runs_as_module(code, name):
                return _module_entry(code, name)
        elif not is_file or any(_module_file(root, name) for root in _package_roots(code)):
            return _module_entry(code, name)
        elif is_python_script(code / name):
            # Its #! line is ignored, as it may name another Python than the one pip installs to.
            return _script_entry(code, name)
    if not is_file:
        raise _not_found(code, name, f"The entry point {name!r}")
    if not name.endswith(".py"):
        return Entry(command_argv(code, name), None)
    return _script_entry(code, name)


def _script_entry(code: Path, name: str) -> Entry:
    check_python_source(code / name)
    return _python(f"./{name}" if name.startswith("-") else name)


def _package_roots(code: Path) -> list[Path]:
    """Return the folders whose modules can be imported once setup.py has been installed."""
    named = _PACKAGE_ROOT.findall((code / "setup.py").read_text("utf-8", "replace"))
    return [code, *(code / folder for folder in ("src", *named))]


def _runs_as_module(code: Path, script: str) -> bool:
    """Say whether `python -m` would find this script once setup.py has been installed."""
    parts = script.removesuffix(".py").split("/")
    if not (code / script).is_file():
        # setup.py may install it from elsewhere, as in a src layout.
        tail = "/" + "/".join(parts).replace(".", "/")
        tails = (f"{tail}.py", f"{tail}/__main__.py")
        return any(f"/{file}".endswith(tails) for file in _files(code))
    if script.startswith("-") or any("." in part for part in parts):
        return False
    if len(parts) == 1 or (code / parts[0] / "__init__.py").is_file():
        return True
    # A folder without __init__.py loses to an installed module of its name, such as "code".
    rival = PathFinder.find_spec(parts[0], [entry for entry in sys.path if entry])
    return rival is None or rival.origin is None


def _module_entry(code: Path, name: str) -> Entry:
    # "pkg.py" is a module named py only where there is such a file.
    module = (name if _module_file(code, name) else name.removesuffix(".py")).replace("/", ".")
    parts = module.split(".")
    if module.startswith("-") or not all(parts):
        raise JobError(f"{name!r} is not the name of a Python module. Write it like pkg.train.")
    if file := _module_file(code, module):
        check_python_source(file)
    elif (code / parts[0] / "__init__.py").is_file():
        # The code folder is first on sys.path, so no install can supply the rest of this package.
        stem = "/".join(parts)
        wanted = f"{stem}/__main__.py" if (code / stem).is_dir() else f"{stem}.py"
        raise _not_found(code, wanted, f"The module {module!r} ({wanted})")
    return _python("-m", module)


def _module_file(code: Path, module: str) -> Path | None:
    stem = module.replace(".", "/").lstrip("/")
    candidates = (code / stem / "__main__.py", code / f"{stem}.py", code / f"{stem}.pyc")
    return next((file for file in candidates if file.is_file()), None)


def _python(*args: str) -> Entry:
    return Entry((sys.executable, *args), args)


def _not_found(code: Path, name: str, what: str) -> JobError:
    files = list(_files(code))
    if not files:
        return JobError(
            f"{what} is not in {code}, which holds no files. Set sagemaker_submit_directory "
            "(the estimator's source_dir) to the code, or put the code in the image."
        )
    problem = "is a folder" if (code / name).is_dir() else "is not"
    if (code / name).is_symlink() and not (code / name).exists():
        problem = "is a link to a missing file"
    nearest = ", ".join(difflib.get_close_matches(name, files, n=5, cutoff=0))
    return JobError(
        f"{what} {problem} in {code}. The nearest files are: {nearest}. "
        f"{_SET_PROGRAM} a path relative to that folder, or the setting 'module' to a module."
    )


def _files(code: Path) -> Iterator[str]:
    """List a limited number of files, shallow ones first so that data cannot crowd out code."""

    def walk() -> Iterator[str]:
        folders = [""]
        for folder in folders:
            _, subfolders, names = next(os.walk(code / folder), ("", [], []))
            yield from (folder + name for name in sorted(names))
            folders += (
                f"{folder}{name}/"
                for name in sorted(subfolders)
                if not name.startswith((".", "__pycache__"))
                and not (code / folder / name).is_symlink()
            )

    return itertools.islice(walk(), _MAX_FILES_SEARCHED)
