"""Spells hyperparameters as a script's arguments, and checks that Linux can pass them to it."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trainlaunch.errors import JobError
from trainlaunch.job.text import os_fault, readable_size

MAX_STRING = 128 * 1024 - 1  # Linux's MAX_ARG_STRLEN, less the closing NUL.
_MAX_TOTAL = 6 * 2**20  # Linux's ceiling, however large the stack may grow.
_LAUNCHER_ROOM = 16 * 1024  # This is left for what torchrun, mpirun and the keeper add.
_HOLD_ALL_HYPERPARAMETERS = ("SM_HPS", "SM_TRAINING_ENV", "SM_USER_ARGS", "SM_FRAMEWORK_PARAMS")
REMEDY = "Put large values in a file, in a channel or beside the code, and pass its path."

_HYDRA_KEY = re.compile(r"(\+{1,2}|~)?[\w$][\w$./@-]*", re.ASCII)
_HYDRA_DICT_KEY = re.compile(r"[\w/\\+.$%*@?|()\[\]{}:=, \t-]+", re.ASCII)
_HYDRA_WORD = re.compile(r"(?!(?i:true|false|null|inf|nan)$)[A-Za-z_/][\w./-]*", re.ASCII)


def script_arguments(
    hyperparameters: Mapping[str, Any], style: str, default: Sequence[str]
) -> tuple[str, ...]:
    """Spell the hyperparameters in `style`. `default` is their spelling in SageMaker's style."""
    if style == "sagemaker":
        return tuple(default)
    spell = _STYLES[style]
    return tuple(
        word for name in sorted(hyperparameters) for word in spell(name, hyperparameters[name])
    )


def check_total(hyperparameters: Mapping[str, Any]) -> None:
    """Refuse hyperparameters that are too large together.

    `check_fits` would refuse them too, but only after each value has been spelled and masked.
    """
    sizes = {
        name: len(json.dumps({name: value}, separators=(",", ":"))) - 1
        for name, value in hyperparameters.items()
    }
    if (total := sum(sizes.values())) > MAX_STRING:
        name = max(sizes, key=sizes.__getitem__)
        raise JobError(
            f"The hyperparameters take {total:,} bytes as JSON. One variable must hold them all, "
            f"and Linux allows it {MAX_STRING:,}. The largest is {name[:100]!r}, with "
            f"{sizes[name]:,}. {REMEDY}"
        )


def check_fits(
    argv: Sequence[str], env: Mapping[str, str], hyperparameters: Mapping[str, Any]
) -> None:
    """Refuse what `exec` would refuse, and name the hyperparameter or variable that is to blame."""
    strings = [(None, word) for word in argv] + [(name, f"{name}={env[name]}") for name in env]

    def origin(variable: str | None, text: str) -> str:
        if variable is None:
            return _origin_of_argument(text, argv, hyperparameters)
        return _origin_of_variable(variable, hyperparameters)

    for variable, text in strings:
        if fault := os_fault(text):
            raise JobError(
                f"Cannot start the script: {origin(variable, text)} holds {fault}, which cannot "
                "be passed to a program. Remove it, or encode the value as base64."
            )
    longest = max(strings, key=lambda pair: _size(pair[1]), default=(None, ""))
    if (size := _size(longest[1])) > MAX_STRING:
        raise JobError(
            f"Cannot start the script: {origin(*longest)} is too large. It makes "
            f"{longest[0] or 'one argument'} {size:,} bytes long, and Linux allows "
            f"{MAX_STRING:,}. {REMEDY}"
        )
    # Each string also takes a NUL and a pointer.
    total = sum(_size(text) + 9 for _, text in strings)
    limit = min(os.sysconf("SC_ARG_MAX"), _MAX_TOTAL) - _LAUNCHER_ROOM
    if total > limit:
        raise JobError(
            f"Cannot start the script: its arguments and variables take {readable_size(total)}, "
            f"and there is room for {readable_size(limit)}. The largest is {origin(*longest)}. "
            f"{REMEDY}"
        )


def hydra_escaped(text: str) -> str:
    """Escape text for use inside Hydra's single quotes."""
    # Inside quotes, backslashes are special only where a quote follows them.
    return re.sub(r"(?<!\\)(\\+)(?='|\Z)", r"\1\1", text).replace("'", "\\'")


def _as_flags(name: str, value: Any) -> list[str]:
    # The tuner, and callers of the API that use str(), send booleans as text.
    if value is True or value in ("True", "true"):
        return [_option(name)]
    if value is False or value in (None, "False", "false"):
        return []
    if isinstance(value, list):
        return [_option(name), *map(_json_spelling, value)]
    return _as_json(name, value)


def _as_json(name: str, value: Any) -> list[str]:
    word = _json_spelling(value)
    # On its own, argparse takes "-1e-05" or "-x" for another option.
    if word.startswith("-") and not re.fullmatch(r"-[0-9]*\.?[0-9]+", word):
        return [f"{_option(name)}={word}"]
    return [_option(name), word]


def _as_hydra(name: str, value: Any) -> list[str]:
    if not _HYDRA_KEY.fullmatch(name):
        raise JobError(
            f"The hyperparameter {name!r} is not a key that Hydra can read (args_style is hydra). "
            "Name it like model.depth, +new_key or ~old_key."
        )
    if name.startswith("~") and value in (None, ""):
        return [name]
    if isinstance(value, str) and _is_stringified(value):
        return [f"{name}={value}"]
    return [f"{name}={_hydra_value(name, value)}"]


_STYLES: dict[str, Callable[[str, Any], list[str]]] = {
    "flags": _as_flags,
    "json": _as_json,
    "hydra": _as_hydra,
}


def _option(name: str) -> str:
    return f"-{name}" if len(name) == 1 else f"--{name}"


def _json_spelling(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _is_stringified(text: str) -> bool:
    """True if the text spells a number or a boolean. The tuner sends the choice 256 as "256"."""
    if re.fullmatch(r"[0-9](\.[0-9]+)?e-[0-9]+", text):  # People write learning rates like this.
        return True
    with contextlib.suppress(ValueError):
        return text in ("True", "False", "true", "false") or text == str(int(text))
    with contextlib.suppress(ValueError):
        return text == str(float(text)) and text[-1].isdigit()
    return False


def _hydra_value(name: str, value: Any) -> str:
    if isinstance(value, list):
        return "[" + ",".join(_hydra_value(name, item) for item in value) + "]"
    if isinstance(value, dict):
        pairs = (f"{_hydra_key(name, key)}:{_hydra_value(name, value[key])}" for key in value)
        return "{" + ",".join(pairs) + "}"
    if isinstance(value, float):
        return repr(value)
    if not isinstance(value, str):
        return json.dumps(value)
    if _HYDRA_WORD.fullmatch(value):
        return value
    return f"'{hydra_escaped(value)}'"


def _hydra_key(name: str, key: str) -> str:
    if not _HYDRA_DICT_KEY.fullmatch(key):
        raise JobError(
            f"The hyperparameter {name!r} has the key {key!r}, which Hydra's grammar cannot "
            "spell (args_style is hydra). Use ASCII letters, digits, '_', '-' and '.'."
        )
    return re.sub(r"[\\()\[\]{}:=, \t]", r"\\\g<0>", key)


def _origin_of_variable(variable: str, hyperparameters: Mapping[str, Any]) -> str:
    for name in hyperparameters:
        if variable == f"SM_HP_{name.upper()}":
            return f"the hyperparameter {name!r}"
    if hyperparameters and variable in _HOLD_ALL_HYPERPARAMETERS:
        sizes = {name: len(json.dumps(value)) for name, value in hyperparameters.items()}
        name = max(sizes, key=sizes.__getitem__)
        if sum(sizes.values()) > MAX_STRING // 4:
            return f"the hyperparameter {name!r} (the largest of those in {variable})"
    return f"the variable {variable}"


def _origin_of_argument(word: str, argv: Sequence[str], hyperparameters: Mapping[str, Any]) -> str:
    position = list(argv).index(word)
    for name, value in hyperparameters.items():
        if (
            word.startswith((f"{name}=", f"{_option(name)}="))
            or (position and argv[position - 1] == _option(name))
            or (isinstance(value, list) and word in value)
        ):
            return f"the hyperparameter {name!r}"
    return f"argument {position} (from the setting 'args')"


def _size(text: str) -> int:
    return len(text.encode("utf-8", "surrogateescape"))
