"""Runs scenarios as the attempts of jobs on hosts made of namespaces."""

import json
import socketserver
import tempfile
import threading
import time
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path

from harness import Cluster
from harness.cluster import write_files

from training.scenarios import HOSTS

SCRIPT = Path(__file__).with_name("train.py").read_text()
# The first optimizer imports torch._dynamo, which would cost each rank seconds in each attempt.
# And each fork leaves after its other exit handlers, as Python's teardown costs more than the run.
PRELOAD = """
    import atexit, gc, os, sys
    if "trainlaunch.restart.warm.fork_server_main" in sys.orig_argv:
        atexit.register(os._exit, 1)
        gc.disable()
        import torch._dynamo
"""


class SlowStore(socketserver.StreamRequestHandler):
    """Answers each request after the seconds that it names."""

    def handle(self):
        for line in self.rfile:
            time.sleep(float(line))
            self.wfile.write(b".")


class Jobs(ExitStack):
    def __init__(self):
        super().__init__()
        # The sandbox keeps a folder of this name if the benchmark fails.
        self.folder = Path(tempfile.mkdtemp(prefix="trainlaunch-"))
        self.cluster = self.enter_context(closing(Cluster(self.folder)))

    def prepare(self, scenarios, script=SCRIPT, hosts=HOSTS, command=None, **settings):
        job = self.cluster.prepare(
            script,
            files={"scenarios.json": json.dumps([asdict(scenario) for scenario in scenarios])},
            hosts=hosts,
            runner="torchrun",
            settings={"max_restarts": len(scenarios) - 1, "preload": "none", **settings},
            env={"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "eth0"},
            **({"command": command} if command else {}),
        )
        if settings.get("warm_start"):
            write_files(job.root, {"site/sitecustomize.py": PRELOAD})
            for host in job.hosts:
                host.env["PYTHONPATH"] = str(job.root / "site")
        store = socketserver.ThreadingUnixStreamServer(str(job.shared / "store"), SlowStore)
        store.daemon_threads = True
        threading.Thread(target=self.enter_context(store).serve_forever, daemon=True).start()
        self.callback(store.shutdown)
        return job


def run_together(jobs, when_ready=lambda: None):
    """No job takes a step while another still imports torch."""
    for job in jobs:
        job.start()
    for job in jobs:
        job.wait_for_marks("ready", len(job.hosts))
    when_ready()
    for job in jobs:
        job.mark("go")
    for job in jobs:
        for host in job.hosts:
            host.process.wait(timeout=1800)


def record(job):
    found = json.loads((job[0].base / "output/data/trainlaunch/algo-1.json").read_text())
    assert found["training"], f"The leader's record has no training.\n{job.logs()}"
    return found


def truth(job, attempt):
    """What each rank noted of its own time."""
    ranks = job.marks(f"truth-{attempt}")
    assert len(ranks) == len(job.hosts), job.logs()
    return ranks
