"""Lays a job out as SageMaker does, and starts its hosts."""

import json
import os
import re
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest import SkipTest

import psutil

from harness import mounts, needs
from harness.hardware import Backend, gloo_habits
from harness.network import Network
from harness.waiting import wait_until

BIN = Path(sys.executable).parent
ENTRYPOINT = [str(BIN / "trainlaunch"), "train"]
STOCK = ["env", "SAGEMAKER_TRAINING_MODULE=trainlaunch.training:main", str(BIN / "train")]
SWITCHES = {
    "process": {},
    "torchrun": {"sagemaker_torch_distributed_enabled": True},
    "mpi": {"sagemaker_mpi_enabled": True},
    "smddp": {"sagemaker_distributed_dataparallel_enabled": True},
    "xla": {"sagemaker_pytorch_xla_multi_worker_enabled": True},
}
# The runner for a test that needs ranks which share their fate, under whichever launcher.
ANY_LAUNCHER = "any"
ENVIRONMENT = {
    "PATH": f"{BIN}:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin",
    "LANG": "C.UTF-8",
    "TRAINING_JOB_NAME": "test-job",
    "AWS_ACCESS_KEY_ID": "dummy-id",
    "AWS_SECRET_ACCESS_KEY": "dummy-key",
    "AWS_EC2_METADATA_DISABLED": "true",
}
# Else Inductor first tries each vector instruction set, with a compiler and an import of torch.
# Nor does a precompiled header pay for so few kernels.
SCALAR_INDUCTOR = {
    "ATEN_CPU_CAPABILITY": "default",
    "TORCHINDUCTOR_VEC_ISA_OK": "1",
    "TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": "0",
}
_NAMESPACES = "hosts made of namespaces"


def write_files(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        data = content if isinstance(content, bytes) else textwrap.dedent(content).lstrip().encode()
        path.write_bytes(data)
        path.chmod(0o755 if data.startswith(b"#!") else 0o644)


def environment(backend, **host):
    """What a host starts with. GPU machines keep nvidia-smi and compilers in many places."""
    path = {"PATH": f"{BIN}:{os.environ['PATH']}"} if backend.is_chosen else {}
    return {**ENVIRONMENT, **path, **backend.variables(**host)}


def _is_alive(process):
    with suppress(psutil.Error):
        # A process holds its GPU until its last thread has gone.
        is_zombie = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
        return process.is_running() and not is_zombie
    return False


class Host:
    """Until `start`, a test may change `command`, `env`, `setup` and anything under `base`."""

    interface = "eth0"

    def __init__(self, job, name, command, env):
        self.job, self.name = job, name
        self.root = job.root / name
        self.base = self.root / "ml"
        self.seen_base = Path("/opt/ml")  # Where it sees `base`.
        self.command = list(command)
        self.env = {**ENVIRONMENT, "HOME": str(self.root), **env}
        self.hostname = name
        self.cwd = "/"
        # Shell commands that run in the host's namespaces, before the entrypoint.
        self.setup = []
        self.process = None
        for folder in ("input/config", "input/data", "model", "output/data", "checkpoints"):
            (self.base / folder).mkdir(parents=True)
        (self.base / job.shared_as).mkdir(exist_ok=True)
        self._connect()

    def _connect(self):
        self.namespace = self.job.network.add(self.name)

    def set_clock_ahead(self, seconds):
        shift = ("unshare", "--time", f"--monotonic={seconds}", f"--boottime={seconds}")
        needs.check(needs.works(*shift, "true"), "time namespaces")
        self.command[:0] = shift

    def write_config(self, name, content):
        (self.base / "input/config" / name).write_text(json.dumps(content))

    def _argv(self):
        root = self.job.root
        steps = [
            mounts.cover("/opt", "-t", "overlay", "-o", f"lowerdir={root}/opt:/opt", "overlay"),
            f"mount --bind {self.base} /opt/ml",
            f"mount --bind {self.job.shared} /opt/ml/{self.job.shared_as}",
            f"mount --bind {root}/hosts /etc/hosts",
            f"mount --bind {root}/nsswitch.conf /etc/nsswitch.conf",
            "mount -t tmpfs tmpfs /dev/shm",
            f"hostname {self.hostname}",
            f"cd {self.cwd}",
            *self.setup,
            f"exec {shlex.join(self.command)}",
        ]
        unshare = ["unshare", "--mount", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
        return [*self.namespace.enter, *unshare, "sh", "-ec", "\n".join(steps)]

    def start(self, stdout=None):
        with open(self.root / "stdout", "wb") as out, open(self.root / "stderr", "wb") as err:
            self.process = subprocess.Popen(
                self._argv(),
                env=self.env,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=out if stdout is None else stdout,
                stderr=err,
            )
        return self

    def processes(self):
        """All of the host's live processes, PID 1 first."""
        found = []
        with suppress(psutil.Error):
            for process in psutil.Process(self.process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    if process.status() != psutil.STATUS_ZOMBIE:
                        found.append(process)
        return found

    def kill(self):
        """Return once all of it has gone, so that the next job finds the GPUs free."""
        left = self.processes() if self.code is None else []
        self.process.kill()
        self.process.wait()
        wait_until(lambda: not any(map(_is_alive, left)), lambda: f"Still running: {left}")

    def commands(self):
        found = []
        for process in self.processes():
            with suppress(psutil.Error):
                found.append(" ".join(process.cmdline()))
        return sorted(found)

    def only_rank(self):
        # Of the processes in the code folder, the rank is the youngest. Pids may wrap around.
        found = [p for p in self.processes() if p.cwd() == f"{self.seen_base}/code"]
        return max(reversed(found), key=psutil.Process.create_time)

    def signal(self, number=signal.SIGTERM):
        self.processes()[0].send_signal(number)

    def wait(self):
        wait_until(lambda: self.code is not None, self.job.logs)
        return self

    def wait_for_log(self, text):
        wait_until(lambda: self.code is not None or text in self.log, self.job.logs)
        assert text in self.log, self.job.logs()

    @property
    def code(self):
        return self.process.poll()

    @property
    def stdout(self):
        return (self.root / "stdout").read_bytes()

    @property
    def stderr(self):
        return (self.root / "stderr").read_bytes()

    @property
    def log(self):
        return (self.stdout + self.stderr).decode(errors="replace")

    @property
    def failure(self):
        return (self.base / "output/failure").read_text()

    @property
    def reason(self):
        """What SageMaker shows."""
        return self.failure[:1024]


class PlainHost(Host):
    """Where namespaces are forbidden: a process on loopback, as under `trainlaunch run`."""

    interface = "lo"

    def _connect(self):
        self.seen_base = self.base
        self.env |= {**self.job.placement, "SAGEMAKER_BASE_DIR": str(self.base)}
        (self.base / self.job.shared_as).rmdir()
        (self.base / self.job.shared_as).symlink_to(self.job.shared)

    @property
    def namespace(self):
        return self.job.network

    def set_clock_ahead(self, seconds):
        """These hosts have one clock."""

    def _argv(self):
        needs.check(not self.setup, _NAMESPACES)
        return self.command

    def processes(self):
        if self.code is None:
            return [psutil.Process(self.process.pid), *super().processes()]
        return []

    def kill(self):
        """No PID 1 takes the others with it, so they are known by their environment."""

        def all_have_gone():
            for process in psutil.process_iter():
                with suppress(psutil.Error):
                    if process.environ().get("SAGEMAKER_BASE_DIR") == str(self.base):
                        killed.append(process)
                        process.kill()
            return not any(map(_is_alive, killed))

        killed = []
        wait_until(all_have_gone, lambda: f"Still running: {killed}")
        super().kill()


class Job:
    host_type = Host

    def __init__(self, root, separate_disks=False):
        self.root = root
        # Every host sees this folder in /opt/ml, and marks go there.
        self.shared = root / "shared"
        self.shared_as = "marks" if separate_disks else "checkpoints"
        self.hosts = []
        self._held = ExitStack()
        for folder in (self.shared, root / "opt/ml"):
            folder.mkdir(parents=True)
        (root / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        self._connect()

    def _connect(self):
        self.network = Network()
        self._held.callback(self.network.close)

    def __getitem__(self, index):
        return self.hosts[index]

    def publish_names(self, names):
        lines = [f"{self.network.addresses[name]} {name}\n" for name in names]
        (self.root / "hosts").write_text("127.0.0.1 localhost\n" + "".join(lines))

    def start(self):
        for host in self.hosts:
            host.start()
        return self

    def signal(self, number=signal.SIGTERM):
        for host in self.hosts:
            with suppress(IndexError, psutil.NoSuchProcess):  # The stop may have spread already.
                host.signal(number)

    def wait(self):
        for host in self._started():
            host.wait()
        return self

    def expect(self, code):
        """Wait for the job, and check that every host that was started exited with `code`."""
        self.wait()
        assert {host.code for host in self._started()} == {code}, self.logs()
        return self

    def marks(self, name):
        """What each rank gave to `marks.mark(name, value)`."""
        paths = self.shared.glob(f"{name}.*")
        return {int(path.suffix[1:]): json.loads(path.read_text()) for path in paths}

    def wait_for_marks(self, name, count=1):
        def there():
            over = all(host.code is not None for host in self._started())
            found = len(self.marks(name)) >= count
            assert found or not over, self.logs()
            return found

        wait_until(there, self.logs)
        return self

    def mark(self, name):
        """Let a script go on from `marks.await_marks(name)`."""
        (self.shared / f"{name}.0").write_text("null")

    def logs(self):
        return "\n".join(f"--- {h.name}: {h.code}\n{h.log[-6000:]}" for h in self._started())

    def close(self):
        with self._held:
            for host in self._started():
                host.kill()

    def _started(self):
        return [host for host in self.hosts if host.process]


class PlainJob(Job):
    host_type = PlainHost

    def _connect(self):
        from trainlaunch.job.placement import Placement  # Not every user of the harness has it.

        placement = Placement(self._reserve_port(), secrets.token_hex(8), os.getpid())
        self.placement = {**placement.to_environ(), "MASTER_PORT": str(self._reserve_port())}

    def _reserve_port(self):
        holder = self._held.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return holder.getsockname()[1]

    @property
    def network(self):
        needs.check(False, _NAMESPACES)

    def publish_names(self, names):
        """Every name stands for loopback."""


class Cluster:
    def __init__(self, root, warm=False, backend=None, plain=False, any_backend=False):
        """With `any_backend`, a script that would work on Gloo alone is refused."""
        self.root = root
        self.warm = warm
        self.backend = backend or Backend()
        self.plain = plain
        self.any_backend = any_backend
        self.jobs = []
        # Settings for every job of a test.
        self.settings = {}

    def prepare(
        self,
        script="",
        *,
        program="train.py",
        files=None,
        hosts=1,
        ranks=None,
        runner="process",
        hyperparameters=None,
        settings=None,
        resources=None,
        channels=None,
        env=None,
        command=ENTRYPOINT,
        separate_disks=False,
    ):
        """Hyperparameters are JSON-encoded as by SDK v2; pass bytes for a value sent as it is."""
        names = [f"algo-{n + 1}" for n in range(hosts)] if isinstance(hosts, int) else hosts
        if not self.plain:
            needs.hosts()
        code = {**({program: script} if script else {}), **(files or {})}
        texts = {name: text for name, text in code.items() if isinstance(text, str)}
        uses_backend = any(re.search(r"import .*\bbackend\b", text) for text in texts.values())
        for name, text in texts.items():
            if self.any_backend and name.endswith(".py"):
                assert gloo_habits(textwrap.dedent(text)) == []
        if runner == ANY_LAUNCHER:
            runner = self._cheapest_launcher(several_hosts=len(names) > 1)
        if runner in ("mpi", "smddp") or "sagemaker_pytorch_ddp_enabled" in (hyperparameters or {}):
            needs.mpi(several_hosts=len(names) > 1 and not self.plain)
        job = (PlainJob if self.plain else Job)(self.root / f"job-{len(self.jobs)}", separate_disks)
        self.jobs.append(job)
        settings = {**self.settings, **(settings or {})}
        if self.warm and runner == "torchrun":
            # Most scripts import `marks` before torch, and would start cold.
            settings = {"warm_start": True, "preload": "torch", **settings}
        given = {
            **({"sagemaker_program": program} if program else {}),
            **SWITCHES[runner],
            **({"sagemaker_mpi_num_of_processes_per_host": ranks} if ranks else {}),
            **{f"sagemaker_trainlaunch_{name}": value for name, value in settings.items()},
            **(hyperparameters or {}),
        }
        encoded = {
            k: v.decode() if isinstance(v, bytes) else json.dumps(v) for k, v in given.items()
        }
        # The preflight uses the GPUs that the supervisor sees, and never looks at their load.
        shape = {"hosts": len(names), "ranks": ranks or 1, "shows_shared": "preflight" in settings}
        for index, name in enumerate(names):
            variables = {**environment(self.backend, index=index, **shape), **(env or {})}
            host = job.host_type(job, name, command, variables)
            job.hosts.append(host)
            write_files(host.base / "code", code)
            (host.base / "code").mkdir(exist_ok=True)
            for helper in ("marks.py", "backend.py") if uses_backend else ("marks.py",):
                shutil.copy(Path(__file__).with_name(helper), host.base / "code")
            host.write_config("hyperparameters.json", encoded)
            host.write_config("inputdataconfig.json", channels or {})
            own = resources(name) if callable(resources) else resources or {}
            standard = {
                "current_instance_type": "ml.c5.xlarge",
                "network_interface_name": host.interface,
            }
            config = {"current_host": name, "hosts": names, **standard, **own}
            host.write_config(
                "resourceconfig.json", {k: v for k, v in config.items() if v is not ...}
            )
        job.publish_names(names)
        return job

    def start(self, script="", **options):
        return self.prepare(script, **options).start()

    def run(self, script="", **options):
        return self.start(script, **options).wait()

    def close(self):
        for job in self.jobs:
            job.close()

    def _cheapest_launcher(self, several_hosts):
        """torchrun imports torch on each host, which triples the cost of an empty job."""
        if self.backend.is_chosen:  # Its MPI may be of any make.
            return "torchrun"
        try:
            needs.mpi(several_hosts)
        except SkipTest:
            return "torchrun"
        return "torchrun" if self.warm else "mpi"
