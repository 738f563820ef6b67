"""A Docker Engine of our own, in a closed network namespace. The machine's is outside the caps."""

import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path
from tempfile import mkdtemp

from harness import shell, wait_until
from harness.cgroup import Group
from harness.network import Namespace


def run(*argv, check=True, **options):
    """Run a command to its end. Its stderr is part of `stdout`, unless asked for apart."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, **options}
    done = subprocess.run([str(word) for word in argv], text=True, **options)
    assert not (check and done.returncode), f"{argv} ended with {done.returncode}:\n{done.stdout}"
    return done


class Engine:
    def __init__(self):
        self.environ = dict(os.environ)
        # Clients that might call AWS run in here too.
        self.namespace = Namespace()
        self.namespace.ip("link set lo up")
        self._group = Group()
        self._start()

    def run(self, *argv, env=(), **options):
        return run(*argv, env={**self.environ, **dict(env)}, **options)

    def docker(self, *arguments, **options):
        return self.run("docker", *arguments, **options).stdout.strip()

    def compose(self, *arguments, **options):
        plugin = self.run("docker", "compose", "version", check=False).returncode == 0
        command = ["docker", "compose"] if plugin else ["docker-compose"]
        return self.run(*command, *arguments, **options)

    def derive(self, image, tag, *lines, context=None):
        source = ("--file=-", context) if context else ("-",)
        self.docker("build", "--tag", tag, *source, input="\n".join([f"FROM {image}", *lines]))
        return tag

    def close(self):
        self._daemon.terminate()
        self._daemon.wait()
        shutil.rmtree(self._folder)
        self._group.close()
        self.namespace.close()

    def _answers(self):
        return self.run("docker", "version", check=False).returncode == 0

    def _start(self):
        # Not under pytest's folder: the path of a socket must be short.
        self._folder = folder = Path(mkdtemp(prefix="engine-", dir="/tmp"))
        for name in ("DOCKER_CONTEXT", "DOCKER_TLS_VERIFY"):
            self.environ.pop(name, None)
        self.environ["DOCKER_HOST"] = f"unix://{folder}/socket"
        settings = {
            "hosts": [self.environ["DOCKER_HOST"]],
            "data-root": f"{folder}/data",
            "exec-root": f"{folder}/run",
            "pidfile": f"{folder}/pid",
            "dns": ["127.0.0.1"],
            "exec-opts": ["native.cgroupdriver=cgroupfs"],
        }
        (folder / "daemon.json").write_text(json.dumps(settings))
        log = folder / "log"
        with log.open("w") as file:
            dockerd = [*self.namespace.enter, "dockerd", "--config-file", folder / "daemon.json"]
            self._daemon = subprocess.Popen(self._confine(dockerd), stdout=file, stderr=file)
        wait_until(lambda: self._daemon.poll() is not None or self._answers(), log.read_text)
        assert self._daemon.poll() is None, log.read_text()

    def _confine(self, command):
        """Docker puts containers at the top of the cgroup tree, so show it our group as the top."""
        # With the machine's /run, it would hand its containers to the machine's containerd.
        steps = ["mount -t tmpfs -o mode=755 tmpfs /run", "mkdir /run/group"]
        for mount, folder in self._group.folders.items():
            steps += [
                f"mount --bind {shlex.quote(f'{folder}/leaf')} /run/group",
                f"umount --lazy {mount}",
                f"mount --move /run/group {mount}",
            ]
            if (folder / "cgroup.controllers").exists():  # v2 limits nothing below a process.
                steps += [f"mkdir {mount}/engine", f"echo 0 > {mount}/engine/cgroup.procs"]
        inside = ["unshare", "--mount", "--cgroup", *shell.after(steps, command)]
        return shell.after([self._group.join], inside)
