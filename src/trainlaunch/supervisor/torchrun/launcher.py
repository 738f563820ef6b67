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
from types import ModuleType
from typing import Any, NoReturn

from trainlaunch.job.gathering import Gathering, Invitation
from trainlaunch.probe.keeper import COMMAND as KEEPER
from trainlaunch.restart.warm.link import ATTEMPT_VARIABLE, Link
from trainlaunch.restart.warm.torchrun import await_store, leave_out_tensors
from trainlaunch.serial import dump, load
from trainlaunch.startup import FINISH_SIGNAL, hold_signals
from trainlaunch.supervisor.torchrun.greetings import Greetings
from trainlaunch.supervisor.torchrun.options import obstacle, read_options, stop_signals

_WHOLE_TORCH = "_TRAINLAUNCH_WHOLE_TORCH"
# Only a host that is supervised alone gets to torchrun's exit barrier. The others have yet to read
# from its store that the barrier is complete.
_STORE_LINGER = 1.0


def main() -> NoReturn:
    hold_signals()  # Slurm and systemd may signal every process, and the supervisor decides.
    run = _import_torchrun()
    link = Link()
    if not run:
        link.quit(obstacle=f"{sys.executable} cannot import torch.distributed.run")
    parser = run.get_args_parser()
    parser.prog = "trainlaunch torchrun"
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
        meeting = args.rdzv_endpoint or f"{args.master_addr}:{args.master_port or 29500}"
        link.tell(meeting=meeting, signals=stop_signals(args))
    launcher: Any = sys.modules["torch.distributed.launcher.api"]
    launcher.LocalElasticAgent = _agent(launcher.LocalElasticAgent, args, None if rejoin else link)
    run.run(args)
    time.sleep(_STORE_LINGER)
    _exit()


def _import_torchrun() -> ModuleType | None:
    is_whole = os.environ.pop(_WHOLE_TORCH, None)
    if not is_whole:
        leave_out_tensors()
    gc.disable()  # As in the fork server.
    try:
        return importlib.import_module("torch.distributed.run")
    except Exception:
        if not is_whole:  # A back end of torch's may need what we left out.
            os.execve(sys.executable, sys.orig_argv, os.environ | {_WHOLE_TORCH: "1"})
        return None
    finally:
        gc.freeze()
        gc.enable()


def _agent(base: Any, args: Namespace, link: Link | None) -> Any:
    """With a `link`, it is for the first rendezvous."""

    class Agent(base):  # type: ignore[misc]
        def _assign_worker_ranks(self, store: Any, node_rank: int, nodes: int, spec: Any) -> Any:
            if link:
                link.tell(leads=node_rank == 0 and nodes > 1)
                own = load(Invitation, link.order["invitation"])
                self.greetings = Greetings(store, node_rank, nodes, own)
            return super()._assign_worker_ranks(store, node_rank, nodes, spec)

        def _start_workers(self, group: Any) -> Any:
            spec = group.spec
            if link:
                self.greetings.complete(group.master_addr)
                # Else it would fail when the host of the c10d store ends, and bury the real cause.
                spec.rdzv_handler.num_nodes_waiting = lambda: 0
                link.tell(idle=dump(_gathering(link.order["argv"], args, group, self.greetings)))
                link.wait_for_go()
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


def _gathering(argv: list[str], args: Namespace, group: Any, greetings: Greetings) -> Gathering:
    spec, workers = group.spec, group.workers
    substitute = sys.modules["torch.distributed.elastic.utils"].macros.substitute
    program = (sys.executable, "-u") if args.run_path else (spec.entrypoint,)
    return Gathering(
        arguments=tuple(argv[3:]),
        options=read_options(args, binds=bool(getattr(spec, "numa_options", None))),
        invitation=greetings.invitation,
        hosts=greetings.hosts,
        addresses=greetings.addresses,
        apart=greetings.apart,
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
