"""Finds out what this machine has: devices, network interfaces and its name.

Nothing here imports torch or raises. What cannot be read counts as absent.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

import psutil

from trainlaunch.hardware.efa_plugin import find_plugin
from trainlaunch.hardware.gpus import count_gpus

_PROBE_TIMEOUT = 60
NEURON_TOOLS = "/opt/aws/neuron/bin"
_PRINT_HOSTNAME = "import _socket; print(_socket.gethostname())"


@dataclass(frozen=True)
class Machine:
    """What was found on a machine. The defaults describe a SageMaker container with no devices."""

    gpus: int = 0
    neuron_cores: int = 0
    logical_core_size: int | None = None
    efa: int = 0
    # The version of NCCL's plugin for EFA. It is None without a plugin, and empty if unknown.
    efa_plugin: tuple[int, ...] | None = None
    # Each interface's IPv4 address. The interface that a job most likely uses comes first.
    interfaces: Mapping[str, str] = field(default_factory=lambda: {"eth0": "", "lo": "127.0.0.1"})
    hostname: str | None = None
    # What NCCL needs to find the plugin: a value for NCCL_NET_PLUGIN, and a folder to search.
    efa_plugin_name: str = ""
    efa_plugin_folder: str = ""


def discover_machine(environ: Mapping[str, str], root: Path = Path("/")) -> Machine:
    gpus = count_gpus(environ)
    cores, size = parse_neuron_ls(_run_neuron_ls(environ))
    drivers = root.glob("sys/class/infiniband/*/device/driver")
    plugin = find_plugin(environ, root) if gpus else None
    return Machine(
        gpus=gpus,
        neuron_cores=cores,
        logical_core_size=size,
        efa=sum(driver.resolve().name == "efa" for driver in drivers),
        efa_plugin=plugin.version if plugin else None,
        efa_plugin_name=plugin.name if plugin else "",
        efa_plugin_folder=plugin.folder if plugin else "",
        interfaces=_interfaces(),
        hostname=socket.gethostname(),
    )


def hostname_preload(host: str) -> str | None:
    """The path of sagemaker-training's library that makes gethostname() return `host`, if it works.

    We try the library first, through a shell. Some builds of it keep any program but Python from
    starting, and it cannot read a config file that is large or outside /opt/ml.
    """
    library = find_spec("gethostname")
    if library and library.origin:
        with suppress(OSError, subprocess.SubprocessError):
            python = (sys.executable, "-I", "-S", "-c", _PRINT_HOSTNAME)
            said = subprocess.check_output(
                ("/bin/sh", "-c", 'exec "$@"', "sh", *python),
                env={**os.environ, "LD_PRELOAD": library.origin},
                stderr=subprocess.DEVNULL,
            )
            if said.strip() == host.encode():
                return library.origin
    return None


def parse_neuron_ls(output: str) -> tuple[int, int | None]:
    """Return the number of logical cores and, if it is stated, of physical cores in each."""
    try:
        listing = json.loads(output)
        devices = listing["devices"] if isinstance(listing, dict) else listing
        size = devices[0].get("logical_neuroncore_config")
        return sum(int(device.get("nc_count", 0)) for device in devices), int(size or 0) or None
    except (ValueError, LookupError, TypeError, AttributeError):
        return 0, None


def _run_neuron_ls(environ: Mapping[str, str]) -> str:
    if program := shutil.which("neuron-ls", path=f"{environ.get('PATH', '')}:{NEURON_TOOLS}"):
        with suppress(OSError, subprocess.SubprocessError):
            done = subprocess.run(
                [program, "-j"], capture_output=True, timeout=_PROBE_TIMEOUT, check=True
            )
            return done.stdout.decode(errors="replace")
    return ""


def _interfaces() -> dict[str, str]:
    """Put those with a default route first, and loopback last. psutil does not give routes."""
    found = {
        name: address.address
        for name, addresses in psutil.net_if_addrs().items()
        for address in reversed(addresses)
        if address.family == socket.AF_INET
    }
    routes: list[list[str]] = []
    with suppress(OSError):
        routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()]
    default = {route[0] for route in routes if route[1:2] == ["00000000"]}
    order = sorted(found, key=lambda name: (name not in default, found[name].startswith("127.")))
    return {name: found[name] for name in order}
