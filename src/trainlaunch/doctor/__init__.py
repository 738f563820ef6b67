"""Checks of an image or machine. torch and its plugins are imported only in child processes."""

from collections.abc import Callable, Iterator, Mapping

from trainlaunch.doctor import collectives, efa, launcher, mpi, neuron, pytorch, signals
from trainlaunch.doctor.finding import Diagnostic
from trainlaunch.doctor.system import System
from trainlaunch.hardware.machine import discover_machine

_CHECKS: dict[str, Callable[[System], Iterator[Diagnostic]]] = {
    "launcher": launcher.check,
    "torch": pytorch.check,
    "devices": pytorch.check_gpus,
    "xla": pytorch.check_xla,
    "neuron": neuron.check,
    "efa": efa.check,
    "mpi": mpi.check,
    "ssh": mpi.check_ssh,
    "signals": signals.check,
}


def examine(
    environ: Mapping[str, str], *, preflight: bool = False
) -> Iterator[tuple[str, Diagnostic]]:
    system = System(environ, discover_machine(environ))
    for topic, check in (_CHECKS | ({"ranks": collectives.check} if preflight else {})).items():
        for finding in check(system):
            yield topic, finding
