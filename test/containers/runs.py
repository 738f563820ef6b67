"""Starts `trainlaunch run --image`, and checks that each run leaves nothing behind in Docker."""

import json
import os
import re
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress

from harness import wait_until
from harness.waiting import PATIENCE


class Run:
    def __init__(self, engine, argv, cwd, output, env):
        self.output = output
        self._engine = engine
        self._project = ""
        self._stdout, self._stderr = (cwd.parent / f"{output.name}.{n}" for n in ("out", "err"))
        with self._stdout.open("w") as stdout, self._stderr.open("w") as stderr:
            self.process = subprocess.Popen(
                argv,
                cwd=cwd,
                env={**engine.environ, **env},
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )

    @property
    def stdout(self):
        return self._stdout.read_text()

    @property
    def log(self):
        return self.stdout + self._stderr.read_text()

    @property
    def project(self):
        if not self._project:
            with suppress(FileNotFoundError):
                text = (self.output / "hosts/compose.yaml").read_text()
                self._project = "".join(re.findall(r"trainlaunch-[0-9a-f]{8}", text)[:1])
        return self._project

    def reason(self, host):
        return (self.output / "hosts" / host / "output/failure").read_text()[:1024]

    def marks(self, name):
        paths = sorted(self.output.glob(f"checkpoints/{name}.*"))
        return [json.loads(path.read_text()) for path in paths]

    def wait_for(self, condition):
        wait_until(lambda: condition() or self.process.poll() is not None, lambda: self.log)
        assert condition(), self.log

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)

    def leftovers(self):
        assert self.project, self.log
        mine = ("--quiet", f"--filter=name={self.project}")
        docker = self._engine.docker
        return docker("ps", "--all", *mine) + docker("network", "ls", *mine)

    def expect(self, code):
        assert self.process.wait(2 * PATIENCE) == code, self.log
        assert not (self.output.exists() and self.leftovers())
        assert "could not tidy" not in self.log
        return self


class Runs:
    def __init__(self, engine, image, code):
        self._engine, self._image, self._code = engine, image, code
        self._started = []

    def script(self, text):
        (self._code / "train.py").write_text(textwrap.dedent(text))
        return "train.py"

    def start(self, script, *options, image=None, output=None, env=(), before=()):
        output = output or self._code.parent / f"output-{len(self._started)}"
        argv = [*before, sys.executable, "-m", "trainlaunch", "run", script, "--output", output]
        argv += ["--image", image or self._image, *options]
        self._started.append(Run(self._engine, argv, self._code, output, dict(env)))
        return self._started[-1]

    def close(self):
        for run in self._started:
            run.process.kill()
            run.process.wait()
