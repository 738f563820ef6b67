"""The names of what `sdk.attach` adds to a job. Both `attach` and the running job use them."""

from dataclasses import replace

from trainlaunch.job.config import Config
from trainlaunch.job.paths import PLATFORM_BASE, Paths

CHANNEL = "trainlaunch"
BUNDLE = "trainlaunch.pyz"
_FOLDER = f"{PLATFORM_BASE.as_posix()}/input/data/{CHANNEL}"
ENTRYPOINT = ("python3", f"{_FOLDER}/{BUNDLE}")

# A tuning job cannot name an entrypoint. But the entrypoint of AWS's images is a bash script, and
# bash first reads the file that this variable names. Every other bash in the container reads that
# file too, so the file acts only when the arguments are `train`.
HOOK_VARIABLE, HOOK = "BASH_ENV", "start.sh"
HOOK_PATH = f"{_FOLDER}/{HOOK}"
HOOK_TEXT = f"""\
if [ "$*" = train ]; then
    exec {" ".join(ENTRYPOINT)} train
fi
"""


def without_our_channel(config: Config, paths: Paths) -> Config:
    """Hide the bundle's channel from the script, and note that the job came through `attach`."""
    if not (paths.channels / CHANNEL / BUNDLE).is_file():
        return config
    channels = {name: channel for name, channel in config.channels.items() if name != CHANNEL}
    return replace(config, channels=channels, is_attached=True)
