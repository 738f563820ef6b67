"""Runs the preflight on this machine, as a job with an empty script."""

import re
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from trainlaunch.doctor.finding import Finding, error, ok, warning
from trainlaunch.doctor.system import System
from trainlaunch.hardware.devices import usable_devices
from trainlaunch.job.settings import VARIABLE_PREFIX
from trainlaunch.startup import SELF

_LEVEL = f"{VARIABLE_PREFIX}PREFLIGHT"
# A message of ours: its first line, and the indented ones after it.
_MESSAGE = re.compile(r"^trainlaunch: (?:(warning|error): )?(.*(?:\n  .*)*)", re.MULTILINE)


def check(system: System) -> Iterator[Finding]:
    # An image's settings and switches are meant for its own script.
    foreign = (VARIABLE_PREFIX, "RUN_NEURON_PARALLEL_COMPILE")
    environ = {name: text for name, text in system.environ.items() if not name.startswith(foreign)}
    devices = usable_devices("local", system.machine, environ)
    ranks = devices.gpus or devices.neuron_cores or 2
    level = "compile" if system.environ.get(_LEVEL, "").strip().lower() == "compile" else "true"
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "nothing.py")
        script.write_text("pass\n")
        result = replace(system, environ=environ, timeout=system.timeout * 2).run(
            *(*SELF, "run", str(script), f"--output={folder}/output"),
            *("--runner=torchrun", f"--processes-per-host={ranks}"),
            *(f"--set=preflight={level}", f"--set=preflight_timeout={system.timeout:g}"),
        )
    said = _MESSAGE.findall(result.output)
    for kind, text in said:
        if kind == "warning":
            yield warning(text, "")
        elif text.startswith("The preflight passed"):
            yield ok(text)
    if result.code:
        reasons = [text for kind, text in said if kind == "error"]
        yield error(reasons[0] if reasons else f"The preflight did not run: {result.problem}", "")
