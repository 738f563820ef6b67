"""Where the installers look for the user's files, under the job's variables."""

import os
from collections.abc import Mapping


def home(environ: Mapping[str, str]) -> str:
    return environ.get("HOME") or os.path.expanduser("~")


def own_config(environ: Mapping[str, str]) -> str:
    return environ.get("XDG_CONFIG_HOME") or f"{home(environ)}/.config"


def shared_configs(environ: Mapping[str, str]) -> list[str]:
    return (environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")
