"""Finds Docker and Compose, and cleans up after a run even if we are killed."""

import json
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from trainlaunch.errors import JobError
from trainlaunch.startup import STOP_SIGNALS

# This program runs its commands at the end of its input, which comes even if we are killed.
_CLEANER = """
import json, subprocess, sys
sys.stdin.read()
steps = [subprocess.run(argv, capture_output=True) for argv in json.loads(sys.argv[1])]
sys.stdout.buffer.write(b"".join(step.stderr for step in steps if step.returncode))
"""


def call(
    *argv: str, cwd: Path | None = None, env: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """Run a command in its own session, so that Ctrl-C does not cut it short."""
    return subprocess.run(
        argv,
        cwd=cwd,
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        start_new_session=True,
    )


def complaint(done: subprocess.CompletedProcess[str]) -> str:
    """Return the first error among Docker's progress lines, or else the last line."""
    lines = done.stderr.strip().splitlines() or [f"exit code {done.returncode}"]
    return next((line for line in lines if "error" in line.lower()), lines[-1]).strip(" .")


def find_compose() -> tuple[str, ...]:
    """Check that an engine answers, and return the command that runs Compose."""
    if not shutil.which("docker"):
        raise JobError(
            "--image needs Docker, and there is no `docker` on PATH. Install Docker, or leave out "
            "--image to run without containers."
        )
    if (version := call("docker", "version")).returncode:
        raise JobError(
            f"No Docker Engine answers: {complaint(version)}. Start one, or check "
            "DOCKER_HOST and your right to use it. Without --image, a run needs no Docker."
        )
    for command in (("docker", "compose"), ("docker-compose",)):
        found = call(*command, "version", "--short") if shutil.which(command[0]) else None
        if found and not found.returncode:
            if found.stdout.startswith("1."):
                raise JobError(
                    f"--image needs Docker Compose 2 or later, and `{' '.join(command)}` is "
                    f"version {found.stdout.strip()}. Install Docker's Compose plugin."
                )
            return command
    raise JobError(
        "--image needs Docker Compose, and neither `docker compose` nor `docker-compose` is "
        "installed. Install one of them."
    )


def image_user(image: str) -> str:
    found = call("docker", "image", "inspect", "--", image)
    if found.returncode:
        raise JobError(
            f"Docker has no image named {image!r}: {complaint(found)}. Build it with "
            "scripts/build-image, or get it with `docker pull`."
        )
    return str((json.loads(found.stdout)[0].get("Config") or {}).get("User") or "")


@contextmanager
def afterwards(commands: Sequence[Sequence[str]]) -> Iterator[list[str]]:
    """Run the commands when the block or this process ends. The list gets their errors."""
    complaints: list[str] = []
    # The child inherits this mask. Otherwise a Ctrl-C could end it before it has its own session.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    cleaner = subprocess.Popen(
        [sys.executable, "-I", "-c", _CLEANER, json.dumps(commands)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,
    )
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        yield complaints
    finally:
        complaints += cleaner.communicate()[0].splitlines()
