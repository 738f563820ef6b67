"""Plans a trial run that collects Neuron's graphs, and their compilation.

These are two launches. In a single one, `neuron_parallel_compile` looks for the graphs' names in
its command's output, and finds none because the ranks' output goes to the supervisor. With
`--command compile`, it finds the graphs in the cache instead.
"""

import logging
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from trainlaunch.background import in_background
from trainlaunch.errors import JobError
from trainlaunch.folders import walk
from trainlaunch.job.compile_cache import find_cache
from trainlaunch.job.paths import make_private
from trainlaunch.record import format
from trainlaunch.runners import process
from trainlaunch.runners.environment import CONTRACT
from trainlaunch.runners.plan import Hooks, Plan, Planner, Request, Site, Variable

log = logging.getLogger("trainlaunch")

_COMPILER = "neuron_parallel_compile"
PROGRAMS = {"compilation": _COMPILER}
_PREREQUISITES = {_COMPILER: "install torch-neuronx (the XLA stack) from the Neuron index"}
_ONLY_COMPILES = (
    "RUN_NEURON_PARALLEL_COMPILE=1: this job only compiles. Its losses, checkpoints and "
    "outputs are not a trained model. To train afterwards, set neuron_precompile."
)


def plans(request: Request, training: Plan, planner: Planner) -> list[Plan]:
    """Return the plans of the trial run and the compilation, or none if the job has neither."""
    job = request.job
    if job.settings.neuron_precompile:
        _check(request, training)
        arguments = (*job.arguments, *job.settings.neuron_precompile_args)
        trial = planner(replace(request, job=replace(job, arguments=arguments)))
        trial = replace(trial, warnings=(), why="neuron_precompile is on")
        return [_diverted(request, _collecting(trial)), _compiling(request, trial)]
    if only_compiles(request, training):
        _check_stack(request, "RUN_NEURON_PARALLEL_COMPILE=1", "Unset it")
        trial = replace(training, warnings=(*training.warnings, _ONLY_COMPILES))
        return [_collecting(trial), _compiling(request, trial)]
    return []


def only_compiles(request: Request, training: Plan) -> bool:
    """Say whether RUN_NEURON_PARALLEL_COMPILE=1 makes this a job that does not train."""
    job, runner = request.job, training.abilities
    on_neuron = runner.drives_neuron and runner.is_distributed and job.devices.neuron_cores
    asked = job.environ.get("RUN_NEURON_PARALLEL_COMPILE") == "1"
    return bool(on_neuron and asked and not job.settings.neuron_precompile)


def warnings(request: Request) -> tuple[str, ...]:
    settings = request.job.settings
    if settings.neuron_precompile_args and not settings.neuron_precompile:
        return ("neuron_precompile_args has no effect, as neuron_precompile is off.",)
    return ()


def stand_in(scratch: Path, folder: Path) -> Path:
    """Return the folder that a trial run is told to write to, in place of `folder`."""
    return scratch / "trial" / folder.name


def _check(request: Request, training: Plan) -> None:
    job = request.job
    if not job.devices.neuron_cores:
        raise JobError(
            f"neuron_precompile is on, but there are no NeuronCores {job.devices.origin}. "
            "Choose a trn1, trn1n or trn2 instance type, or turn it off."
        )
    _check_stack(request, "neuron_precompile", "Turn it off")
    runner = training.abilities
    # Under the process runner, nothing has to make the hosts wait for each other.
    if not runner.drives_neuron or (len(job.peers) > 1 and not runner.is_distributed):
        raise JobError(
            f"neuron_precompile does not work with the {training.runner} runner on "
            f"{len(job.peers)} host(s). Use the torch_distributed distribution, or turn it off."
        )


def _check_stack(request: Request, switch: str, remedy: str) -> None:
    if request.job.neuron_stack == "native":
        raise JobError(
            f"{switch} needs {_COMPILER}, which only Neuron's XLA stack has, and this image has "
            f"native TorchNeuron. {remedy}, and set compile_cache so that only the first job "
            "compiles."
        )


def _collecting(trial: Plan) -> Plan:
    return replace(
        trial,
        stage="trial run",
        launcher=(_COMPILER, "--command", "collect", *trial.launcher),
        await_launcher=True,
        required_programs={**trial.required_programs, **_PREREQUISITES},
    )


def _compiling(request: Request, trial: Plan) -> Plan:
    return replace(
        process.plan(request),
        stage="compilation",
        script=(_COMPILER, "--command", "compile"),
        env=trial.env,
        why=trial.why,
        warnings=(),
    )


def _diverted(request: Request, trial: Plan) -> Plan:
    """Point the script's variables and arguments away from the folders that SageMaker uploads."""
    paths, environ = request.job.paths, request.job.environ
    folders = (paths.model, paths.checkpoints, paths.output_data, paths.intermediate)
    stand_ins = {str(folder): str(stand_in(request.scratch, folder)) for folder in folders}
    mention = re.compile(rf"(?<![\w.-])({'|'.join(map(re.escape, stand_ins))})(?![\w.-])")

    def diverted(text: str) -> str:
        return mention.sub(lambda match: stand_ins[match[1]], text)

    env, caches = dict(trial.env), list[Path]()
    if (ours := find_cache(request.job)) and ours.store:
        caches.append(Path(ours.store))
    for name, value in trial.environment(environ).items():
        if name == "NEURON_CC_FLAGS":
            caches += map(Path, re.findall(r"--cache_dir[= ]['\"]?([^\s'\"]+)", value))
        elif "CACHE" in name and not (name in env and env[name].why == CONTRACT):
            caches.append(Path(value))
        elif diverted(value) != value:
            env[name] = Variable(diverted(value), "a trial's outputs are invalid")
    return replace(
        trial,
        script=tuple(map(diverted, trial.script)),
        env=env,
        rolled_back=folders,
        not_rolled_back=tuple(cache for cache in caches if mention.match(str(cache))),
    )


def hooks(plan: Plan) -> Hooks:
    """Undo what a trial run does to the folders that SageMaker uploads.

    The plan points the script at other folders, but a script may have `/opt/ml/model` hard-coded.
    Hosts may share these folders, so several hosts may restore one folder at the same time.
    """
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
