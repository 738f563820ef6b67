"""Finds the command for a shell script or another executable.

The file may have lost its run bit in a zip file, or have been saved on Windows. It is never edited.
"""

import ast
import json
import logging
import os
import re
import shlex
import sys
import warnings
from pathlib import Path

from trainlaunch.errors import JobError

logger = logging.getLogger("trainlaunch")

_SHELLS = {"sh", "ash", "bash", "dash", "ksh", "zsh"}
_PYTHON = re.compile(r"python[0-9.]*")
_SYSTEM_FOLDERS = ("/bin", "/usr/bin", "/usr/local/bin")
_HEAD_BYTES = 64 * 1024
_CLEANER = Path(__file__).with_name("clean_script.py")


def command_argv(code: Path, name: str) -> tuple[str, ...]:
    """Return the command that runs the file `name` from the code folder."""
    script = f"./{name}"
    head = _head(code / name)
    can_execute = os.access(code / name, os.X_OK)
    if head.startswith(b"\x7fELF"):
        if can_execute:
            return (script,)
        return ("/bin/sh", "-c", 'chmod +x "$0" && exec "$0" "$@"', script)

    encoding = json.detect_encoding(head)
    text = head.decode(encoding, "replace")
    first_line = text.replace("\r", "\n").partition("\n")[0]
    if "\0" in first_line or head.startswith((b"MZ\x90", b"\xcf\xfa\xed\xfe")):
        raise JobError(
            f"The entry point {code / name} is neither a script nor a Linux executable. "
            "Name a script, or build the program for Linux."
        )
    if name.endswith(".ipynb") and not first_line.startswith("#!"):
        raise JobError(
            f"The entry point {code / name} is a notebook. "
            "Convert it with 'jupyter nbconvert --to script', and name the script."
        )
    named = _interpreter(first_line)
    interpreter = named or ("/bin/sh",)
    # Only the first line counts. A later CR may be deliberate, as in a here-document.
    is_clean = encoding == "utf-8" and not text.startswith("\r", len(first_line))
    if is_clean and named and can_execute and os.path.exists(code / named[0]):
        return (script,)
    if is_clean or not _is_shell(interpreter):
        _refuse_wide_text(code / name, encoding, interpreter[-1])
        return (*interpreter, script)

    logger.info(
        "%s has Windows line ends or a byte-order mark, so its shell is given a clean copy. "
        "Scripts that it calls must be saved as plain UTF-8 with LF line ends.",
        name,
    )
    cleaner = shlex.join((sys.executable, "-IS", str(_CLEANER)))
    options = (word for word in interpreter if word not in ("-", "--"))
    return (*options, "-c", f'eval "$({cleaner} "$0" {encoding} || echo exit 126)"', script)


def is_python_script(path: Path) -> bool:
    """Say whether our Python should run a file, judging by its #! line or else by its syntax."""
    head = _head(path)
    lines = head.decode(json.detect_encoding(head), "replace").splitlines()
    if named := _interpreter("".join(lines[:1])):
        program = Path(named[0])
        if program.name == "env":
            words = "".join(named[1:]).split()
            return any(_PYTHON.fullmatch(word) for word in words[:2])
        # A script that names the Python of another environment must run with that Python.
        usual = str(program.parent) in (*_SYSTEM_FOLDERS, os.path.dirname(sys.executable))
        return bool(_PYTHON.fullmatch(program.name)) and (usual or not program.exists())
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse("\n".join(lines) if len(head) < _HEAD_BYTES else path.read_bytes())
    except (SyntaxError, ValueError, RecursionError):
        return False
    # A shell script such as `make -j4` is valid Python too.
    return any(isinstance(n, ast.Import | ast.ImportFrom | ast.Call) for n in ast.walk(tree))


def check_python_source(path: Path) -> None:
    if path.suffix != ".pyc":
        _refuse_wide_text(path, json.detect_encoding(_head(path)), "Python")


def _refuse_wide_text(path: Path, encoding: str, reader: str) -> None:
    if not encoding.startswith("utf-8"):
        raise JobError(
            f"The entry point {path} is saved as {encoding[:6].upper()}, which {reader} cannot "
            "read. Save it as UTF-8."
        )


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def _interpreter(first_line: str) -> tuple[str, ...]:
    """Split a #! line as the kernel does, into a path and at most one argument."""
    if not first_line.startswith("#!"):
        return ()
    return tuple(first_line[2:].strip().split(maxsplit=1))


def _is_shell(interpreter: tuple[str, ...]) -> bool:
    return any(os.path.basename(word) in _SHELLS for word in " ".join(interpreter).split())
