"""`trainlaunch doctor`'s checks of an image or a machine.

torch and its plugins are imported only in child processes, so that a crash there becomes a finding.
"""

from collections.abc import Callable, Iterator, Mapping

from trainlaunch.doctor import launcher, network, neuron, pytorch
from trainlaunch.doctor.system import Diagnostic, System
from trainlaunch.hardware.machine import discover_machine

_CHECKS: dict[str, Callable[[System], Iterator[Diagnostic]]] = {
    "launcher": launcher.check,
    "torch": pytorch.check,
    "devices": pytorch.check_gpus,
    "xla": pytorch.check_xla,
    "neuron": neuron.check,
    "efa": network.check_efa,
    "mpi": network.check_mpi,
    "ssh": network.check_ssh,
    "signals": launcher.check_stop_signal,
}


def examine(
    environ: Mapping[str, str], *, preflight: bool = False
) -> Iterator[tuple[str, Diagnostic]]:
    """Run every check, and yield each finding with its topic."""
    system = System(environ, discover_machine(environ))
    for topic, check in (
        _CHECKS | ({"ranks": launcher.check_collectives} if preflight else {})
    ).items():
        for finding in check(system):
            yield topic, finding
