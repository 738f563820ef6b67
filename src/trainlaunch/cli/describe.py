"""The options with which `run` and `plan` describe a job."""

import argparse
import json
import os
import re
from pathlib import Path
from typing import Any

from trainlaunch.errors import JobError
from trainlaunch.job.documents import decode_value, read_object
from trainlaunch.job.runner_table import RUNNERS
from trainlaunch.job.settings import HYPERPARAMETER_PREFIX, parse_setting, whole_number
from trainlaunch.local.description import Description

_LARGEST_COUNT = 4096


def add_job_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    parser.set_defaults(takes_script_args=True)
    parser.epilog = "Arguments after -- go to the script as they are."
    add("script", nargs="?", metavar="SCRIPT", help="the entry point")
    add("-m", "--module", metavar="NAME", help="run a module in place of SCRIPT")
    add("--source-dir", type=Path, metavar="DIR", help="the code folder (default: the script's)")
    add("--hosts", type=_count, default=1, metavar="N", help="default: 1")
    add("--processes-per-host", type=_count, metavar="N", help="default: one for each device")
    add("--runner", choices=RUNNERS, help="default: torchrun for several ranks, else process")
    add("--hyperparameters", type=Path, metavar="FILE", help="a JSON or YAML file")
    pairs: dict[str, Any] = {"type": _pair, "action": "append", "default": []}
    add("--channel", **pairs, metavar="NAME=PATH", help="an input channel")
    add("--set", **pairs, metavar="NAME=VALUE", help="a trainlaunch setting")
    add(
        "--env",
        action="append",
        default=[],
        metavar="NAME[=VALUE]",
        help="a variable of the job (default value: the one in your environment)",
    )


def describe(options: argparse.Namespace) -> Description:
    given = read_object(options.hyperparameters) if options.hyperparameters else {}
    hyperparameters = {name: _as_text(name, value) for name, value in given.items()}
    settings = {name.lower().replace("-", "_"): value for name, value in options.set}
    for name in ("module", "runner", "processes_per_host"):
        if getattr(options, name) is not None:
            settings[name] = getattr(options, name)
    parsed: dict[str, Any] = {
        name: parse_setting(name, value, f"--set {name}") for name, value in settings.items()
    }
    if options.script_args:
        parsed["args"] = [*parsed.get("args", ()), *options.script_args]
    for name, value in parsed.items():
        hyperparameters[HYPERPARAMETER_PREFIX + name] = json.dumps(value)

    code, program = _locate(options.script, options.source_dir)
    if program:
        hyperparameters["sagemaker_program"] = json.dumps(program)
    elif not {"sagemaker_program", f"{HYPERPARAMETER_PREFIX}module"} & hyperparameters.keys():
        raise JobError("There is nothing to run. Name a script, or a module with -m.")
    channels = {name: Path(path).expanduser().absolute() for name, path in options.channel}
    return Description(
        code, options.hosts, hyperparameters, channels, dict(map(_variable, options.env))
    )


def _variable(text: str) -> tuple[str, str]:
    """Read one `--env` option. No message shows the value, which may be a secret."""
    name, equals, value = text.partition("=")
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        shown = re.sub(r"(?s)(?<=[^\w.-]).+", "...", name)
        raise JobError(
            f"{shown!r} in --env is not the name of a variable. Write NAME=VALUE or NAME, with "
            "letters, digits and underscores in the name, and no digit first."
        )
    if name == "SAGEMAKER_BASE_DIR" or name.startswith("_TRAINLAUNCH_"):
        raise JobError(f"trainlaunch sets {name} itself. Take it out of --env.")
    if not equals and name not in os.environ:
        raise JobError(
            f"--env {name} passes on a variable that is not set here. Export it, or write "
            f"--env {name}=VALUE. If the option is the script's, put -- before it."
        )
    return name, value if equals else os.environ[name]


def _as_text(name: str, value: object) -> str:
    """Encode a value as text, as the SDK does. A file copied from a job holds such text already."""
    decoded = decode_value(name, value)
    # Decoding would turn the text "1.10" into the number 1.1, so such text is quoted.
    respelled = isinstance(decoded, int | float) and json.dumps(decoded) != value
    return value if isinstance(value, str) and not respelled else json.dumps(value)


def _locate(script: str | None, source_dir: Path | None) -> tuple[Path, str | None]:
    """Return the code folder, and the script's path inside it."""
    if source_dir and not source_dir.is_dir():
        raise JobError(f"The code folder {source_dir} is not a folder. Correct --source-dir.")
    if script is None:
        return (source_dir or Path()).resolve(), None
    path = Path(os.path.abspath(script))
    if source_dir is None:
        return path.parent.resolve(), path.name
    folder = Path(os.path.abspath(source_dir))
    inside = path.is_relative_to(folder) and not (folder / script).exists()
    return folder.resolve(), str(path.relative_to(folder)) if inside else script


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    return name, value


def _count(text: str) -> int:
    try:
        return whole_number(1, _LARGEST_COUNT)(text)
    except ValueError as wanted:
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}") from None
