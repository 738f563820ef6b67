"""Reads arguments as the shell does through which sagemaker-training passed them before 5.1.3.

Jobs on such images depend on that: a value of "" leaves a bare flag, and "1 2" is two arguments.
No shell is run here, so a value that would be a command stays text.
"""

import glob
import logging
import os
import re
import shlex
import shutil
import socket
import subprocess
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from trainlaunch.hardware.machine import hostname_preload
from trainlaunch.job.config import Config
from trainlaunch.job.job import Job
from trainlaunch.job.packages import installed_version, release_of

log = logging.getLogger("trainlaunch")

_SCRIPTS = Path("/usr/local/bin")
_WRAPPER = "start_with_right_hostname.sh"
# The first adds cuda/compat under an older driver. The second has Hugging Face's defaults.
_CUDA_COMPAT, _HUGGING_FACE = "start_cuda_compat.sh", "hf_optimizations.sh"
_SOURCE = 'for script; do source "$script"; done >&2; env -0'
_OF_THE_SHELL = ("_", "OLDPWD", "PWD", "SHLVL")
_SCRIPT_TIMEOUT = 60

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


def aws_variables(config: Config, environ: Mapping[str, str]) -> dict[str, str]:
    # cuda/compat breaks the consumer GPUs of a developer's machine.
    is_local = str(config.resources.get("current_instance_type")).startswith("local")
    names = [_HUGGING_FACE] if is_local else [_CUDA_COMPAT, _HUGGING_FACE]
    scripts = [str(_SCRIPTS / name) for name in names if (_SCRIPTS / name).is_file()]
    variables = _set_by(scripts, environ) if scripts else {}
    host = config.resources["current_host"]
    # The wrapper compiles a library for this. The toolkit has one ready.
    renames = shutil.which(_WRAPPER, os.F_OK, environ.get("PATH")) and socket.gethostname() != host
    if renames and (library := hostname_preload(host)):
        variables["LD_PRELOAD"] = f"{library} {environ.get('LD_PRELOAD', '')}".strip()
    return variables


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


def twice_read(text: str, variables: Mapping[str, str]) -> list[str]:
    """For a shell script, the toolkit quoted each value, but put double quotes around them all."""
    outer = f'"{shlex.quote(text)}"'
    once = shell_words(outer, variables)
    if once == [outer] or len(once) != 1:
        return [text]
    return shell_words(once[0], variables)


def _set_by(scripts: list[str], environ: Mapping[str, str]) -> dict[str, str]:
    try:
        done = subprocess.run(
            ("bash", "-c", _SOURCE, "bash", *scripts),
            env=environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SCRIPT_TIMEOUT,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        listing, why = b"", str(error)
    else:
        listing, why = done.stdout, done.stderr.decode(errors="replace").strip()
    if not listing:
        log.warning("Going on without the variables of %s: %s", " and ".join(scripts), why)
    entries = (os.fsdecode(entry).partition("=") for entry in listing.split(b"\0") if entry)
    changed = {
        name: value
        for name, _, value in entries
        if value != environ.get(name) and name not in _OF_THE_SHELL
    }
    if changed:
        log.info("The image's start-up scripts set %s.", ", ".join(sorted(changed)))
    return changed


def _toolkit_uses_shell() -> bool:
    release = release_of(installed_version("sagemaker-training"), parts=3)
    return bool(release) and release < _WITHOUT_SHELL


def _paths(pieces: list[tuple[str, bool]]) -> list[str]:
    word = "".join(text for text, _ in pieces)
    pattern = "".join(glob.escape(text) if quoted else text for text, quoted in pieces)
    # The code is not here yet, so a relative pattern has nothing to match.
    return (word.startswith("/") and sorted(glob.glob(pattern))) or [word]
