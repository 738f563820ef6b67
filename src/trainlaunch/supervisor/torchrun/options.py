"""Reads what torchrun's own parser has given. Which options there are depends on its version."""

import os
import sys
from argparse import Namespace

from trainlaunch.job.gathering import Options
from trainlaunch.startup import FORWARDED_SIGNALS, STOP_SIGNALS


def obstacle(args: Namespace) -> str:
    """What keeps us from supervising this command, if anything does."""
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


def read_options(args: Namespace, *, binds: bool) -> Options:
    timeout = getattr(args, "shutdown_timeout", None)
    if timeout is None and hasattr(args, "shutdown_timeout"):
        timeout = os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT")
    is_plain = args.redirects == args.tee == "0" and not args.local_ranks_filter
    return Options(
        log_dir=args.log_dir or "",
        max_restarts=args.max_restarts,
        shutdown_timeout=None if timeout is None else int(timeout),
        signals=stop_signals(args),
        redirects=bool(args.logs_specs) or not is_plain,
        binds=binds,
    )


def stop_signals(args: Namespace) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, getattr(args, "signals_to_handle", "").split(","))))
