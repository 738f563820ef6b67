"""The folder that a sandbox sees as /tmp."""

import fcntl
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from harness import cgroup

# On disk, and not in the checkout: hosts lay overlays over its parents, and layers may not nest.
PLACE, PREFIX = Path("/var/tmp"), "trainlaunch-test-"
FAILED = Path(__file__).parents[2] / ".failed"
RUNS_KEPT = 3


def _delete(folder):
    # Tests leave folders that even their owner may not enter.
    subprocess.run(["chmod", "-R", "u+rwX", folder], capture_output=True)
    shutil.rmtree(folder, ignore_errors=True)


def _lock(folder):
    descriptor = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def sweep():
    """Clear up after runs that lost their warden too, as in a power cut."""
    for folder in PLACE.glob(f"{PREFIX}*"):
        with suppress(OSError, AssertionError), ExitStack() as stack:  # It is still in use.
            if folder.lstat().st_uid == os.geteuid():
                groups = (folder / "cgroups").read_text().splitlines()
                stack.callback(os.close, _lock(folder))
                for group in groups:
                    cgroup.remove(group, timeout=2)
                _delete(folder)


def _named_in_tmp(words):
    names = re.findall(r"(?<![\w.])/tmp/([^/:\n]+)", "\n".join(words))
    return set(names) - {".", ".."}


class Scratch:
    def __init__(self, groups):
        self._folder = Path(tempfile.mkdtemp(prefix=PREFIX, dir=PLACE))
        _lock(self._folder)  # It holds until this process ends.
        (self._folder / "cgroups").write_text("".join(f"{group}\n" for group in groups))
        self.tmp = self._folder / "tmp"
        self.tmp.mkdir()
        self.tmp.chmod(0o1777)

    def mounts(self, command, env):
        """Shell commands that make it /tmp. What the run itself names in /tmp stays in sight."""
        paths = [__file__, os.getcwd(), sys.executable, sys.base_prefix, *sys.path]
        words = [*paths, *map(os.path.realpath, paths), *command, *env.values()]
        steps = []
        for name in _named_in_tmp(words):
            real, seen = Path("/tmp", name), self.tmp / name
            if os.path.exists(real):
                (seen.mkdir if real.is_dir() else seen.touch)()
                steps.append(shlex.join(["mount", "--rbind", str(real), str(seen)]))
        return [*steps, f"mount --rbind {self.tmp} /tmp"]

    def deliver(self, command):
        """Hand over what the command was asked to write in /tmp, such as a --junitxml."""
        for name in _named_in_tmp(command):
            if (self.tmp / name).exists() and not os.path.lexists(f"/tmp/{name}"):
                subprocess.run(["mv", self.tmp / name, "/tmp"])

    def keep(self, pattern):
        if logs := list(self.tmp.glob(pattern)):
            FAILED.mkdir(exist_ok=True)
            for old in sorted(FAILED.iterdir())[: 1 - RUNS_KEPT]:
                _delete(old)
            folder = tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=FAILED)
            subprocess.run(["mv", *logs, folder])
            print(f"This run's /tmp/{pattern} is kept in {folder}", file=sys.stderr, flush=True)

    def close(self):
        _delete(self._folder)
