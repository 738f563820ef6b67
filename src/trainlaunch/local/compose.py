"""Runs a job in containers. Compose makes them; we attach to each, for its output and exit code."""

import asyncio
import logging
import math
import os
import secrets
import signal
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import psutil

from trainlaunch.background import any_of, in_background
from trainlaunch.errors import JobError
from trainlaunch.job.placement import Placement, with_terminal
from trainlaunch.local.compose_engine import afterwards, call, complaint, find_compose, image_user
from trainlaunch.local.compose_file import (
    LEND,
    SOURCE,
    TAKE_BACK,
    Project,
    address_service,
    compose_file,
    compose_variables,
)
from trainlaunch.local.description import Description
from trainlaunch.local.layout import Layout
from trainlaunch.local.processes import first_failure, gpus_of_host, start_host
from trainlaunch.process.console import Console
from trainlaunch.process.relay import Relay
from trainlaunch.startup import FORWARDED_SIGNALS, STOP_SIGNALS, is_under_nohup

log = logging.getLogger("trainlaunch")

# A supervisor gets this many seconds to write the failure reason after its ranks are killed.
_REPORT_SECONDS = 10
# A stop signal is sent again after this many seconds.
_REPEAT = 1.0


class ComposeRun:
    def __init__(self, description: Description, image: str, gpus: int) -> None:
        """Raise a JobError, before anything is made, if Docker cannot do this run."""
        self._compose = find_compose()
        count = description.host_count
        self._project = Project(
            name=f"trainlaunch-{secrets.token_hex(4)}",
            image=image,
            user=image_user(image),
            # Docker's 64 MiB is too little for data loaders.
            shared_memory=psutil.virtual_memory().total // 2,
            gpus=[gpus_of_host(index, count, gpus, os.environ) for index in range(count)],
            placement=with_terminal(Placement(compose_run=True), count),
        )
        self._environ = {**os.environ, **compose_variables(description)}
        self._description = description.with_defaults(sagemaker_submit_directory=str(SOURCE))
        container = self._project.container
        self._containers = [container(host) for host in description.hosts]
        self._addresses = [container(address_service(host)) for host in description.hosts]
        self._lending = [container(LEND)] if self._project.user else []
        self._stop_timeout = (
            math.ceil(description.settings(os.environ).stop_grace) + _REPORT_SECONDS
        )
        self._signals: list[signal.Signals] = []
        self._stopped_by: signal.Signals | None = None
        self._deadline = math.inf
        self._signalled = asyncio.Event()

    async def run(self, layout: Layout, console: Console) -> int:
        for number in (*STOP_SIGNALS, *FORWARDED_SIGNALS):
            if not is_under_nohup(number):
                asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        project, description = self._project, self._description
        instance_type = "local_gpu" if any(project.gpus) else "local"
        for host in description.hosts:
            layout.write_config(host, description.config(host, instance_type, "eth0"))
        file = layout.compose_file
        file.write_text(compose_file(project, description, layout, os.environ))
        with afterwards(self._cleanup_commands()) as complaints:
            await self._create(file)
            if self._stopped_by:
                return 128 + self._stopped_by
            code = await self._run_hosts(layout, console)
        if complaints:
            log.warning("Docker could not tidy up after %s: %s", project.name, complaints[-1])
        return code

    def _cleanup_commands(self) -> Sequence[Sequence[str]]:
        """These stand in for `compose down`, which fails if the output folder has been deleted."""
        take_back = self._project.container(TAKE_BACK)
        everything = (*self._containers, *self._addresses, *self._lending, take_back)
        return (
            ("docker", "stop", "-t", str(self._stop_timeout), *self._containers),
            ("docker", "start", "--attach", take_back),
            ("docker", "rm", "--force", "--volumes", *everything),
            ("docker", "network", "rm", self._project.name),
        )

    async def _create(self, file: Path) -> None:
        up = (*self._compose, "--project-name", self._project.name, "--file", str(file), "up")
        steps = (
            # These containers hold the hosts' addresses, and must run before any host starts.
            (*up, "--detach", *map(address_service, self._description.hosts)),
            (*up, "--no-start", "--no-recreate"),
            *(("docker", "start", "--attach", name) for name in self._lending),
        )
        for argv in steps:
            done = await in_background(partial(call, *argv, cwd=file.parent, env=self._environ))
            if self._stopped_by:
                return
            if done.returncode:
                raise JobError(
                    f"Docker could not set up the job: {complaint(done)}. The engine must see this "
                    "machine's folders, and the image needs `sleep` and `chown`."
                )

    async def _run_hosts(self, layout: Layout, console: Console) -> int:
        hosts = self._description.hosts
        relays: list[Relay] = []

        async def run_host(host: str, container: str) -> int:
            attach = ("docker", "start", "--attach", container)
            process, own = await start_host(attach, host, hosts, console)
            relays.extend(own)
            code = await process.wait()
            if code and not self._stopped_by and not layout.paths(host).failure.exists():
                # Its supervisor did not tell the other hosts, which might wait for it for an hour.
                log.error("%s ended with exit code %d and left no reason.", host, code)
                silent.append(code)
                self._on_signal(signal.SIGTERM)
            return code

        silent: list[int] = []
        signalling = asyncio.create_task(self._pass_signals_on())
        codes = await asyncio.gather(*map(run_host, hosts, self._containers))
        signalling.cancel()
        await console.drain(relays)
        return first_failure([*silent, *codes])

    def _on_signal(self, number: signal.Signals) -> None:
        if number in STOP_SIGNALS:
            hurried = number == self._stopped_by == signal.SIGINT
            timeout = _REPORT_SECONDS if hurried else self._stop_timeout
            self._deadline = min(self._deadline, time.monotonic() + timeout)
            self._stopped_by = self._stopped_by or number
        self._signals.append(number)
        self._signalled.set()

    async def _pass_signals_on(self) -> None:
        while True:
            # A stop is repeated, as a container that is still starting misses it.
            await any_of(self._signalled, timeout=_REPEAT if self._stopped_by else None)
            self._signalled.clear()
            numbers, self._signals = self._signals or [signal.SIGTERM], []
            for number in [signal.SIGKILL] if time.monotonic() > self._deadline else numbers:
                kill = ("docker", "kill", "--signal", number.name, *self._containers)
                await in_background(partial(call, *kill))
