"""Checks that trainlaunch can start a job here, and that a stop signal would reach the job."""

import json
import platform
import re
import shlex
import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import psutil

from trainlaunch import __version__
from trainlaunch.diagnose.verdict import summary
from trainlaunch.doctor.system import Diagnostic, System, error, ok, warning
from trainlaunch.errors import JobError
from trainlaunch.hardware.devices import usable_devices
from trainlaunch.job.paths import Paths
from trainlaunch.job.settings import VARIABLE_PREFIX, read_settings, variable_warnings
from trainlaunch.job.toolkit import environment_module
from trainlaunch.process.signals import handles
from trainlaunch.record.reading import read_records
from trainlaunch.serial import load
from trainlaunch.stages.preflight.contract import REMARKS_VARIABLE, Remark
from trainlaunch.startup import SELF

_SHELLS = ("sh", "bash", "dash", "ash", "ksh", "zsh", "busybox")
_ENTRYPOINT_REMEDY = (
    'Use ENTRYPOINT ["trainlaunch"], or end the wrapper with: exec trainlaunch "$@"'
)

_PREFLIGHT_VARIABLE = f"{VARIABLE_PREFIX}PREFLIGHT"


def check(system: System) -> Iterator[Diagnostic]:
    """Check the settings in the environment, and the toolkit that trainlaunch builds on."""
    yield ok(f"trainlaunch {__version__}, Python {platform.python_version()} ({sys.executable})")
    try:
        read_settings({}, system.environ)
    except JobError as bad:
        yield error(str(bad), "Correct or remove the variable, in the image's ENV or the shell.")
    for text in variable_warnings(system.environ):
        yield warning(text, "If one was meant as a setting, correct its name.")
    try:
        environment_module(Paths.from_environ(system.environ))
    except Exception as failure:
        yield error(
            f"sagemaker-training cannot be imported: {type(failure).__name__}: {failure}",
            "Run: pip install --force-reinstall 'sagemaker-training>=5.1,<6' (it needs gcc).",
        )


def check_stop_signal(system: System) -> Iterator[Diagnostic]:
    """Look for a shell as PID 1, which is the only process that gets the stop signal."""
    try:
        first = psutil.Process(1)
        argv = first.cmdline()
    except psutil.Error:  # This is macOS, or /proc hides other users' processes.
        argv = []
    if not argv or Path(argv[0]).name not in _SHELLS or not _wraps(first, argv):
        yield ok("no shell wrapper as PID 1")
    elif handles(first, signal.SIGTERM):
        yield warning(
            f"PID 1 is a shell ({shlex.join(argv)}). It catches SIGTERM, but the job can save "
            "on a stop only if the shell passes it on at once.",
            _ENTRYPOINT_REMEDY,
        )
    else:
        yield error(
            f"PID 1 is a shell ({shlex.join(argv)}) that swallows SIGTERM, so a stopped job "
            "is killed before it can save.",
            _ENTRYPOINT_REMEDY,
        )


def check_collectives(system: System) -> Iterator[Diagnostic]:
    """Run the preflight on this machine, as a job with an empty script."""
    # An image's settings and switches are meant for its own script.
    foreign = (VARIABLE_PREFIX, "RUN_NEURON_PARALLEL_COMPILE")
    environ = {name: text for name, text in system.environ.items() if not name.startswith(foreign)}
    devices = usable_devices("local", system.machine, environ)
    ranks = devices.gpus or devices.neuron_cores or 2
    level = (
        "compile"
        if system.environ.get(_PREFLIGHT_VARIABLE, "").strip().lower() == "compile"
        else "true"
    )
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "nothing.py")
        script.write_text("pass\n")
        remarks = Path(folder, "remarks")
        remarks.touch()
        environ[REMARKS_VARIABLE] = str(remarks)
        environ["XDG_STATE_HOME"] = folder  # This is not to become the user's latest job.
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


def _wraps(shell: psutil.Process, argv: Sequence[str]) -> bool:
    """True if the shell was given our command as the container's arguments, or runs a job.

    An image builder's `sh -c` and a login shell do neither, and say nothing about the entrypoint.
    """
    handed = [word for before, word in pairwise(argv) if not re.fullmatch("-[a-z]*c", before)]
    if "doctor" in " ".join(handed).split():
        return True
    return any(map(_is_job, shell.children(recursive=True)))


def _is_job(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        # `trainlaunch run` signals its own jobs, so a shell above it does no harm.
        under_run = any(_runs(parent, "run") for parent in process.parents())
        return _runs(process, "train") and not under_run
    return False


def _runs(process: psutil.Process, command: str) -> bool:
    return any(
        "trainlaunch" in Path(word).name and following == command
        for word, following in pairwise(process.cmdline())
    )
