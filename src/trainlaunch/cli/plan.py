"""`trainlaunch plan` shows what each host would run on SageMaker, and why. It runs nothing."""

import argparse
import json
import os
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainlaunch.cli.describe import add_job_options, describe
from trainlaunch.hardware import devices
from trainlaunch.hardware.devices import is_known
from trainlaunch.hardware.machine import Machine, discover_machine
from trainlaunch.job.job import Job, build_job
from trainlaunch.job.paths import Paths
from trainlaunch.job.secrets import Redactor
from trainlaunch.job.settings import variable_warnings
from trainlaunch.planning import make_plans, unmet_prerequisites
from trainlaunch.runners.environment import CONTRACT
from trainlaunch.runners.plan import TRAINING, Plan, Request
from trainlaunch.serial import dump
from trainlaunch.source.entry import find_entry

_SCRATCH = Path("/tmp/trainlaunch-XXXXXXXX")


def configure(parser: argparse.ArgumentParser) -> None:
    add_job_options(parser)
    parser.add_argument("--instance-type", metavar="TYPE", help="default: this machine's devices")
    parser.add_argument("--json", action="store_true", help="print all of the plan, as JSON")


def main(options: argparse.Namespace) -> int:
    instance_type = options.instance_type or "local"
    if options.instance_type and not instance_type.startswith(("ml.", "local")):
        instance_type = f"ml.{instance_type}"
    description = describe(options)
    environ = description.environ(os.environ)
    machine = _machine(instance_type, environ)
    description = description.distributed(environ, machine.gpus or machine.neuron_cores)
    entry = find_entry(description.code, description.program, description.settings(environ).module)
    paths, redact = Paths(), Redactor()
    launches = []
    for host in description.hosts:
        job = build_job(description.config(host, instance_type, "eth0"), paths, environ, machine)
        for plan in make_plans(Request(job, entry, paths.code, _SCRATCH)):
            warnings = (
                *_unknown(instance_type),
                *variable_warnings(environ),
                *plan.warnings,
                *unmet_prerequisites(plan, environ),
            )
            launches.append((job, replace(plan, warnings=warnings)))
    for source in (
        environ,
        job.hyperparameters,
        job.platform,
        job.settings.args,
        job.settings.restart_args,
    ):
        redact.learn(source)
    if options.json:
        data = [_data(job, plan, redact) for job, plan in launches]
        print(json.dumps(_redacted(data, redact), indent=2))
    else:
        print(redact("\n".join(_text(job, plan) for job, plan in launches)), end="")
    return 0


def _machine(instance_type: str, environ: Mapping[str, str]) -> Machine:
    if instance_type.startswith("local"):
        return replace(discover_machine(environ), interfaces=Machine().interfaces, hostname=None)
    listed = devices.lookup(instance_type)
    return Machine(listed.gpus, listed.neuron_cores, efa=listed.efa)


def _unknown(instance_type: str) -> list[str]:
    if is_known(instance_type):
        return []
    return [
        f"{instance_type} is not in the instance table (trainlaunch/hardware/instances.csv), so "
        "this plan has no devices. A real job uses those that it finds."
    ]


def _data(job: Job, plan: Plan, redact: Redactor) -> dict[str, Any]:
    """Return the plan as data. Short secrets are masked here, while their names are beside them."""
    env = {name: replace(v, value=redact.value(name, v.value)) for name, v in plan.env.items()}
    return {
        "host": job.host,
        **dump(replace(plan, script=redact.arguments(plan.script), env=env)),
    }


def _redacted(data: Any, redact: Redactor) -> Any:
    if isinstance(data, dict):
        return {key: _redacted(value, redact) for key, value in data.items()}
    if isinstance(data, list):
        return [_redacted(item, redact) for item in data]
    return redact(data) if isinstance(data, str) else data


def _text(job: Job, plan: Plan) -> str:
    own = {name: variable for name, variable in plan.env.items() if variable.why != CONTRACT}
    stage = "" if plan.stage == TRAINING else f", {plan.stage}"
    lines = [
        f"{job.host} ({job.instance_type}){stage}",
        f"  runner:  {plan.runner}, because {plan.why}",
        f"  ranks:   {plan.local_ranks} of {plan.world_size}",
        f"  launcher: {shlex.join(plan.launcher) or 'on ' + plan.hosts[0]}",
        f"  command: {shlex.join(plan.script)}",
        f"  folder:  {plan.cwd}",
        "  environment:",
        *(f"    {name}={shlex.quote(v.value)}  # {v.why}" for name, v in own.items()),
        *(f"    {name} is removed  # left over from the image" for name in plan.unset),
        f"    and {len(plan.env) - len(own)} variables of {CONTRACT} (--json lists them)",
        *(f"  warning: {warning}" for warning in plan.warnings),
    ]
    return "\n".join(lines) + "\n"
