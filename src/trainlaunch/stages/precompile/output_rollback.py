"""Undoes what a trial run does to the folders that SageMaker uploads.

The plan points the script at other folders, but a script may have `/opt/ml/model` hard-coded.
Hosts may share these folders, so several hosts may restore one folder at the same time.
"""

import logging
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from trainlaunch.background import in_background
from trainlaunch.errors import JobError
from trainlaunch.folders import walk
from trainlaunch.job.paths import make_private
from trainlaunch.record import format
from trainlaunch.runners.plan import Hooks, Plan, Site
from trainlaunch.stages.precompile.planner import stand_in

log = logging.getLogger("trainlaunch")


def hooks(plan: Plan) -> Hooks:
    rollbacks = []

    async def save(site: Site) -> None:
        records = site.job.paths.output_data / format.FOLDER
        rollback = OutputRollback(plan.rolled_back, (*plan.not_rolled_back, records), site.scratch)
        rollbacks.append(rollback)
        await in_background(rollback.save)

    async def restore(_: Site) -> None:
        await in_background(rollbacks.pop().restore)

    if not plan.rolled_back:
        return Hooks()
    return Hooks(before={"save the outputs": save}, after={"roll the outputs back": restore})


class OutputRollback:
    """Saves copies of `folders`, and later restores them. The paths in `exempt` are left alone."""

    def __init__(self, folders: tuple[Path, ...], exempt: tuple[Path, ...], scratch: Path) -> None:
        self._folders = folders
        self._exempt = exempt
        self._scratch = scratch
        self._copies = scratch / "saved"
        self._saved: dict[Path, tuple[tuple[int, ...], Path]] = {}

    def save(self) -> None:
        try:
            make_private(self._scratch)
            self._copies.mkdir()
            for folder in self._folders:
                stand_in(self._scratch, folder).mkdir(parents=True)
            for number, (path, state) in enumerate(self._entries()):
                copy = self._copies / str(number)
                if _is_copied(state):
                    shutil.copy2(path, copy, follow_symlinks=False)
                self._saved[path] = state, copy
        except OSError as error:
            raise JobError(
                f"Cannot copy the checkpoints and outputs to {self._scratch}, to keep them safe "
                f"from the trial run: {error}. Raise volume_size, or turn neuron_precompile off."
            ) from None

    def restore(self) -> None:
        try:
            undone = self._undo()
        except OSError as error:
            raise JobError(
                f"Cannot undo what the trial run wrote: {error}. Do not use this job's model or "
                "checkpoints. Make the script save nothing when NEURON_EXTRACT_GRAPHS_ONLY is set."
            ) from None
        for folder in (self._copies, *(stand_in(self._scratch, f) for f in self._folders)):
            shutil.rmtree(folder, ignore_errors=True)
        if undone:
            log.warning(
                "Undid the trial run's changes to %d path(s), such as %s. To keep invalid files "
                "from S3 altogether, save nothing when NEURON_EXTRACT_GRAPHS_ONLY is set.",
                *(len(undone), undone[0]),
            )

    def _undo(self) -> list[Path]:
        now, undone = dict(self._entries()), []
        for path, state in reversed(now.items()):
            before = self._saved[path][0] if path in self._saved else (0,)
            # A changed file is overwritten below and not removed, as another host may be restoring
            # it at this moment.
            if before == state or before[0] == state[0] == stat.S_IFREG:
                continue
            if not any(exempt.is_relative_to(path) for exempt in self._exempt):
                undone.append(path)
                with suppress(FileNotFoundError):
                    (path.rmdir if state[0] == stat.S_IFDIR else path.unlink)()
        for path, (state, copy) in self._saved.items():
            if now.get(path) != state:
                undone.append(path)
                path.parent.mkdir(parents=True, exist_ok=True)
                with suppress(FileExistsError):
                    if state[0] == stat.S_IFDIR:
                        path.mkdir()
                    elif _is_copied(state):
                        shutil.copy2(copy, path, follow_symlinks=False)
        return undone

    def _is_cache(self, folder: Path) -> bool:
        # If an uploaded folder is itself Neuron's cache, only this name marks the cache's part.
        return folder in self._exempt or folder.name.startswith("neuronxcc-")

    def _entries(self) -> Iterator[tuple[Path, tuple[int, ...]]]:
        """Yield each path with its type and, unless it is a folder, its size and mtime."""
        for root in self._folders:
            yield from self._entries_below(root)

    def _entries_below(self, root: Path) -> Iterator[tuple[Path, tuple[int, ...]]]:
        for name, status in walk(root, lambda folder: not self._is_cache(root / folder)):
            path, kind = root / name, stat.S_IFMT(status.st_mode)
            if not (self._is_cache(path) and path.is_dir()):
                marks = () if kind == stat.S_IFDIR else (status.st_size, status.st_mtime_ns)
                yield path, (kind, *marks)


def _is_copied(state: tuple[int, ...]) -> bool:
    return state[0] in (stat.S_IFREG, stat.S_IFLNK)
