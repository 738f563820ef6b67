"""The installed torchrun, with an agent that starts keepers in place of the script.

For the first launch it does the user's rendezvous, tells the supervisor whom it has met, and waits.
A later launch is a new process, which rejoins those hosts by static rendezvous. Either way the
ranks' variables, log files and tee are torchrun's own work.
"""

import gc
import importlib
import logging
import os
import signal
import sys
import time
from argparse import Namespace
from contextlib import suppress
from types import ModuleType
from typing import Any, NoReturn

from trainlaunch.probe.keeper import COMMAND as KEEPER
from trainlaunch.restart.warm.link import ATTEMPT_VARIABLE, StandbyLink
from trainlaunch.restart.warm.torchrun import await_store, leave_out_tensors
from trainlaunch.serial import dump, load
from trainlaunch.startup import FINISH_SIGNAL, FORWARDED_SIGNALS, STOP_SIGNALS, hold_signals
from trainlaunch.supervisor.torchrun.endpoint import Meeting, is_listening
from trainlaunch.supervisor.torchrun.handshake import Handshake
from trainlaunch.supervisor.torchrun.result import ChannelInfo, RendezvousResult, TorchrunOptions

_WHOLE_TORCH = "_TRAINLAUNCH_WHOLE_TORCH"
# Only a host that is supervised alone gets to torchrun's exit barrier. The others have yet to read
# from its store that the barrier is complete.
_STORE_LINGER = 1.0
_TRUE = ("1", "true", "t", "yes", "y")


def main() -> NoReturn:
    hold_signals()  # Slurm and systemd may signal every process, and the supervisor decides.
    run = _import_torchrun()
    link = StandbyLink()
    if not run:
        link.quit(obstacle=f"{sys.executable} cannot import torch.distributed.run")
    parser = run.get_args_parser()
    parser.prog = "trainlaunch torchrun"
    torchruns_help = parser.format_help
    parser.format_help = lambda: f"{torchruns_help()}\n{link.order['help']}\n"
    if "PET_MAX_RESTARTS" not in os.environ:
        parser.set_defaults(max_restarts=link.order.get("max_restarts", 0))
    args = parser.parse_args(link.order["argv"][3:])
    if why := obstacle(args):
        link.quit(obstacle=why)
    if rejoin := link.order.get("rejoin"):
        vars(args).update(rejoin)
        link.wait_for_go()
        if args.node_rank:
            address, _, port = args.rdzv_endpoint.rpartition(":")
            await_store(address.strip("[]"), int(port))
    elif not args.standalone:
        link.tell(signals=stop_signals(args))
        with suppress(ValueError, OSError):  # torchrun will say what is wrong with the endpoint.
            link.tell(meeting=dump(_meeting(args)))
    launcher: Any = sys.modules["torch.distributed.launcher.api"]
    launcher.LocalElasticAgent = _agent(launcher.LocalElasticAgent, args, None if rejoin else link)
    run.run(args)
    time.sleep(_STORE_LINGER)
    _exit()


def _import_torchrun() -> ModuleType | None:
    is_whole = os.environ.pop(_WHOLE_TORCH, None)
    if not is_whole:
        leave_out_tensors()
    gc.disable()  # The import makes no garbage, and collecting would only slow it down.
    try:
        return importlib.import_module("torch.distributed.run")
    except Exception:
        if not is_whole:  # A back end of torch's may need what we left out.
            os.execve(sys.executable, sys.orig_argv, os.environ | {_WHOLE_TORCH: "1"})
        return None
    finally:
        gc.freeze()
        gc.enable()


def _meeting(args: Namespace) -> Meeting:
    utils = importlib.import_module("torch.distributed.elastic.rendezvous.utils")
    is_static = args.rdzv_backend == "static"
    endpoint = args.rdzv_endpoint
    if is_static and not endpoint:
        endpoint = f"{args.master_addr}:{args.master_port or 29500}"
    host, port = utils.parse_rendezvous_endpoint(endpoint, default_port=29400)
    given = utils._parse_rendezvous_config(args.rdzv_conf).get("is_host")
    if is_static:
        opens = args.node_rank == 0
    else:
        opens = given.lower() in _TRUE if given else utils._matches_machine_hostname(host)
    nodes = int(args.nnodes.partition(":")[0])
    was_taken = opens and is_listening("localhost", port)
    return Meeting(host, port, nodes, is_static, opens, was_taken, args.log_dir or "")


def _agent(base: Any, args: Namespace, link: StandbyLink | None) -> Any:
    """Subclass torchrun's agent. Only the agent of the first rendezvous has a `link`."""

    class Agent(base):  # type: ignore[misc]
        def _assign_worker_ranks(self, store: Any, node_rank: int, nodes: int, spec: Any) -> Any:
            if link:
                link.tell(leads=node_rank == 0 and nodes > 1)
                own = load(ChannelInfo, link.order["channel"])
                self.handshake = Handshake(store, node_rank, nodes, own)
            return super()._assign_worker_ranks(store, node_rank, nodes, spec)

        def _start_workers(self, group: Any) -> Any:
            spec = group.spec
            if link:
                self.handshake.complete(group.master_addr)
                # This poll would fail when the c10d store's host ends, and bury the real cause.
                spec.rdzv_handler.num_nodes_waiting = lambda: 0
                link.tell(idle=dump(_result(link.order["argv"], args, group, self.handshake)))
                link.wait_for_go()
            _name_log_folder(self._logs_specs, self.handshake.channel.job if link else args.job)
            spec.entrypoint, spec.args = KEEPER[0], KEEPER[1:]
            # So torchrun numbers this attempt's logs as we do, and has no restart of its own left.
            spec.max_restarts = int(os.environ[ATTEMPT_VARIABLE]) - 1
            self._remaining_restarts = 0
            signal.signal(FINISH_SIGNAL, self.finish)
            return super()._start_workers(group)

        def finish(self, *_: object) -> None:
            """The ranks have ended. torchrun's shutdown passes on the rest of what they wrote."""
            logging.disable()
            self._shutdown(signal.SIGKILL)
            _exit()

    return Agent


def _name_log_folder(logs: Any, job: str) -> None:
    """torchrun names its folder RUN_ID_RANDOM. Put the job's name between, as ours has that."""
    if make := getattr(logs, "_make_log_dir", None):
        logs._make_log_dir = lambda parent, run_id: make(parent, f"{run_id}_{job}")


def _result(argv: list[str], args: Namespace, group: Any, handshake: Handshake) -> RendezvousResult:
    spec, workers = group.spec, group.workers
    substitute = sys.modules["torch.distributed.elastic.utils"].macros.substitute
    program = (sys.executable, "-u") if args.run_path else (spec.entrypoint,)
    return RendezvousResult(
        arguments=tuple(argv[3:]),
        options=read_options(args, binds=bool(getattr(spec, "numa_options", None))),
        channel=handshake.channel,
        hosts=handshake.hosts,
        addresses=handshake.addresses,
        no_channel=handshake.no_channel,
        node_rank=group.group_rank,
        master_addr=group.master_addr,
        master_port=group.master_port,
        run_id=spec.rdzv_handler.get_run_id(),
        world_size=workers[0].world_size,
        first_rank=workers[0].global_rank,
        commands=tuple(
            (*program, *substitute(list(spec.args), str(worker.local_rank))) for worker in workers
        ),
    )


def _exit() -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)


def obstacle(args: Namespace) -> str:
    """Say what keeps us from supervising this command, if anything does."""
    torchrun = sys.modules["torch.distributed.run"]
    group = sys.modules["torch.distributed.elastic.agent.server.api"].WorkerGroup
    least, most = torchrun.parse_min_max_nnodes(args.nnodes)
    known = {number.name for number in STOP_SIGNALS + FORWARDED_SIGNALS}
    if least != most:
        return f"--nnodes={args.nnodes} is elastic"
    if args.rdzv_backend not in ("static", "c10d") and not args.standalone:
        return f"the rendezvous back end is {args.rdzv_backend}"
    if others := [name for name in stop_signals(args) if name not in known]:
        return f"--signals-to-handle has {others[0]}"
    if not hasattr(group, "master_addr"):
        return f"torch {sys.modules['torch'].__version__} is older than 2.4"
    return ""


def read_options(args: Namespace, *, binds: bool) -> TorchrunOptions:
    """Which options there are depends on the version of torch."""
    timeout = getattr(args, "shutdown_timeout", None)
    if timeout is None and hasattr(args, "shutdown_timeout"):
        timeout = os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT")
    is_plain = args.redirects == args.tee == "0" and not args.local_ranks_filter
    return TorchrunOptions(
        log_dir=args.log_dir or "",
        max_restarts=args.max_restarts,
        shutdown_timeout=None if timeout is None else int(timeout),
        signals=stop_signals(args),
        redirects=bool(args.logs_specs) or not is_plain,
        binds=binds,
    )


def stop_signals(args: Namespace) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, getattr(args, "signals_to_handle", "").split(","))))
