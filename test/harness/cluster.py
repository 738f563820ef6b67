"""Lays a job out as SageMaker does, and starts its hosts."""

import json
import shlex
import shutil
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress
from pathlib import Path
from unittest import SkipTest

import psutil

from harness import needs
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
# The runner for a test that needs ranks which share their fate, and looks at nothing of the engine.
ANY_ENGINE = "any"
ENVIRONMENT = {
    "PATH": f"{BIN}:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin",
    "LANG": "C.UTF-8",
    "TRAINING_JOB_NAME": "test-job",
    "AWS_ACCESS_KEY_ID": "dummy-id",
    "AWS_SECRET_ACCESS_KEY": "dummy-key",
    "AWS_EC2_METADATA_DISABLED": "true",
}
# Else Inductor first tries each vector instruction set, with a compiler and an import of torch.
SCALAR_INDUCTOR = {"ATEN_CPU_CAPABILITY": "default", "TORCHINDUCTOR_VEC_ISA_OK": "1"}


def write_files(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        data = content if isinstance(content, bytes) else textwrap.dedent(content).lstrip().encode()
        path.write_bytes(data)
        path.chmod(0o755 if data.startswith(b"#!") else 0o644)


class Host:
    """Until `start`, a test may change `command`, `env`, `setup` and anything under `base`."""

    def __init__(self, job, name, command, env):
        self.job, self.name = job, name
        self.root = job.root / name
        self.base = self.root / "ml"  # It sees this as /opt/ml.
        self.namespace = job.network.add(name)
        self.command = list(command)
        self.env = {**ENVIRONMENT, "HOME": str(self.root), **env}
        self.hostname = name
        # Shell commands that run in the host's namespaces, before the entrypoint.
        self.setup = []
        self.process = None
        for folder in ("input/config", "input/data", "model", "output/data", "checkpoints"):
            (self.base / folder).mkdir(parents=True)
        (self.base / job.shared_as).mkdir(exist_ok=True)

    def write_config(self, name, content):
        (self.base / "input/config" / name).write_text(json.dumps(content))

    def start(self, stdout=None):
        root = self.job.root
        steps = [
            f"mount -t overlay overlay -o lowerdir={root}/opt:/opt /opt",
            f"mount --bind {self.base} /opt/ml",
            f"mount --bind {self.job.shared} /opt/ml/{self.job.shared_as}",
            f"mount --bind {root}/hosts /etc/hosts",
            f"mount --bind {root}/nsswitch.conf /etc/nsswitch.conf",
            "mount -t tmpfs tmpfs /dev/shm",
            f"hostname {self.hostname}",
            *self.setup,
            f"exec {shlex.join(self.command)}",
        ]
        unshare = ["unshare", "--mount", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
        with open(self.root / "stdout", "wb") as out, open(self.root / "stderr", "wb") as err:
            self.process = subprocess.Popen(
                [*self.namespace.enter, *unshare, "sh", "-ec", "\n".join(steps)],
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

    def commands(self):
        found = []
        for process in self.processes():
            with suppress(psutil.Error):
                found.append(" ".join(process.cmdline()))
        return sorted(found)

    def only_rank(self):
        # Of the processes in the code folder, the rank is the last: its keeper is the other.
        return [p for p in self.processes() if p.cwd() == "/opt/ml/code"][-1]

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


class Job:
    def __init__(self, root, separate_disks=False):
        self.root = root
        # Every host sees this folder in /opt/ml, and marks go there.
        self.shared = root / "shared"
        self.shared_as = "marks" if separate_disks else "checkpoints"
        self.network = Network()
        self.hosts = []
        for folder in (self.shared, root / "opt/ml"):
            folder.mkdir(parents=True)
        (root / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")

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
        for host in self._started():
            host.process.kill()
            host.process.wait()
        self.network.close()

    def _started(self):
        return [host for host in self.hosts if host.process]


class Cluster:
    def __init__(self, root, warm=False):
        self.root = root
        self.warm = warm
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
        needs.hosts()
        if runner == ANY_ENGINE:
            runner = self._cheapest_engine(several_hosts=len(names) > 1)
        if runner in ("mpi", "smddp") or "sagemaker_pytorch_ddp_enabled" in (hyperparameters or {}):
            needs.mpi(several_hosts=len(names) > 1)
        job = Job(self.root / f"job-{len(self.jobs)}", separate_disks)
        self.jobs.append(job)
        settings = {**self.settings, **(settings or {})}
        if self.warm and runner == "torchrun":
            settings.setdefault("warm_start", True)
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
        for name in names:
            host = Host(job, name, command, env or {})
            job.hosts.append(host)
            write_files(
                host.base / "code", {**({program: script} if script else {}), **(files or {})}
            )
            (host.base / "code").mkdir(exist_ok=True)
            shutil.copy(Path(__file__).with_name("marks.py"), host.base / "code")
            host.write_config("hyperparameters.json", encoded)
            host.write_config("inputdataconfig.json", channels or {})
            own = resources(name) if callable(resources) else resources or {}
            standard = {"current_instance_type": "ml.c5.xlarge", "network_interface_name": "eth0"}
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

    def _cheapest_engine(self, several_hosts):
        """torchrun imports torch on each host, which triples the cost of an empty job."""
        try:
            needs.mpi(several_hosts)
        except SkipTest:
            return "torchrun"
        return "torchrun" if self.warm else "mpi"
