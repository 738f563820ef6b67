"""Reads arguments as the shell does through which sagemaker-training passed them before 5.1.3.

Jobs on such images depend on that: a value of "" leaves a bare flag, and "1 2" is two arguments.
No shell is run here, so a value that would be a command stays text.
"""

import glob
import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import replace

from trainlaunch.job.job import Job
from trainlaunch.job.packages import installed_version, release_of

_WITHOUT_SHELL = (5, 1, 3)
_VARIABLE = (
    r"\$(?P<name>[A-Za-z_]\w*)|\$\{(?P<braced>[A-Za-z_]\w*)(?::-(?P<otherwise>[\w./:-]*))?\}"
)
_IN_QUOTES = re.compile(rf'\\(?P<escaped>[$`"\\])|{_VARIABLE}', re.ASCII)
_PIECE = re.compile(
    rf"""(?P<plain>[^'"\\$`;&|<>()\n]+)|'(?P<single>[^']*)'|"(?P<double>(?:[^"\\]|\\.)*)"
    |\\(?P<escaped>.)|{_VARIABLE}""",
    re.ASCII | re.VERBOSE,
)


def as_by_images_toolkit(job: Job) -> Job:
    read = {".py": shell_words, ".sh": twice_read}.get(os.path.splitext(job.program or "")[1])
    is_direct = job.platform.get("toolkit_native_launcher_enabled")
    if not read or is_direct or job.settings.args_style != "sagemaker":
        return job
    given = job.arguments[: len(job.arguments) - len(job.settings.args)]
    if not given or not _toolkit_uses_shell():
        return job
    variables = {**job.environ, **job.variables, "PWD": str(job.paths.code)}
    words = (word for text in given for word in read(text, variables))
    return replace(job, arguments=(*words, *job.settings.args))


def _toolkit_uses_shell() -> bool:
    release = release_of(installed_version("sagemaker-training"), parts=3)
    return bool(release) and release < _WITHOUT_SHELL


def twice_read(text: str, variables: Mapping[str, str]) -> list[str]:
    """For a shell script, the toolkit quoted each value, but put double quotes around them all."""
    outer = f'"{shlex.quote(text)}"'
    once = shell_words(outer, variables)
    if once == [outer] or len(once) != 1:
        return [text]
    return shell_words(once[0], variables)


def shell_words(text: str, variables: Mapping[str, str]) -> list[str]:
    """Takes out quotes, fills in variables, splits at spaces, and matches absolute paths."""

    def meaning(found: re.Match[str]) -> str:
        value = found["escaped"] or variables.get(found["name"] or found["braced"])
        return value or found["otherwise"] or ""

    # Each word's pieces, and whether they were quoted.
    words: list[list[tuple[str, bool]]] = [[]]
    position = 0
    if "HOME" in variables and re.match("~(/|$)", text):
        words, position = [[(variables["HOME"], True)]], 1
    while position < len(text):
        if not (piece := _PIECE.match(text, position)):
            return [text]
        position = piece.end()
        if piece.lastgroup == "double":
            words[-1].append((_IN_QUOTES.sub(meaning, piece["double"]), True))
        elif piece.lastgroup in ("single", "escaped"):
            words[-1].append((piece[piece.lastgroup], True))
        else:
            first, *others = re.split(r"[ \t\n]+", piece["plain"] or meaning(piece))
            words[-1] += [(first, False)] * bool(first)
            words += [[(other, False)] * bool(other) for other in others]
    return [path for pieces in words if pieces for path in _paths(pieces)]


def _paths(pieces: list[tuple[str, bool]]) -> list[str]:
    word = "".join(text for text, _ in pieces)
    pattern = "".join(glob.escape(text) if quoted else text for text, quoted in pieces)
    # The code is not here yet, so a relative pattern has nothing to match.
    return (word.startswith("/") and sorted(glob.glob(pattern))) or [word]
