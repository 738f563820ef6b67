"""Runs the preflight on this machine, as a job with an empty script."""

import json
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from trainlaunch.diagnose.reason import summary
from trainlaunch.doctor.finding import Diagnostic, error, ok, warning
from trainlaunch.doctor.system import System
from trainlaunch.errors import JobError
from trainlaunch.hardware.devices import usable_devices
from trainlaunch.job.settings import VARIABLE_PREFIX
from trainlaunch.report.reading import read_records
from trainlaunch.serial import load
from trainlaunch.stages.preflight.contract import REMARKS_VARIABLE, Remark
from trainlaunch.startup import SELF

_LEVEL = f"{VARIABLE_PREFIX}PREFLIGHT"


def check(system: System) -> Iterator[Diagnostic]:
    # An image's settings and switches are meant for its own script.
    foreign = (VARIABLE_PREFIX, "RUN_NEURON_PARALLEL_COMPILE")
    environ = {name: text for name, text in system.environ.items() if not name.startswith(foreign)}
    devices = usable_devices("local", system.machine, environ)
    ranks = devices.gpus or devices.neuron_cores or 2
    level = "compile" if system.environ.get(_LEVEL, "").strip().lower() == "compile" else "true"
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "nothing.py")
        script.write_text("pass\n")
        remarks = Path(folder, "remarks")
        remarks.touch()
        environ[REMARKS_VARIABLE] = str(remarks)
        result = replace(system, environ=environ, timeout=system.timeout * 2).run(
            *(*SELF, "run", str(script), f"--output={folder}/output"),
            *("--runner=torchrun", f"--processes-per-host={ranks}"),
            *(f"--set=preflight={level}", f"--set=preflight_timeout={system.timeout:g}"),
        )
        lines = remarks.read_text().splitlines()
        try:
            (record,), _ = read_records(Path(folder, "output"))
        except JobError:
            yield error(f"The preflight did not run: {result.problem}", "")
            return
    for text in record.plan.warnings if record.plan else ():
        yield warning(text, "")
    for remark in (load(Remark, json.loads(line)) for line in lines):
        yield warning(remark.text, "") if remark.is_warning else ok(remark.text)
    if result.code:
        reason = summary(record.verdict) if record.verdict else ""
        yield error(reason or f"The preflight did not end: {result.problem}", "")
