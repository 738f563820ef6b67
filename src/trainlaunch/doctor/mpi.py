"""Open MPI and ssh. Only the mpi and smddp runners use them, so they need not be installed."""

import os
import pwd
import re
from collections.abc import Iterator

from trainlaunch.doctor.finding import Diagnostic, error, ok, warning
from trainlaunch.doctor.system import System
from trainlaunch.job.packages import installed_version

_OPEN_MPI = "Open MPI 4 or 5 (Debian: openmpi-bin; Amazon Linux: openmpi)"
_CLIENT = "openssh-client (Amazon Linux: openssh-clients)"
_SSH = {"ssh": _CLIENT, "ssh-keygen": _CLIENT, "sshd": "openssh-server"}
_LOAD_MPI = "import mpi4py; mpi4py.rc.initialize = False; import mpi4py.MPI"
# The loader's exit code for a missing library.
_CANNOT_START = 127


def check(system: System) -> Iterator[Diagnostic]:
    mpirun = system.find("mpirun")
    if not mpirun:
        yield warning("mpirun is not on PATH.", f"For MPI and SMDDP jobs, install {_OPEN_MPI}.")
        return
    result = system.run(mpirun, "--version")
    version = re.search(r"\((?:Open MPI|OpenRTE)\) ((\d+)\S*)", result.output)
    if result.problem:
        yield error(f"{mpirun} fails: {result.problem}", f"Reinstall {_OPEN_MPI}.")
    elif not version or int(version[2]) < 4:
        yield warning(
            f"{mpirun} is not Open MPI 4 or later: {result.first_line}",
            f"For MPI and SMDDP jobs, put {_OPEN_MPI} first on PATH.",
        )
    else:
        yield ok(f"Open MPI {version[1]} ({mpirun})")
        if installed_version("mpi4py") and (problem := system.python(_LOAD_MPI).problem):
            yield warning(
                f"mpi4py cannot load MPI: {problem}",
                "Put Open MPI's lib folder on LD_LIBRARY_PATH, or rebuild mpi4py against it.",
            )


def check_ssh(system: System) -> Iterator[Diagnostic]:
    findings = list(_ssh_problems(system))
    yield from findings or [ok("ssh, sshd and ssh-keygen")]


def _ssh_problems(system: System) -> Iterator[Diagnostic]:
    for name, package in _SSH.items():
        program = system.find(name, "usr/sbin")
        if not program:
            yield warning(f"{name} is missing.", f"For MPI on several hosts, install {package}.")
        # They share no version flag, but each answers an unknown one with its usage.
        elif (result := system.run(program, "--help")).code == _CANNOT_START or result.code < 0:
            yield error(f"{program} cannot start: {result.problem}", f"Reinstall {package}.")
    try:
        pwd.getpwuid(os.getuid())
    except KeyError:
        yield warning(
            f"User id {os.getuid()} is not in /etc/passwd, and ssh refuses such a user.",
            f"For MPI on several hosts, add it to the image: useradd --uid {os.getuid()} trainer",
        )
