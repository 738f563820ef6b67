"""Our one option on torchrun's command line: `--set NAME=VALUE`."""

import re
import textwrap
from collections.abc import Sequence

from trainlaunch.errors import JobError
from trainlaunch.job.settings import DECLARED, VARIABLE_PREFIX, parse_setting

_SET = "--set"
# These options of torchrun's take no value, so the word after one may be the script.
FLAGS = (
    *("-h", "--help", "--standalone", "-m", "--module", "--no-python", "--run-path"),
    "--virtual-local-rank",
)
_OF_HYPERPODRUN = re.compile(
    r"--((server|pre-train|post-train|inprocess)-.*|rdzv-backend=hyperpod)"
)
_MAIN_SETTINGS = ("hang_timeout", "on_nan", "on_event", "restart_args", "warm_start", "preflight")


def take_settings(arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Give torchrun's arguments, and the settings as variables. A script keeps its own `--set`."""
    kept: list[str] = []
    variables: dict[str, str] = {}
    rest = list(arguments)
    while rest and rest[0].startswith("-") and rest[0] != "--":
        option, sign, value = (word := rest.pop(0)).partition("=")
        # torchrun also takes underscores, and an option's first letters.
        is_flag = any(flag.startswith(option.replace("_", "-")) for flag in FLAGS)
        has_value = sign or (len(option) > 2 and not option.startswith("--"))
        values = [rest.pop(0)] if rest and not (has_value or is_flag) else []
        if _OF_HYPERPODRUN.fullmatch(f"{option.replace('_', '-')}={''.join(values) or value}"):
            raise JobError(
                f"{option} is for hyperpodrun, which is not supported: HyperPod's training "
                "operator talks to that agent alone. Use torchrun's options instead."
            )
        if option == _SET:
            variables |= _variable("".join(values) or value)
        else:
            kept += word, *values
    return kept + rest, variables


def help_text() -> str:
    lines = [
        "trainlaunch's own option:",
        f"  {_SET} NAME=VALUE      Give a setting, as does the variable {VARIABLE_PREFIX}NAME.",
        "",
        "the main settings (docs/settings.md has all):",
    ]
    for name in _MAIN_SETTINGS:
        meaning = DECLARED[name].metadata["meaning"]
        lines += textwrap.wrap(
            meaning, 79, initial_indent=f"  {name:22}", subsequent_indent=" " * 24
        )
    return "\n".join(lines)


def _variable(pair: str) -> dict[str, str]:
    name, sign, value = pair.partition("=")
    if not sign:
        raise JobError(f"{_SET} needs NAME=VALUE, as in {_SET} hang_timeout=10m.")
    name = name.lower().replace("-", "_")
    parse_setting(name, value, f"{_SET} {name}")
    return {VARIABLE_PREFIX + name.upper(): value}
