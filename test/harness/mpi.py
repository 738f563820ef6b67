"""MPI jobs, on the system's Open MPI 4 or on the Open MPI 5 in the folder OPEN_MPI_5."""

import os
import shlex
import sys
from pathlib import Path

import trainlaunch
from harness import needs
from harness.cluster import ENVIRONMENT, write_files

_PREFIX = os.environ.get("OPEN_MPI_5")
OPEN_MPI = 5 if _PREFIX else 4
# Ranks that spin would slow a small machine down.
_ENV = {"OMPI_MCA_mpi_yield_when_idle": "1"}
if _PREFIX:
    _ENV |= {"PATH": f"{_PREFIX}/bin:{ENVIRONMENT['PATH']}", "LD_LIBRARY_PATH": f"{_PREFIX}/lib"}
PRELUDE = """\
import marks, os, signal, socket, sys, time
from mpi4py import MPI
world = MPI.COMM_WORLD
world.Barrier()
"""


def start(cluster, script, *, runner="mpi", env=None, begin=True, **options):
    job = cluster.prepare(script, runner=runner, env=_ENV | (env or {}), **options)
    return job.start() if begin else job


def stub(host, name, body):
    write_files(host.base / "bin", {name: f"#!/bin/sh\n{body}\n"})
    host.env["PATH"] = f"/opt/ml/bin:{host.env['PATH']}"


def isolate_files(host):
    """Give the host temporary folders that the test can look into afterwards."""
    for name in ("tmp", "shm"):
        (host.base / name).mkdir()
        (host.base / name).chmod(0o1777)
    host.env["TMPDIR"] = "/opt/ml/tmp"
    host.setup.append("mount --bind /opt/ml/shm /dev/shm")


def files_left(job):
    folders = [host.base / name for host in job.hosts for name in ("tmp", "shm")]
    return [path for folder in folders for path in folder.iterdir()]


def run_as(host, uid, known=True):
    """Run the entrypoint as a user whose account is locked, and has neither shell nor home."""
    needs.root()
    isolate_files(host)
    others = [line for line in Path("/etc/passwd").read_text().splitlines() if ":x:0:" not in line]
    own = [f"trainer:x:{uid}:{uid}::/nonexistent:/usr/sbin/nologin"] if known else []
    files = {"passwd": "\n".join([*own, *others, ""]), "shadow": "trainer:!:19000::::::\n"}
    write_files(host.base / "etc", files)
    (host.base / "etc/shadow").chmod(0o600)
    host.setup += [f"mount --bind /opt/ml/etc/{name} /etc/{name}" for name in files]
    host.env["HOME"] = "/nonexistent"
    if uid == 0:
        return
    # Python may be installed under /root. An overlay has the mode of its top layer.
    needed = (sys.base_prefix, sys.prefix, trainlaunch.__file__, _PREFIX or "/")
    parents = {parent for path in needed for parent in Path(path).resolve().parents}
    for index, folder in enumerate(sorted(p for p in parents if not p.stat().st_mode & 1)):
        top = host.base / f"open-{index}"
        top.mkdir()
        layers = f"lowerdir=/opt/ml/{top.name}:{folder}"
        host.setup.append(f"mount -t overlay overlay -o {shlex.join([layers, str(folder)])}")
    host.setup.append(f"chown {uid} /opt/ml /opt/ml/output /opt/ml/checkpoints")
    host.command = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups", *host.command]
