"""Samples what a running rank imports: to know when it has finished, and to suggest `preload`."""

import asyncio
import os
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from importlib.machinery import PathFinder
from itertools import pairwise

from trainlaunch.diagnose.wording import duration
from trainlaunch.probe import as_main
from trainlaunch.probe.link import IMPORTS
from trainlaunch.ranks.rank import Rank
from trainlaunch.restart.warm.opening import Import, opening_imports
from trainlaunch.restart.warm.ownership import Ownership
from trainlaunch.restart.warm.rank import code_folders

_INTERVAL = 0.05
# Seconds to wait for an answer, as a native library holds the GIL while it loads.
_PATIENCE = 120.0
# Seconds of late imports that are worth a line in the log, and a place in its list.
_MUCH, _COSTLY = 0.5, 0.1

# The file and line of each module that a thread is running, from the script inwards.
_Modules = tuple[tuple[str, int], ...]


class ImportSamples:
    """Of one rank, from its start until its first step."""

    def __init__(self, rank: Rank) -> None:
        self.seconds = defaultdict[_Modules, float](float)
        self._rank = rank
        self._sampled = self._imported = time.monotonic()

    async def follow(self, quiet: float) -> None:
        """Return once the rank has imported nothing for `quiet` seconds, or has made a step."""
        while not ((probe := self._rank.own_probe) and probe.has_stepped):
            await asyncio.sleep(_INTERVAL)
            modules = probe.modules if probe and await probe.ask(IMPORTS, _PATIENCE) else ()
            now = time.monotonic()
            if len(modules) > 1:
                self.seconds[modules] += now - self._sampled
                self._imported = now
            self._sampled = now
            if now - self._imported >= quiet:
                return


def preload_advice(
    seconds: Mapping[_Modules, float],
    argv: Sequence[str],
    env: Mapping[str, str],
    job_folders: Sequence[str],
) -> str | None:
    """The line for the log, if much importing has followed the script's opening imports.

    The first of the job's folders is the rank's working directory.
    """
    if sum(seconds.values()) < _MUCH:
        return None
    cwd, preload = job_folders[0], as_main.preloads(env)
    named = [os.path.join(cwd, entry) for entry in env.get("PYTHONPATH", "").split(os.pathsep)]
    path = [*code_folders(argv, env, cwd), *named, *sys.path]
    is_users = Ownership(job_folders, preload, path).is_users
    opening = list(opening_imports(argv, cwd, preload, path, lambda _, file: is_users(file)))
    places = {(_real(one.file), one.line) for one in opening}
    late = defaultdict[str, float](float)
    for modules, spent in seconds.items():
        for (importer, line), (file, _) in pairwise(modules):
            if os.path.isfile(file) and not is_users(file):
                if (_real(importer), line) not in places:
                    late[_module_name(file, path)] += spent
                break
    costly = [
        name
        for name, spent in late.items()
        if spent >= _COSTLY and name and name.partition(".")[0] not in sys.stdlib_module_names
    ]
    if (total := sum(map(late.__getitem__, costly))) < _MUCH:
        return None
    # The list comes before the script's own imports, so it repeats those to keep their order.
    early = (name for one in opening if not one.is_standard for name in _modules_of(one, path))
    names = [*preload, *early, *costly]
    return (
        f"The script spent {duration(total)} on imports after its opening ones, and so would each "
        "restart. If none of its lines must run before them, have them done ahead with "
        f"preload={','.join(dict.fromkeys(names))}"
    )


def _modules_of(one: Import, path: Sequence[str]) -> Iterator[str]:
    yield one.module
    folders = [os.path.join(entry, *one.module.split(".")) for entry in path]
    yield from (f"{one.module}.{it}" for it in one.names if PathFinder.find_spec(it, folders))


def _real(file: str) -> str:
    return file if file == as_main.PRELOAD_FILE else os.path.realpath(file)


def _module_name(file: str, path: Sequence[str]) -> str:
    """It is empty for a file that has not come from the path."""
    inside = (os.path.relpath(file, entry) for entry in path if entry)
    relative = min((it for it in inside if not it.startswith("..")), key=len, default="")
    return relative.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
