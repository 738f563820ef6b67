"""Runs the real SageMaker SDKs in a namespace with no way out, with dummy credentials."""

import json
import os
import subprocess
import tarfile
import textwrap

from containers import ROOT

_NO_TELEMETRY = {
    "SchemaVersion": "1.0",
    "SageMaker": {"PythonSDK": {"Modules": {"TelemetryOptOut": True}}},
}


class Submitted(subprocess.Popen):
    """A Python of an SDK's environment. It has trainlaunch's source, but not its dependencies."""

    def __init__(self, engine, python, folder, *arguments, **variables):
        self._engine, self.folder = engine, folder
        folder.mkdir()
        (folder / "config.yaml").write_text(json.dumps(_NO_TELEMETRY))
        project = f"trainlaunch-test-{os.getpid()}-{folder.name}"
        self._mine = ("--quiet", f"--filter=label=com.docker.compose.project={project}")
        env = {
            **{
                name: value for name, value in engine.environ.items() if not name.startswith("AWS_")
            },
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",
            "SAGEMAKER_USER_CONFIG_OVERRIDE": str(folder / "config.yaml"),
            "COMPOSE_PROJECT_NAME": project,
            "PYTHONPATH": f"{ROOT}/src:{ROOT}/test",
            **variables,
        }
        with (folder / "log").open("w") as log:
            argv = [*engine.namespace.enter, python, "-Pu", *arguments]
            super().__init__(argv, cwd=folder, env=env, stdout=log, stderr=log)

    def log(self):
        return (self.folder / "log").read_text()

    def containers(self):
        return self._engine.docker("ps", *self._mine).split()

    def close(self):
        """The SDKs leave their containers and network."""
        self.kill()
        self.wait()
        for kind, options in (("container", ["--all"]), ("network", [])):
            if left := self._engine.docker(kind, "ls", *options, *self._mine).split():
                self._engine.docker(kind, "rm", *(["--force"] if options else []), *left)


def unpacked_model(job):
    assert job.wait() == 0, job.log()
    [path] = job.folder.rglob("model.tar.gz")
    with tarfile.open(path) as archive:
        archive.extractall(job.folder / "unpacked", filter="data")
    return job.folder / "unpacked"


def write(code, script):
    (code / "train.py").write_text(textwrap.dedent(script))
    return "train.py"
