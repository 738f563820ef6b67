"""`trainlaunch run` runs a job on this machine as SageMaker would."""

import argparse
import asyncio
import logging
import os
import shlex
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from trainlaunch.cli.describe import add_job_options, describe
from trainlaunch.errors import JobError
from trainlaunch.folders import snapshot
from trainlaunch.hardware.devices import usable_devices
from trainlaunch.hardware.machine import discover_machine
from trainlaunch.job.settings import VARIABLE_PREFIX
from trainlaunch.local.description import Description
from trainlaunch.local.layout import Layout
from trainlaunch.local.processes import run_hosts
from trainlaunch.process.console import Console
from trainlaunch.record.latest import note_latest
from trainlaunch.source.entry import find_entry

log = logging.getLogger("trainlaunch")


def configure(parser: argparse.ArgumentParser) -> None:
    add_job_options(parser)
    parser.add_argument(
        "--output", type=Path, metavar="DIR", help="default: a new folder in trainlaunch-output/"
    )
    parser.add_argument(
        "--separate-disks",
        action="store_true",
        help="give each host its own code, model, output and checkpoint folders, as on SageMaker",
    )
    parser.add_argument("--image", help="run each host in a container, through Docker Compose")
    parser.add_argument("--gpus", action="store_true", help="give the containers the GPUs")


def main(options: argparse.Namespace) -> int:
    description = describe(options).distributed(os.environ)
    description = description.with_defaults(sagemaker_job_name="local")
    _check(description)
    environ = description.environ(os.environ)
    # In a container, --env CUDA_VISIBLE_DEVICES chooses among that container's GPUs.
    gpus = _count_gpus(options, environ if options.image is None else os.environ)
    containers = None
    if options.image is not None:
        from trainlaunch.local.compose import ComposeRun

        containers = ComposeRun(description, options.image, gpus)
    elif not find_spec("sagemaker_training"):  # Every host would say so, and leave folders.
        raise ModuleNotFoundError(name="sagemaker_training")
    elif f"{VARIABLE_PREFIX}INSTALL" not in environ:
        # Install nothing by default, since this is the user's own Python and not a container's.
        description = description.with_defaults(sagemaker_trainlaunch_install="none")
    layout = Layout.create(options.output, separate_disks=options.separate_disks)
    console = Console()
    if layout.separate_disks:
        # Containers make their own copies of the code.
        code_folder = None if containers else description.code
        layout.disks.set_up(description.hosts, code_folder, layout.not_code(description.code))
    note_latest(layout.root, os.environ)
    _show_distribution(description)
    if containers:
        code = asyncio.run(containers.run(layout, console))
    else:
        code = asyncio.run(run_hosts(description, layout, console, gpus))
    if layout.separate_disks:
        layout.disks.gather()
        layout.disks.remove_code()
    _show_results(code, description, layout)
    console.deliver(description.settings(os.environ).stop_grace)
    return code


def _count_gpus(options: argparse.Namespace, environ: Mapping[str, str]) -> int:
    if options.image is not None and not options.gpus:
        return 0
    gpus = usable_devices("local", discover_machine(environ), environ).gpus
    if options.gpus and not gpus:
        raise JobError(
            "--gpus asks for GPUs, and there are none here. Check `trainlaunch doctor` and "
            "CUDA_VISIBLE_DEVICES, or leave --gpus out."
        )
    return gpus


def _check(description: Description) -> None:
    """Refuse a bad job here, before any folder is made, or every host would repeat the error."""
    find_entry(description.code, description.program, description.settings(os.environ).module)
    for name, path in description.channels.items():
        if not path.is_dir():
            raise JobError(
                f"The channel {name} is {path}, which is not a folder. Correct --channel."
            )


def _show_distribution(description: Description) -> None:
    settings = description.settings(os.environ)
    if distribution := description.runner(os.environ).distribution:
        line = f"instance_count={description.host_count}, distribution={distribution}"
        if count := settings.processes_per_host:
            line += f', hyperparameters={{"sagemaker_trainlaunch_processes_per_host": {count}}}'
        log.info("The same on SageMaker: %s", line)


def _show_results(code: int, description: Description, layout: Layout) -> None:
    if not code and not snapshot(layout.model):
        log.warning(
            "The model folder is empty, so SageMaker would keep no model. Save it in SM_MODEL_DIR."
        )
    places = {"model": layout.model, "outputs": layout.data}
    if any(layout.checkpoints.iterdir()):
        places["checkpoints"] = layout.checkpoints
    if layout.separate_disks:
        places["each host's"] = layout.hosts
    failures = (layout.paths(host).failure for host in description.hosts)
    if failure := next((path for path in failures if code and path.exists()), None):
        places["reason"] = failure
    lines = "".join(f"\n  {name + ':':13}{path}" for name, path in places.items())
    lines += f"\n  For more, run: trainlaunch report {shlex.quote(str(layout.root))}"
    log.info("The job ended with exit code %d.%s", code, lines)
