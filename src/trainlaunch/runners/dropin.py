"""Makes the torchrun runner's plan into that of the user's own torchrun command."""

import os
import sys
from dataclasses import replace

from trainlaunch.job.gathering import Gathering
from trainlaunch.job.job import Job
from trainlaunch.runners.plan import Plan, Variable
from trainlaunch.source.entry import Entry
from trainlaunch.startup import TORCHRUN

_PYTHON = (sys.executable, "-u")


def entry_of(gathering: Gathering) -> Entry:
    command = gathering.commands[0]
    rest = command[2:] if command[:2] == _PYTHON else ("",)
    is_python = rest[0] == "-m" or os.path.isfile(rest[0])
    return Entry(command, rest[: 2 if rest[0] == "-m" else 1] if is_python else None)


def as_given(plan: Plan, job: Job, gathering: Gathering) -> Plan:
    # The launcher gives the ranks these two.
    env = {name: v for name, v in plan.env.items() if name not in ("MASTER_ADDR", "MASTER_PORT")}
    commands = gathering.commands
    if (job.settings.warm_start or job.settings.preloads) and entry_of(gathering).python_args:
        commands = tuple((sys.executable, *command[2:]) for command in commands)
        env["PYTHONUNBUFFERED"] = Variable("1", "in place of -u, which a warm rank cannot be given")
    address = gathering.master_addr
    address = f"[{address}]" if ":" in address else address
    return replace(
        plan,
        world_size=gathering.world_size,
        script=commands[0],
        own_scripts={str(n): command for n, command in enumerate(commands, gathering.first_rank)},
        env=env,
        unset=(),
        launcher=(*TORCHRUN, *gathering.arguments),
        rejoin={
            "standalone": False,
            "rdzv_backend": "static",
            "rdzv_endpoint": f"{address}:{gathering.master_port}",
            "rdzv_id": gathering.run_id,
            "node_rank": gathering.node_rank,
            "nproc_per_node": str(len(commands)),
        },
        # With no channel, only torchrun's own barrier keeps the store up for the other hosts.
        await_launcher=bool(gathering.apart),
        warnings=(),
    )
