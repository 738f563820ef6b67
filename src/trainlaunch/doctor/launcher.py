"""What trainlaunch itself needs: its settings, and the toolkit that it builds on."""

import platform
import sys
from collections.abc import Iterator

from trainlaunch import __version__
from trainlaunch.doctor.finding import Diagnostic, error, ok, warning
from trainlaunch.doctor.system import System
from trainlaunch.errors import JobError
from trainlaunch.job.paths import Paths
from trainlaunch.job.settings import read_settings, variable_warnings
from trainlaunch.job.toolkit import environment_module


def check(system: System) -> Iterator[Diagnostic]:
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
