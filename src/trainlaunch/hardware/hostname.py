"""sagemaker-training's library that makes gethostname() give the job's name for this host."""

import os
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec

_ASK = "import _socket; print(_socket.gethostname())"


def hostname_preload(host: str) -> str | None:
    """Try it first: some builds of it keep any program but Python from starting, and it cannot
    read a large config file, or one outside /opt/ml.
    """
    library = find_spec("gethostname")
    if library and library.origin:
        with suppress(OSError, subprocess.SubprocessError):
            said = subprocess.check_output(
                ("/bin/sh", "-c", 'exec "$@"', "sh", sys.executable, "-I", "-S", "-c", _ASK),
                env={**os.environ, "LD_PRELOAD": library.origin},
                stderr=subprocess.DEVNULL,
            )
            if said.strip() == host.encode():
                return library.origin
    return None
