"""What `sdk.attach` adds to a job, and how that is kept from the script."""

from dataclasses import replace

from trainlaunch.job.config import Config
from trainlaunch.job.paths import PLATFORM_BASE, Paths

CHANNEL = "trainlaunch"
BUNDLE = "trainlaunch.pyz"
_FOLDER = f"{PLATFORM_BASE.as_posix()}/input/data/{CHANNEL}"
ENTRYPOINT = ("python3", f"{_FOLDER}/{BUNDLE}")

# A tuning job cannot name an entrypoint. But that of AWS's images is a bash script, and bash first
# reads the file in this variable. Any other shell in the container reads it too, and goes on.
HOOK_VARIABLE, HOOK = "BASH_ENV", "start.sh"
HOOK_PATH = f"{_FOLDER}/{HOOK}"
HOOK_TEXT = f"""\
if [ "$*" = train ]; then
    exec {" ".join(ENTRYPOINT)} train
fi
"""


def without_our_channel(config: Config, paths: Paths) -> Config:
    if not (paths.channels / CHANNEL / BUNDLE).is_file():
        return config
    channels = {name: channel for name, channel in config.channels.items() if name != CHANNEL}
    return replace(config, channels=channels, is_attached=True)
