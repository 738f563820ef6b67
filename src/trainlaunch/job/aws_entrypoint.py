"""The variables that the entrypoint of AWS's images sets, for a bundle that runs in its place."""

import logging
import os
import shutil
import socket
import subprocess
from collections.abc import Mapping
from pathlib import Path

from trainlaunch.hardware.machine import hostname_preload
from trainlaunch.job.config import Config

log = logging.getLogger("trainlaunch")

_SCRIPTS = Path("/usr/local/bin")
_WRAPPER = "start_with_right_hostname.sh"
# The first adds cuda/compat under an older driver. The second has Hugging Face's defaults.
_CUDA_COMPAT, _HUGGING_FACE = "start_cuda_compat.sh", "hf_optimizations.sh"
_SOURCE = 'for script; do source "$script"; done >&2; env -0'
_OF_THE_SHELL = ("_", "OLDPWD", "PWD", "SHLVL")
_PATIENCE = 60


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


def _set_by(scripts: list[str], environ: Mapping[str, str]) -> dict[str, str]:
    try:
        done = subprocess.run(
            ("bash", "-c", _SOURCE, "bash", *scripts),
            env=environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PATIENCE,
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
