"""The Docker Engine that answers, or else one of our own in a closed network namespace."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from tempfile import mkdtemp

from harness import wait_until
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
        # Clients that might call AWS run in here too, whichever engine they use.
        self.namespace = Namespace()
        self.namespace.ip("link set lo up")
        self._daemon = None
        if not self._answers():
            self._start()

    def run(self, *argv, env=(), **options):
        return run(*argv, env={**self.environ, **dict(env)}, **options)

    def docker(self, *arguments, **options):
        return self.run("docker", *arguments, **options).stdout.strip()

    def compose(self, *arguments, **options):
        plugin = self.run("docker", "compose", "version", check=False).returncode == 0
        command = ["docker", "compose"] if plugin else ["docker-compose"]
        return self.run(*command, *arguments, **options)

    def derive(self, image, tag, *lines):
        self.docker("build", "--tag", tag, "-", input="\n".join([f"FROM {image}", *lines]))
        return tag

    def close(self):
        if self._daemon:
            self._daemon.terminate()
            self._daemon.wait()
            shutil.rmtree(self._folder)
        self.namespace.close()

    def _answers(self):
        return self.run("docker", "version", check=False).returncode == 0

    def _start(self):
        # Not under pytest's folder: the path of a socket must be short.
        self._folder = folder = Path(mkdtemp(prefix="engine-", dir="/tmp"))
        self.environ.pop("DOCKER_CONTEXT", None)
        self.environ["DOCKER_HOST"] = f"unix://{folder}/socket"
        settings = {
            "hosts": [self.environ["DOCKER_HOST"]],
            "data-root": f"{folder}/data",
            "exec-root": f"{folder}/run",
            "pidfile": f"{folder}/pid",
            "dns": ["127.0.0.1"],
        }
        (folder / "daemon.json").write_text(json.dumps(settings))
        log = folder / "log"
        with log.open("w") as file:
            self._daemon = subprocess.Popen(
                [
                    # It ends with the test run, and its mounts with it, however that ends.
                    *("setpriv", "--pdeathsig", "TERM", "unshare", "--mount"),
                    *self.namespace.enter,
                    *("dockerd", "--config-file", folder / "daemon.json"),
                ],
                stdout=file,
                stderr=file,
            )
        wait_until(lambda: self._daemon.poll() is not None or self._answers(), log.read_text)
        assert self._daemon.poll() is None, log.read_text()
