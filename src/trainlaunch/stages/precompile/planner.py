"""Plans a trial run that collects Neuron's graphs, and their compilation.

These are two launches. In a single one, `neuron_parallel_compile` looks for the graphs' names in
its command's output, and finds none because the ranks' output goes to the supervisor. With
`--command compile`, it finds the graphs in the cache instead.
"""

import re
from dataclasses import replace
from pathlib import Path

from trainlaunch.errors import JobError
from trainlaunch.job.compile_cache import find_cache
from trainlaunch.runners import process
from trainlaunch.runners.environment import CONTRACT
from trainlaunch.runners.plan import Plan, Planner, Request, Variable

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
    on_neuron = runner.drives_neuron and runner.shares_fate and job.devices.neuron_cores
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
    # Hosts that do not share their fate cannot wait for each other.
    if not runner.drives_neuron or (len(job.peers) > 1 and not runner.shares_fate):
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
