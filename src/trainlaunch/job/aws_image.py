"""Does what an AWS image would have done for the script, where a bundle replaces its entrypoint.

The entrypoint sets some variables. And before 5.1.3, the image's sagemaker-training passes the
arguments through a shell. Jobs depend on that: a value of "" leaves a bare flag, and "1 2" is two
arguments. We read the arguments as that shell would, but a command in a value is never run.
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
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from trainlaunch.hardware.machine import hostname_preload
from trainlaunch.job.config import Config
from trainlaunch.job.job import Job
from trainlaunch.job.packages import installed_version, release_of

log = logging.getLogger("trainlaunch")

_SCRIPTS = Path("/usr/local/bin")
_WRAPPER = "start_with_right_hostname.sh"
# The first script adds cuda/compat under an older driver. The second sets Hugging Face's defaults.
_CUDA_COMPAT, _HUGGING_FACE = "start_cuda_compat.sh", "hf_optimizations.sh"
_ENTRYPOINTS = (_WRAPPER, "sagemaker_entrypoint.sh")
_SOURCES_CUDA_COMPAT = re.compile(rf"(?m)^[^#\n]*(?<!\S)(source|\.) +\S*{re.escape(_CUDA_COMPAT)}")
_SOURCE = 'for script; do source "$script"; done >&2; env -0'
_SHELL_VARIABLES = ("_", "OLDPWD", "PWD", "SHLVL")
_SCRIPT_TIMEOUT = 60

_FIRST_TOOLKIT_WITHOUT_SHELL = (5, 1, 3)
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
    """Return the variables that the image's entrypoint would have set."""
    # cuda/compat breaks the consumer GPUs of a developer's machine.
    is_local = str(config.resources.get("current_instance_type")).startswith("local")
    names = [_CUDA_COMPAT] * (not is_local and _sources_cuda_compat()) + [_HUGGING_FACE]
    scripts = [str(_SCRIPTS / name) for name in names if (_SCRIPTS / name).is_file()]
    variables = _set_by(scripts, environ) if scripts else {}
    host = config.resources["current_host"]
    # The image's wrapper compiles a library that changes gethostname(). We use the toolkit's
    # ready-made one.
    renames = shutil.which(_WRAPPER, os.F_OK, environ.get("PATH")) and socket.gethostname() != host
    if renames and (library := hostname_preload(host)):
        variables["LD_PRELOAD"] = f"{library} {environ.get('LD_PRELOAD', '')}".strip()
    return variables


def as_by_images_toolkit(job: Job) -> Job:
    """Split and expand the job's arguments, if the image's toolkit would have used a shell."""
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
    """Remove quotes, expand variables, split at spaces and match absolute paths, as sh does.

    Text with any other shell syntax stays as it is, as one argument.
    """

    def meaning(found: re.Match[str]) -> str:
        value = found["escaped"] or variables.get(found["name"] or found["braced"])
        return value or found["otherwise"] or ""

    # Each word is a list of pieces, each with whether it was quoted.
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
    """Read a value as a `.sh` entry point got it, which was through two shells.

    The toolkit quoted each value, and then put double quotes around the whole command.
    """
    outer = f'"{shlex.quote(text)}"'
    once = shell_words(outer, variables)
    if once == [outer] or len(once) != 1:
        return [text]
    return shell_words(once[0], variables)


def _sources_cuda_compat() -> bool:
    """Most entrypoints run the script in a child shell, where it changes nothing for the job."""
    for name in _ENTRYPOINTS:
        with suppress(OSError):
            if _SOURCES_CUDA_COMPAT.search((_SCRIPTS / name).read_text(errors="replace")):
                return True
    return False


def _set_by(scripts: list[str], environ: Mapping[str, str]) -> dict[str, str]:
    """Source the scripts in bash, and return the variables that they have changed."""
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
        if value != environ.get(name) and name not in _SHELL_VARIABLES
    }
    if changed:
        log.info("The image's start-up scripts set %s.", ", ".join(sorted(changed)))
    return changed


def _toolkit_uses_shell() -> bool:
    release = release_of(installed_version("sagemaker-training"), parts=3)
    return bool(release) and release < _FIRST_TOOLKIT_WITHOUT_SHELL


def _paths(pieces: list[tuple[str, bool]]) -> list[str]:
    word = "".join(text for text, _ in pieces)
    pattern = "".join(glob.escape(text) if quoted else text for text, quoted in pieces)
    # The code has not been fetched yet, so a relative pattern has nothing to match.
    return (word.startswith("/") and sorted(glob.glob(pattern))) or [word]
