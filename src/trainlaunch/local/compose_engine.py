"""Finds Docker and Compose, and tidies up after a run however that ends."""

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

# It waits for the end of its input, which comes even if we are killed.
_JANITOR = """
import json, subprocess, sys
sys.stdin.read()
steps = [subprocess.run(argv, capture_output=True) for argv in json.loads(sys.argv[1])]
sys.stdout.buffer.write(b"".join(step.stderr for step in steps if step.returncode))
"""


def call(
    *argv: str, cwd: Path | None = None, env: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """In a session of its own, where Ctrl-C does not cut it short."""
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
    """The first error among Docker's progress lines, else its last words."""
    lines = done.stderr.strip().splitlines() or [f"exit code {done.returncode}"]
    return next((line for line in lines if "error" in line.lower()), lines[-1]).strip(" .")


def find_compose() -> tuple[tuple[str, ...], str]:
    """Check that an engine answers, and return the command that is Compose, and its version."""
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
            return command, found.stdout.strip()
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
    """Run the commands when the block or this process ends. The list gets their complaints."""
    complaints: list[str] = []
    # It inherits the mask. Else a Ctrl-C in the moment before it has a session would end it.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    janitor = subprocess.Popen(
        [sys.executable, "-I", "-c", _JANITOR, json.dumps(commands)],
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
        complaints += janitor.communicate()[0].splitlines()
