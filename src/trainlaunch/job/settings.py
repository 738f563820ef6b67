"""Declares every setting, once. Parsing, error messages and the reference page come from here.

A value arrives as text or as JSON. Its parser raises ValueError with a phrase that says what it
wants, such as "true or false".
"""

import contextlib
import difflib
import json
import math
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar, cast

from trainlaunch.errors import JobError
from trainlaunch.job.runner_table import RUNNERS

_TRUE = {"true", "yes", "on", "1"}
_FALSE = {"false", "no", "off", "0"}
_SECONDS = {
    "ms": 0.001,
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
}
_LONGEST = 365 * 24 * 3600.0  # A year is longer than any job, and short enough for every timer.

HYPERPARAMETER_PREFIX = "sagemaker_trainlaunch_"
VARIABLE_PREFIX = "TRAINLAUNCH_"
AUTO = "auto"
# A stall is explained, and under `auto` ended, after these many seconds. The first of each pair
# holds before the 20th step. From then on, the limit is _GAPS times the longest gap between two
# steps, and at least the second of the pair.
_EXPLAIN_AFTER, _SOONEST_EXPLAINED = 300.0, 30.0
_END_AFTER, _SOONEST_ENDED = 1800.0, 300.0
# While a rank is busy, a stall is not explained sooner than this.
_EXPLAIN_BUSY_AFTER = 300.0
_GAPS = 5
_PROGRESS_EVERY = 60.0
# A variable's name that is this close to a setting's is a typo: "runer" is, and "install_dir" is
# not.
_NEAR_MISS = 0.82

T = TypeVar("T")


@dataclass(frozen=True)
class Limits:
    """How many seconds a stall may last before we act on it."""

    # The stall is explained after `explain` if no rank is busy, and otherwise after `explain_busy`.
    explain: float
    explain_busy: float
    # The attempt is ended after this long if no rank is busy. None means never.
    end: float | None


def _setting(default: T, parse: Callable[[object], T], meaning: str) -> T:
    return field(default=default, metadata={"parse": parse, "meaning": meaning})


def boolean(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in _TRUE | _FALSE:
        raise ValueError("true or false")
    return word in _TRUE


def duration(value: object) -> float:
    match = re.fullmatch(r"(\d+(?:\.\d*)?|\.\d+)\s*([a-z]*)", str(value).strip().lower())
    if not match or match[2] not in _SECONDS:
        raise ValueError("a time such as 90, 90s, 5m or 1.5h")
    return min(float(match[1]) * _SECONDS[match[2]], _LONGEST)


def positive_duration(value: object) -> float:
    if seconds := duration(value):
        return seconds
    raise ValueError("a time above zero")


def whole_number(minimum: int, maximum: int = 2**31) -> Callable[[object], int]:
    def parse(value: object) -> int:
        # "2.0" is how a tuner or spreadsheet spells 2; "1.000" may mean a thousand.
        match = re.fullmatch(r"\+?(\d{1,10})(?:\.0)?", str(value).strip())
        if not match or not minimum <= int(match[1]) <= maximum:
            upper = f"to {maximum}" if maximum < 2**31 else "up"
            raise ValueError(f"a whole number from {minimum} {upper}")
        return int(match[1])

    return parse


def choice(*words: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        word = str(value).strip().lower()
        if word not in words:
            raise ValueError(f"one of {', '.join(words)}")
        return word

    return parse


def cache_place(value: object) -> str:
    place = str(value).strip()
    if re.fullmatch(r"s3://[\w.-]+(/.*)?", place):
        return place.rstrip("/")
    if place.lower() not in ("auto", "checkpoints", "none"):
        raise ValueError("auto, checkpoints, none, or a prefix such as s3://bucket/cache")
    return place.lower()


def text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("text")
    return value.strip()


def module_names(value: object) -> tuple[str, ...]:
    """Read a list as JSON or Python spells it, or names between commas or spaces."""
    names = re.findall(r"""[^\s,'"()\[\]]+""", str(value))
    if not all(part.isidentifier() for name in names for part in name.split(".")):
        raise ValueError("modules as Python imports them, such as lightning,sklearn.metrics")
    return tuple(dict.fromkeys(names))


def arguments(value: object) -> tuple[str, ...]:
    """Read a JSON list, or split text as a shell would, with nothing expanded."""
    try:
        if isinstance(value, str):
            if not value.lstrip().startswith("["):
                return tuple(shlex.split(value))
            value = json.loads(value)
        items = value if isinstance(value, list) else [value]
        if any(isinstance(item, list | dict) for item in items):
            raise ValueError
    except (ValueError, RecursionError):
        raise ValueError('a JSON list such as ["--tag", "a b"], or shell-quoted text') from None
    return tuple(item if isinstance(item, str) else json.dumps(item) for item in items)


def _preflight_level(value: object) -> str:
    if str(value).strip().lower() == "compile":
        return "compile"
    try:
        return "true" if boolean(value) else "false"
    except ValueError:
        raise ValueError("true, false or compile") from None


def _interval_or_switch(value: object) -> float:
    with contextlib.suppress(ValueError):
        return duration(value)
    try:
        return _PROGRESS_EVERY if boolean(value) else 0.0
    except ValueError:
        raise ValueError("a time such as 30s or 5m, or false") from None


def _time_or_auto(value: object) -> float | str:
    if str(value).strip().lower() == AUTO:
        return AUTO
    try:
        return positive_duration(value)
    except ValueError as wanted:
        raise ValueError(f"{wanted}, or {AUTO}") from None


def _modules_or_auto(value: object) -> tuple[str, ...] | str:
    word = str(value).strip().lower()
    if word in (AUTO, "none"):
        return AUTO if word == AUTO else ()
    try:
        return module_names(value)
    except ValueError as wanted:
        raise ValueError(f"{wanted}, or to {AUTO} or none") from None


@dataclass(frozen=True)
class Settings:
    runner: str | None = _setting(
        None,
        choice(*RUNNERS),
        f"One of `{'`, `'.join(RUNNERS)}`. Unset: from the SDK's distribution switches, and "
        "`process` without one.",
    )
    processes_per_host: int | None = _setting(
        None,
        whole_number(1, 4096),
        "Ranks on each host, for all runners but `process`. Unset: "
        "`sagemaker_mpi_num_of_processes_per_host`, else GPUs, else NeuronCores, else 1.",
    )
    install: str = _setting(
        "default",
        choice("default", "all", "none"),
        "`default` installs `setup.py` and `requirements.txt` for a Python entry point. `all` also "
        "installs a `pyproject.toml` project, with its `uv.lock` under uv, and does so for any "
        "entry point. `none` installs nothing.",
    )
    installer: str = _setting(
        "pip",
        choice("pip", "uv"),
        "`pip`, or the quicker `uv`, which heeds pip's settings.",
    )
    module: str | None = _setting(
        None, text, "Run `python -m NAME` in place of `sagemaker_program`."
    )
    args_style: str = _setting(
        "sagemaker",
        choice("sagemaker", "flags", "json", "hydra"),
        "How hyperparameters are spelled as arguments: `sagemaker`, `flags`, `json` or `hydra`.",
    )
    args: tuple[str, ...] = _setting(
        (),
        arguments,
        "Literal arguments, appended in their order: a JSON list, or shell-quoted text.",
    )
    log_prefix: bool = _setting(
        False,
        boolean,
        "Put host and rank before each line. This breaks `^` in metric patterns.",
    )
    log_bars: float | None = _setting(
        None,
        positive_duration,
        "Keep one redraw of a progress bar in this much time, and the last. Unset: keep all.",
    )
    probe: bool = _setting(
        True,
        boolean,
        "`false` loads nothing of ours into the script. Failures are then read from exit codes and "
        "stderr.",
    )
    progress: float = _setting(
        _PROGRESS_EVERY,
        _interval_or_switch,
        "How often the leader logs progress. `false` counts no steps and samples nothing.",
    )
    stop_grace: float = _setting(
        110.0,
        duration,
        "Time to save and clean up after a stop or a failure. SageMaker allows 120 s.",
    )
    linger: float = _setting(
        300.0,
        duration,
        "The longest wait for the script's background children.",
    )
    join_timeout: float = _setting(
        3600.0,
        positive_duration,
        "Time for all hosts to resolve and appear. Download and install do not count.",
    )
    host_timeout: float = _setting(
        120.0,
        positive_duration,
        "Silence after which a host counts as lost, unless collectives still complete.",
    )
    hang_timeout: float | str | None = _setting(
        None,
        _time_or_auto,
        "No progress and no busy rank for this long fails the attempt. `auto` learns the time from "
        "the job's steps, and is at least 5 minutes. Unset: explain a stall in the log, and end "
        "nothing.",
    )
    check_order: bool = _setting(
        False, boolean, "Fail at the first collective on which ranks disagree."
    )
    on_nan: str = _setting(
        "warn",
        choice("warn", "fail", "ignore"),
        "When the weights are no longer finite: `warn`, `fail` the attempt, or `ignore`.",
    )
    on_event: str | None = _setting(
        None,
        text,
        "A shell command that the leader runs for each event, such as a restart or the job's end. "
        "It gets the event as JSON on its standard input.",
    )
    max_restarts: int = _setting(
        0,
        whole_number(0),
        "Restarts of the whole job after a crash or a hang, inside the running containers.",
    )
    restart_args: tuple[str, ...] = _setting(
        (),
        arguments,
        "Arguments appended at a restart only, such as `--resume`, in the forms of `args`.",
    )
    share_checkpoints: bool = _setting(
        True,
        boolean,
        "Before a restart, each host gets the checkpoint files that the others wrote.",
    )
    preflight: str = _setting(
        "false",
        _preflight_level,
        "`true` tests the network, the devices and the collectives on all ranks before the script "
        "starts. `compile` also tests `torch.compile`.",
    )
    preflight_timeout: float = _setting(
        600.0, positive_duration, "Time for the preflight's ranks to pass their tests."
    )
    neuron_precompile: bool = _setting(
        False, boolean, "Compile with `neuron_parallel_compile`, then train. Only for XLA."
    )
    neuron_precompile_args: tuple[str, ...] = _setting(
        (), arguments, "Arguments appended for the trial run alone, to keep it short."
    )
    compile_cache: str = _setting(
        "auto",
        cache_place,
        "Where the caches of Inductor, Triton and Neuron outlive the job: `auto` (the warm pool, "
        "if there is one), `checkpoints`, an `s3://` prefix, or `none`.",
    )
    warm_start: bool = _setting(
        False,
        boolean,
        "Import torch once on each host, and fork the ranks from it. With `max_restarts`, also "
        "keep the next attempt's ranks ready.",
    )
    preload: tuple[str, ...] | str = _setting(
        cast("tuple[str, ...] | str", AUTO),
        _modules_or_auto,
        "A list of modules to import as if the script began with them, on every attempt, so that "
        "ready ranks have them. `auto` adds none to the script's opening imports, and `none` keeps "
        "no ranks ready.",
    )

    @property
    def preloads(self) -> tuple[str, ...]:
        return () if isinstance(self.preload, str) else self.preload

    def limits(self, longest_gap: float | None = None) -> Limits:
        """Work out the limits. `longest_gap` between two steps is known from the 20th step on."""
        explain, end = _EXPLAIN_AFTER, _END_AFTER
        if longest_gap is not None:
            learned = math.ceil(_GAPS * longest_gap)
            explain, end = max(learned, _SOONEST_EXPLAINED), max(learned, _SOONEST_ENDED)
        given = self.hang_timeout
        end_at = end if isinstance(given, str) else given
        return Limits(min(explain, end_at or explain), max(explain, _EXPLAIN_BUSY_AFTER), end_at)


DECLARED = {declared.name: declared for declared in fields(Settings)}


def read_settings(hyperparameters: Mapping[str, object], environ: Mapping[str, str]) -> Settings:
    """Read the settings. A hyperparameter wins over the variable of the same setting."""
    found: dict[str, Any] = {}
    foreign = _foreign_variables(environ)
    for kind, source, prefix in (
        ("variable", environ, VARIABLE_PREFIX),
        ("hyperparameter", hyperparameters, HYPERPARAMETER_PREFIX),
    ):
        for key, value in source.items():
            if key.startswith(prefix) and key not in foreign:
                name = _setting_name(key, prefix)
                found[name] = parse_setting(name, value, f"the {kind} {key}")
    settings = Settings(**found)
    if settings.check_order and not settings.probe:
        raise JobError("check_order works inside the script, which probe=false forbids. Unset one.")
    if settings.on_nan == "fail" and not (settings.probe and settings.progress):
        raise JobError(
            "on_nan=fail needs the steps to be followed, which probe=false and progress=false "
            "forbid. Unset one."
        )
    return settings


def variable_warnings(environ: Mapping[str, str]) -> list[str]:
    """Name the variables that `read_settings` ignores. Their values may be secrets."""
    names = ", ".join(_foreign_variables(environ))
    return [f"These variables are not settings, and are ignored: {names}."] if names else []


def parse_setting(name: str, value: object, origin: str) -> object:
    if name not in DECLARED:
        guess = "".join(f" Is it {near}?" for near in difflib.get_close_matches(name, DECLARED, 1))
        raise JobError(
            f"Unknown setting {name!r} in {origin}.{guess} Use one of: {', '.join(DECLARED)}."
        )
    declared = DECLARED[name]
    if isinstance(value, str) and value.startswith('"'):
        with contextlib.suppress(ValueError):  # The SDK's tuner encodes values twice.
            value = json.loads(value)
    blank = str(value).strip().lower()
    if value is None or blank == "" or (declared.default is None and blank in ("none", "null")):
        return declared.default
    try:
        return declared.metadata["parse"](value)
    except ValueError as wanted:
        raise JobError(f"Bad value {value!r} in {origin}. Set {name} to {wanted}.") from None


def _foreign_variables(environ: Mapping[str, str]) -> list[str]:
    """List the variables that have our prefix but resemble no setting.

    An image's ENV may set such variables, and so does Kubernetes for a service named trainlaunch.
    """
    return sorted(
        key
        for key in environ
        if key.startswith(VARIABLE_PREFIX)
        and not difflib.get_close_matches(
            _setting_name(key, VARIABLE_PREFIX), DECLARED, cutoff=_NEAR_MISS
        )
    )


def _setting_name(key: str, prefix: str) -> str:
    return key.removeprefix(prefix).lower().replace("-", "_")
