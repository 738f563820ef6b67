"""The `trainlaunch` command, and the one place where errors become messages and exit codes."""

import argparse
import importlib
import os
import sys
from typing import NoReturn

from trainlaunch import __version__
from trainlaunch.errors import JobError, lacking
from trainlaunch.startup import (
    hold_signals,
    leave_ascii,
    prefer_standard_library,
    use_carried_packages,
)

# Each is a module here, with `configure(parser)` and `main(options)`. Only the chosen one is
# imported, as `train` is on every job's critical path.
_COMMANDS = {
    "train": "run the job in /opt/ml (the container's entrypoint)",
    "torchrun": "run a torchrun command line under supervision, on any cluster",
    "run": "run a script on this machine as SageMaker would",
    "plan": "show what each host would run, and why",
    "doctor": "check this image or machine, and say how to mend it",
    "status": "show a job as it is now, with each rank's step and line",
    "report": "show all that is known of a job, as text, as JSON or as one page",
    "bundle": "write one file that runs trainlaunch in an image without it",
}
_ANYWHERE = {"status", "report", "bundle"}


def main() -> NoReturn:
    try:
        sys.exit(_run(sys.argv[1:]))
    except (JobError, ModuleNotFoundError) as error:
        if not (known := error if isinstance(error, JobError) else lacking(error)):
            raise
        print(f"trainlaunch: error: {_masked(str(known))}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        sys.stderr.close()  # Python would complain again as it flushes stdout.
        sys.exit(141)


def _run(arguments: list[str]) -> int:
    if sys.platform != "linux" and arguments and arguments[0] in _COMMANDS.keys() - _ANYWHERE:
        raise JobError(
            f"trainlaunch {arguments[0]} needs Linux. Run it in a container or under WSL, or "
            "submit the job with attach."
        )
    if arguments[:1] in (["train"], ["torchrun"]):
        hold_signals()
    leave_ascii()
    prefer_standard_library()
    use_carried_packages()
    if arguments[:1] == ["torchrun"]:  # All that follows is torchrun's.
        arguments.insert(1, "--")
    split = arguments.index("--") if "--" in arguments else len(arguments)
    parser = argparse.ArgumentParser(
        prog="trainlaunch", description="Runs and supervises PyTorch training jobs."
    )
    parser.add_argument("--version", action="version", version=f"trainlaunch {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if arguments[:1] == [name]:
            module = importlib.import_module(f"{__name__}.{name}")
            module.configure(command)
            command.set_defaults(main=module.main, script_args=arguments[split + 1 :])
    options, unknown = parser.parse_known_args(arguments[:split])
    if unknown and "takes_script_args" in options:
        parser.exit(2, f"trainlaunch: error: {_without_dashes(arguments[0], unknown)}\n")
    if unknown:
        parser.error(_masked(f"unrecognized arguments: {' '.join(unknown)}"))
    code: int = options.main(options)
    return code


def _masked(message: str) -> str:
    from trainlaunch.job.secrets import Redactor

    redact = Redactor()
    redact.learn([os.environ, sys.argv])
    return redact(message)


def _without_dashes(command: str, unknown: list[str]) -> str:
    import shlex

    from trainlaunch.job.secrets import Redactor

    words = shlex.join(Redactor().arguments(unknown))
    return (
        f"unrecognized arguments: {words}\n"
        "If they are for the script, put -- before them, after trainlaunch's own options:\n"
        f"  trainlaunch {command} SCRIPT -- {words}"
    )
