"""Decides what pip installs before the script starts, and explains why it could not."""

import logging
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from trainlaunch.errors import JobError
from trainlaunch.job.documents import read_text
from trainlaunch.job.paths import WARM_POOL
from trainlaunch.source.entry import Entry

logger = logging.getLogger("trainlaunch")

_REQUIREMENTS, _SETUP, _PYPROJECT = "requirements.txt", "setup.py", "pyproject.toml"


@dataclass(frozen=True)
class Install:
    argv: tuple[str, ...]
    """Runs in the code folder."""
    env: dict[str, str]
    """Added to the job's environment, for pip alone."""
    secrets: tuple[str, ...] = field(repr=False)


def plan_install(code: Path, entry: Entry, mode: str, environ: Mapping[str, str]) -> Install | None:
    found = [name for name in (_REQUIREMENTS, _SETUP) if os.path.isfile(code / name)]
    if _SETUP not in found and _declares_project(code, strict=mode == "all"):
        found.append(_PYPROJECT)
    if mode == "all":
        wanted = found
    elif mode == "default" and entry.python_args:
        wanted = [name for name in found if name != _PYPROJECT]
    else:
        wanted = []
    if skipped := [name for name in found if name not in wanted]:
        logger.info(
            "Not installed: %s. To install, set the hyperparameter sagemaker_trainlaunch_install "
            "to all (in a local run: --set install=all).",
            " and ".join(skipped),
        )
    if not wanted:
        return None

    argv = [sys.executable, "-m", "pip", "install"]
    if wanted != [_REQUIREMENTS]:
        argv.append(".")
    if _REQUIREMENTS in wanted:
        argv += ["-r", _REQUIREMENTS]
    defaults = {
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        "PIP_NO_INPUT": "1",
        "PIP_ROOT_USER_ACTION": "ignore",
        **_warm_pool_cache(environ),
    }
    env = {name: value for name, value in defaults.items() if not environ.get(name)}
    env["PYTHONUTF8"] = "1"  # Else pip and setup.py read files in the locale's encoding.
    secrets: tuple[str, ...] = ()
    if arn := environ.get("CA_REPOSITORY_ARN", "").strip():
        from trainlaunch.source.codeartifact import log_in

        login, token = log_in(arn, environ)
        env.update(login)
        secrets = (token,)
    return Install(tuple(argv), env, secrets)


def _declares_project(code: Path, *, strict: bool) -> bool:
    """Many a pyproject.toml only configures tools."""
    path = code / _PYPROJECT
    if not os.path.isfile(path):
        return False
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        try:
            document = tomllib.loads(read_text(path))
        except (ValueError, RecursionError) as error:
            raise JobError(f"{path} is not valid TOML: {error}. Correct it.") from None
    except JobError:
        if strict:
            raise
        return False
    tools = document.get("tool")
    return (
        "project" in document
        or (isinstance(tools, dict) and "poetry" in tools)
        or ("build-system" in document and os.path.isfile(code / "setup.cfg"))
    )


def _warm_pool_cache(environ: Mapping[str, str]) -> dict[str, str]:
    folder = environ.get(WARM_POOL)
    if not folder:
        return {}
    if environ.get("PIP_NO_CACHE_DIR"):
        logger.info("PIP_NO_CACHE_DIR is set, so wheels are not kept in the warm pool's cache.")
        return {}
    return {"PIP_CACHE_DIR": os.path.join(folder, "pip")}


_PIP_ERROR = re.compile(r"(?:ERROR|error): (.+)")
_BUILDING = re.compile(
    r"(?:Collecting|Processing|Obtaining|Failed building wheel for|Failed to build) '?([^\s']+)"
)
_BUILD_OUTPUT = re.compile(r"\[\d+ lines of output\]\n(.*?)\[end of output\]", re.DOTALL)
_CAUSE = re.compile(r"[\w.]*(?:Error|Exception)\b.*: .+|.*\b(?:fatal error|error|ERROR): .+")
_NETWORK = re.compile(
    r"connection broken by '(\w+)|(40[13]) Error|Could not fetch URL|Failed to (?:connect|resolve)"
)
_MAX_REASON = 400


def explain_install_failure(output: str) -> str:
    """A headline with the package and pip's own reason, from the end of pip's output."""
    text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", output).replace("\r", "\n")
    text = re.sub(r"(?<=://)[^/\s@]+@", "****@", text)
    package, reason = _package_and_reason(text)
    if len(reason) > _MAX_REASON:
        reason = f"{reason[: _MAX_REASON - 100]} ... {reason[-95:]}"
    return f"pip could not install {package or 'the dependencies'}: {reason}"


def _package_and_reason(text: str) -> tuple[str | None, str]:
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if not lines:
        return None, "it printed nothing"
    errors = [match[1] for line in text.splitlines() if (match := _PIP_ERROR.match(line))]

    if conflict := re.search(r"The conflict is caused by:\n((?: +.+\n?)+)", text):
        names = re.search(r"Cannot install (.+) because", text)
        causes = "; ".join(line.strip() for line in conflict[1].splitlines())
        return names[1] if names else None, f"the versions conflict. {causes}"
    if missing := re.search(r"^ERROR: (No matching distribution found for (.+))", text, re.M):
        if _NETWORK.search(text):
            return missing[2], (
                "the package index could not be reached, or refused the login. Without a way to "
                "the internet, set CA_REPOSITORY_ARN or put the packages in the image."
            )
        versions = re.search(r"\(from versions: (.+)\)", text)
        if not versions or versions[1] == "none":
            return missing[2], missing[1]
        newest = ", ".join(versions[1].split(", ")[-5:])
        return missing[2], f"{missing[1]} (the newest versions are {newest})"
    if "[end of output]" in text:
        return _failed_build(text)
    if "UnicodeDecodeError" in lines[-1]:
        return None, f"a requirements file is not UTF-8. Save it as UTF-8. {lines[-1]}"
    if errors and errors[-1] != "Exception:":
        return None, _with_detail(errors[-1], text)
    return None, lines[-1]


def _failed_build(text: str) -> tuple[str | None, str]:
    before, _, after = text.partition("[end of output]")
    block = _BUILD_OUTPUT.search(text)
    named = _BUILDING.findall(after)[:1] or _BUILDING.findall(
        text[: block.start()] if block else before
    )
    package = _without_path(named[-1]) if named else None
    lines = [line.strip() for line in (block[1] if block else before).splitlines() if line.strip()]
    # A compiler's complaint says more than the "command failed" that follows it.
    causes = [line for line in lines if "fatal error" in line][:1] or [
        line for line in lines if _CAUSE.fullmatch(line)
    ]
    return package, f"its build failed. {(causes or lines or [''])[-1]}".strip()


def _without_path(package: str) -> str:
    if archive := re.search(r"([^/]+)-[^/-]+\.(?:tar\.gz|zip)$", package):
        return archive[1]
    return "the project in the code folder" if package in (".", "./", "./.") else package


def _with_detail(error: str, text: str) -> str:
    """pip puts the substance of some errors on the lines after them."""
    rest = text[text.rindex(error) + len(error) :].strip("\n").partition("\n\n")[0]
    return " ".join(f"{error} {rest}".split())
