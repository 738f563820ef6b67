"""A real Slurm: a controller and two nodes, each a host of the harness."""

import re
import secrets
import shutil
import subprocess
from contextlib import ExitStack, closing

from harness import cgroup, mounts, needs
from harness.cluster import write_files
from harness.examples import EXAMPLES
from harness.waiting import PATIENCE, wait_until

_CONFIG = """
ClusterName=test
SlurmctldHost=head
SlurmUser=root
StateSaveLocation=/var/spool
SlurmdSpoolDir=/var/spool
SlurmdLogFile=/opt/ml/output/slurmd.log
SlurmdDebug=verbose
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ProctrackType=proctrack/{tracking}
NodeName=node-[1-2] CPUs=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=all Nodes=ALL Default=YES
PartitionName=urgent Nodes=ALL PriorityTier=2
"""
_FREEZER = "/sys/fs/cgroup/freezer"


class Slurm:
    """Runs one job. Commands run on the head, in a folder that the nodes share."""

    def __init__(self, cluster, tracking):
        """`tracking` is how Slurm finds a job's processes. It decides which get its signals."""
        needs.root()  # slurmstepd sets a task's groups.
        needs.programs("munged", "sbatch", "slurmctld", "slurmd")
        self.tracking = tracking
        self.hosts = cluster.prepare(hosts=["head", "node-1", "node-2"], command=["slurmd", "-D"])
        self.head, *self.nodes = self.hosts
        self.head.command = ["slurmctld", "-D"]
        self.folder = self.hosts.shared
        self._held = ExitStack()

    def start(self):
        etc = self.hosts.root / "etc"
        etc.mkdir()
        (etc / "slurm.conf").write_text(_CONFIG.format(tracking=self.tracking))
        (etc / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (etc / "munge.key").write_bytes(secrets.token_bytes(32))
        (etc / "munge.key").chmod(0o600)
        for host in self.hosts:  # These mounts are the host's own, so the machine sees none.
            host.setup += [
                f"mount --bind {etc} /etc/slurm",
                mounts.tmpfs("/run"),
                mounts.tmpfs("/var/spool"),
                "mkdir /run/munge",
                "cd /run/munge",
                "munged --force --key-file /etc/slurm/munge.key --log-file log --seed-file seed",
            ]
        if self.tracking == "cgroup":
            for node in self.nodes:
                self._lend_cgroup(node)
        self.head.start().wait_for_log("Running as primary controller")
        for node in self.nodes:
            node.start()
        self.wait_until(lambda: self.run("sinfo", "--noheader", "--format=%D %t") == "2 idle")

    def _lend_cgroup(self, node):
        """Slurm makes its groups at the top, so the top that it sees is a group of the test's."""
        group = self._held.enter_context(closing(cgroup.Group()))
        needs.check(_FREEZER in group.folders, "the freezer of cgroup v1")
        node.setup += [
            group.join,
            "mkdir -p /run/cgroup/freezer",
            f"mount --bind {group.folders[_FREEZER]} /run/cgroup/freezer",
            "mount --rbind /run/cgroup /sys/fs/cgroup",
        ]

    def close(self):
        with self._held:
            self.hosts.close()

    def run(self, *argv):
        enter = ["nsenter", f"--target={self.head.processes()[0].pid}", "--all"]
        done = subprocess.run(
            [*enter, "env", f"--chdir={self.folder}", *argv],
            env=self.head.env,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        assert done.returncode == 0, f"{done.stdout}{done.stderr}\n{self.logs()}"
        return done.stdout.strip()

    def submit(self, script, *options):
        """Start two ranks on each node. `options` are torchrun's."""
        write_files(self.folder, {"train.py": script})
        shutil.copy(self.head.base / "code/marks.py", self.folder)
        arguments = ["--nproc-per-node", "2", *options, "train.py"]
        self.id = self.run("sbatch", "--parsable", EXAMPLES / "slurm/train.sbatch", *arguments)

    def wait(self):
        """Return the state and exit code that Slurm has recorded, once no process is left."""
        self.wait_until(self._has_ended)
        wait_until(lambda: self._programs() == {"munged", "slurmd"}, self._programs)
        job = dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", self.id)))
        return job["JobState"], job["ExitCode"]

    def wait_for_marks(self, name):
        """Until all four ranks have made this mark."""
        self.wait_until(lambda: len(self.hosts.marks(name)) == 4 or self._has_ended())
        assert len(self.hosts.marks(name)) == 4, self.logs()

    def _programs(self):
        return {command.split(" ")[0] for node in self.nodes for command in node.commands()}

    def _has_ended(self):
        return not self.run("squeue", "--noheader")

    def wait_until(self, condition):
        wait_until(condition, self.logs)

    @property
    def output(self):
        return "".join(path.read_text() for path in self.folder.glob("slurm-*.out"))

    @property
    def node_logs(self):
        """Each node's lines of the job's output, without srun's labels."""
        return ["".join(re.findall(rf"^{n}: (.*\n)", self.output, re.M)) for n in range(2)]

    @property
    def task_codes(self):
        """The exit code on each node, as its slurmd saw it."""
        logs = "".join((node.base / "output/slurmd.log").read_text() for node in self.nodes)
        return list(map(int, re.findall(r"\.0\] task .* exited with exit code (\d+)", logs)))

    def logs(self):
        return f"{self.hosts.logs()}\n--- the job\n{self.output}"
