"""EFA. Only jobs on several hosts use it, so nothing here is an error."""

import resource
from collections.abc import Iterator

from trainlaunch.doctor import efa_plugin
from trainlaunch.doctor.efa_plugin import INSTALL
from trainlaunch.doctor.finding import Diagnostic, ok, warning
from trainlaunch.doctor.system import System


def check(system: System) -> Iterator[Diagnostic]:
    fi_info = system.find("fi_info", "opt/amazon/efa/bin")
    if system.machine.efa:
        yield from _devices(system, fi_info)
    else:
        yield ok("no EFA devices" + (", libfabric is installed" if fi_info else ""))
    yield from efa_plugin.check(system, has_libfabric=bool(fi_info))
    yield from _variables(system)


def _devices(system: System, fi_info: str | None) -> Iterator[Diagnostic]:
    machine = system.machine
    devices = f"{machine.efa} EFA device(s)"
    if not fi_info:
        yield warning(f"libfabric is missing, so the {devices} go unused.", INSTALL)
    elif problem := system.run(fi_info, "-p", "efa").problem:
        yield warning(
            f"libfabric cannot open the {devices}: {problem}",
            f"Start the container with --device /dev/infiniband. {INSTALL}",
        )
    else:
        yield ok(devices)
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit != resource.RLIM_INFINITY:
        yield warning(
            f"Locked memory is limited to {limit // 1024} KiB, and EFA locks its buffers.",
            "Start the container with --ulimit memlock=-1.",
        )


def _variables(system: System) -> Iterator[Diagnostic]:
    if system.environ.get("FI_EFA_USE_DEVICE_RDMA") == "1" and not system.machine.neuron_cores:
        yield warning(
            "FI_EFA_USE_DEVICE_RDMA=1 aborts jobs on g4dn, g5 and p3dn, whose EFA has no RDMA.",
            "Remove it from the image. trainlaunch sets it where it is needed.",
        )
    if "RDMAV_FORK_SAFE" in system.environ:
        yield warning(
            "RDMAV_FORK_SAFE is set, which can break EFA on newer kernels.",
            "Remove it from the image.",
        )
