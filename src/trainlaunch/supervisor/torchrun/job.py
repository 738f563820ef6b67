"""Makes a Job and its plans from torchrun's command line. There is no code to fetch or install."""

import hashlib
import os
import signal
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path

from trainlaunch.errors import JobError
from trainlaunch.hardware.devices import usable_devices
from trainlaunch.hardware.machine import Machine
from trainlaunch.job.job import ExitRules, Job
from trainlaunch.job.packages import installed_version
from trainlaunch.job.paths import Paths, make_private
from trainlaunch.job.placement import Placement
from trainlaunch.job.settings import VARIABLE_PREFIX, Settings, variable_warnings
from trainlaunch.planning import with_stages
from trainlaunch.record.latest import TEMPORARY_PREFIX
from trainlaunch.runners import torchrun
from trainlaunch.runners.plan import Plan, Request, Variable
from trainlaunch.source.entry import Entry
from trainlaunch.startup import STOP_SIGNALS, TORCHRUN, is_under_nohup
from trainlaunch.supervisor.torchrun.result import ChannelInfo, RendezvousResult

# The command line takes the place of these settings, or they need SageMaker's folders.
_IGNORED = (
    *("runner", "processes_per_host", "install", "installer", "module", "args_style", "args"),
    *("join_timeout", "share_checkpoints", "compile_cache"),
    *("neuron_precompile", "neuron_precompile_args"),
)
_NEED_ALL_HOSTS = ("max_restarts", "hang_timeout", "check_order", "preflight")
_PYTHON = (sys.executable, "-u")


def make_job(
    result: RendezvousResult,
    given: Settings,
    bound_socket: int,
    environ: Mapping[str, str],
    machine: Machine,
    age: float,
) -> Job:
    host = result.hosts[result.node_rank]
    devices = usable_devices("", machine, environ)
    settings, warnings = _settings(result, given, environ, on_neuron=bool(devices.neuron_cores))
    channel = result.channel
    addresses = dict(zip(result.hosts, result.addresses, strict=False))
    stop_signals = (*STOP_SIGNALS, *(signal.Signals[name] for name in result.options.signals))
    return Job(
        name=channel.job,
        paths=record_paths(channel, result.options.log_dir),
        settings=settings,
        placement=Placement(
            channel.port, addresses=addresses, bound_socket=bound_socket, token=channel.token
        ),
        environ=environ,
        host=host,
        hosts=result.hosts,
        peers=(host,) if result.no_channel else result.hosts,
        master=result.hosts[0],
        machine=machine,
        devices=devices,
        torch_version=installed_version("torch"),
        # The script gets what torchrun would give it, and no default of ours.
        variables={"MASTER_ADDR": result.master_addr, "MASTER_PORT": str(result.master_port)},
        adds_defaults=False,
        exit_rules=ExitRules(
            stop_signals=tuple(filterfalse(is_under_nohup, stop_signals)),
            passes_signal_on=True,
            stop_may_succeed=False,
            leaves_idle_children=True,
        ),
        warnings=tuple(warnings),
        age=age,
    )


async def prepare(job: Job, result: RendezvousResult, scratch: Path) -> tuple[Plan, ...]:
    """The stages use our torchrun runner, and the training uses the user's own command."""
    request = Request(job, _entry(result), job.paths.code, scratch)
    return with_stages(request, torchrun.plan, _as_given(torchrun.plan(request), request, result))


def record_paths(channel: ChannelInfo, log_dir: str) -> Paths:
    """A job's hosts on one machine choose the same folder, so that `report` shows them all."""
    if log_dir not in ("", os.devnull):
        return Paths(Path(log_dir, channel.job).absolute(), Path.cwd(), is_sagemakers=False)
    try:
        base = Path(tempfile.gettempdir(), f"{TEMPORARY_PREFIX}{channel.job}")
    except OSError:
        raise JobError(
            "There is no temporary folder for the job's records. Give --log-dir, or set TMPDIR to "
            "a folder that can be written."
        ) from None
    try:
        make_private(base)
    except OSError:  # Another user has that name. Only the job's hosts can work this one out.
        base = Path(f"{base}-{hashlib.sha256(channel.token.encode()).hexdigest()[:12]}")
    return Paths(base, Path.cwd(), is_sagemakers=False, is_temporary=True)


def _settings(
    result: RendezvousResult, given: Settings, environ: Mapping[str, str], *, on_neuron: bool
) -> tuple[Settings, list[str]]:
    options, warnings = result.options, variable_warnings(environ)
    settings, ignored = _without(given, _IGNORED)
    if ignored:
        names = ", ".join(ignored)
        warnings.append(f"These settings have no effect under trainlaunch torchrun: {names}.")
    settings = replace(
        settings,
        runner="torchrun",
        processes_per_host=len(result.commands),
        max_restarts=options.max_restarts,
        # The hosts have just met, so one that does not appear has been lost.
        join_timeout=settings.host_timeout,
        share_checkpoints=False,
        compile_cache="none",
    )
    if options.shutdown_timeout is not None and f"{VARIABLE_PREFIX}STOP_GRACE" not in environ:
        settings = replace(settings, stop_grace=options.shutdown_timeout)
    if result.no_channel:
        settings, lost = _without(settings, _NEED_ALL_HOSTS)
        lacks = f", and does without {', '.join(lost)}" if lost else ""
        warnings.append(
            f"This host is supervised alone, as {result.no_channel}. It will not learn why another "
            f"host fails{lacks}."
        )
    if settings.warm_start and (options.binds or on_neuron):
        settings = replace(settings, warm_start=False)
        warnings.append("Starting cold: a warm rank would not be bound to its own cores.")
    return settings, warnings


def _without(settings: Settings, names: tuple[str, ...]) -> tuple[Settings, list[str]]:
    """Put these back to their defaults, and say which that has changed."""
    usual = {name: getattr(Settings(), name) for name in names}
    changed = [name for name in names if getattr(settings, name) != usual[name]]
    return replace(settings, **usual), changed


def _entry(result: RendezvousResult) -> Entry:
    command = result.commands[0]
    rest = command[2:] if command[:2] == _PYTHON else ("",)
    is_python = rest[0] == "-m" or os.path.isfile(rest[0])
    return Entry(command, rest[: 2 if rest[0] == "-m" else 1] if is_python else None)


def _as_given(plan: Plan, request: Request, result: RendezvousResult) -> Plan:
    # The launcher gives the ranks these two.
    env = {name: v for name, v in plan.env.items() if name not in ("MASTER_ADDR", "MASTER_PORT")}
    commands, settings = result.commands, request.job.settings
    if (settings.warm_start or settings.preloads) and request.entry.python_args:
        commands = tuple((sys.executable, *command[2:]) for command in commands)
        env["PYTHONUNBUFFERED"] = Variable("1", "in place of -u, which a warm rank cannot be given")
    address = result.master_addr
    address = f"[{address}]" if ":" in address else address
    return replace(
        plan,
        why="the command line is torchrun's",
        hosts=result.hosts,
        world_size=result.world_size,
        script=commands[0],
        own_scripts={str(n): command for n, command in enumerate(commands, result.first_rank)},
        env=env,
        unset=(),
        launcher=(*TORCHRUN, *result.arguments),
        rejoin={
            "job": request.job.name,
            "standalone": False,
            "rdzv_backend": "static",
            "rdzv_endpoint": f"{address}:{result.master_port}",
            "rdzv_id": result.run_id,
            "node_rank": result.node_rank,
            "nproc_per_node": str(len(commands)),
        },
        # With no channel, only torchrun's own barrier keeps the store up for the other hosts.
        await_launcher=bool(result.no_channel),
        warnings=(),
    )
