"""Runs a job without containers. Each host is a real `train` process, and they use loopback."""

import asyncio
import os
import secrets
import signal
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from trainlaunch.diagnose.failure import exit_code
from trainlaunch.hardware.devices import gpu_ids
from trainlaunch.job.placement import Placement, with_terminal
from trainlaunch.local.description import Description
from trainlaunch.local.layout import Layout
from trainlaunch.process.console import Console
from trainlaunch.process.inherited import Orphans
from trainlaunch.process.relay import Relay, Sink
from trainlaunch.startup import FORWARDED_SIGNALS, SELF, STOP_SIGNALS, is_under_nohup

_PORT_VARIABLES = ("MASTER_PORT", "XLA_COORDINATOR_PORT")
# These variables are not passed on to the hosts, as they would name another job's code.
_FOREIGN = ("SAGEMAKER_PROGRAM", "SAGEMAKER_SUBMIT_DIRECTORY")


async def run_hosts(description: Description, layout: Layout, console: Console, gpus: int) -> int:
    """Start the hosts, pass our signals on to them, and return the job's exit code."""
    orphans = Orphans()
    hosts, cores = description.hosts, sorted(os.sched_getaffinity(0))
    processes: list[asyncio.subprocess.Process] = []
    relays = []
    received: list[int] = []

    def forward(number: int) -> None:
        received.append(number)
        for process in processes:
            with suppress(ProcessLookupError):
                process.send_signal(number)

    for number in (*STOP_SIGNALS, *FORWARDED_SIGNALS, signal.SIGWINCH):
        if not is_under_nohup(number):
            asyncio.get_running_loop().add_signal_handler(number, forward, number)
    with ExitStack() as held:
        shared = _shared_environment(description, held)
        for index, host in enumerate(hosts):
            paths = layout.paths(host)
            layout.write_config(host, description.config(host, "local", "lo"))
            for link, folder in layout.folders(host, paths, description).items():
                if link != folder:
                    link.symlink_to(folder)
            env = {**shared, "SAGEMAKER_BASE_DIR": str(paths.base)}
            if gpus >= len(hosts) > 1:
                env["CUDA_VISIBLE_DEVICES"] = ",".join(gpus_of_host(index, len(hosts), gpus, env))
            # The host inherits this thread's cores, and torch starts a thread for each of them.
            os.sched_setaffinity(0, cores_of_host(index, len(hosts), cores))
            process, own = await start_host(
                (*SELF, "train"), host, hosts, console, env, lend_terminal=len(hosts) == 1
            )
            os.sched_setaffinity(0, cores)
            processes.append(process)
            relays += own
            if set(received) & set(STOP_SIGNALS):
                process.terminate()
        codes = [await process.wait() for process in processes]
    # A host ends its own processes, so some can be left only if a host was killed.
    while min(codes) < 0 and (left := orphans.kill()):
        psutil.wait_procs(left)
    await console.drain(relays)
    return first_failure(codes)


async def start_host(
    argv: Sequence[str],
    host: str,
    hosts: Sequence[str],
    console: Console,
    env: Mapping[str, str] | None = None,
    *,
    lend_terminal: bool = False,
) -> tuple[asyncio.subprocess.Process, list[Relay]]:
    """Start one host's process, and return it with the relays that copy its output to ours."""
    label = f"{host:{len(hosts[-1])}} | " if len(hosts) > 1 else ""
    relays = []

    def connect(fd: int, sink: Sink) -> int:
        if lend_terminal and os.isatty(fd):
            return os.dup(fd)
        readable, writable = os.pipe()
        relays.append(Relay(readable, sink, label))
        return writable

    out_end = connect(1, console.stdout)
    err_end = connect(2, console.stderr)
    # The host has its own session, so that Ctrl-C reaches it only once, through us.
    process = await asyncio.create_subprocess_exec(
        *argv,
        env=env,
        stdin=None if host == hosts[0] else asyncio.subprocess.DEVNULL,
        stdout=out_end,
        stderr=err_end,
        start_new_session=True,
    )
    os.close(out_end)
    os.close(err_end)
    return process, relays


def first_failure(codes: Sequence[int]) -> int:
    return next((exit_code(code) for code in codes if code), 0)


def _shared_environment(description: Description, held: ExitStack) -> dict[str, str]:
    control_port, *ports = (_reserve_port(held) for _ in range(1 + len(_PORT_VARIABLES)))
    placement = Placement(control_port, secrets.token_hex(8), os.getpid())
    # A script finds this environment's `python` and `torchrun`, even if it is not activated.
    path = os.pathsep.join((str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)))
    return {
        **{name: value for name, value in os.environ.items() if name not in _FOREIGN},
        **dict(zip(_PORT_VARIABLES, map(str, ports), strict=True)),
        **with_terminal(placement, description.host_count).to_environ(),
        "PATH": path,
        **description.variables,
    }


def _reserve_port(held: ExitStack) -> int:
    """Bind a free port without listening. The kernel then gives it only to those who name it."""
    holder = held.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("", 0))
    return int(holder.getsockname()[1])


def cores_of_host(index: int, hosts: int, cores: Sequence[int]) -> Sequence[int]:
    """Return a host's share of the cores. If there are too few, hosts take turns at them."""
    each = max(1, len(cores) // hosts)
    first = index * each % len(cores)
    return cores[first : first + each]


def gpus_of_host(index: int, hosts: int, gpus: int, environ: Mapping[str, str]) -> list[str]:
    """Return a host's share of the GPUs, or all of them if there are too few to divide."""
    visible = gpu_ids(environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))))
    each = gpus // hosts
    return visible[index * each : (index + 1) * each] if each else visible[:gpus]
