"""Asks pip for its settings, and gives them to uv, which reads none of them by itself.

A setting that is not named here leaves the install to pip, so that none is silently ignored.
"""

import ast
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib.util import find_spec
from itertools import filterfalse
from pathlib import Path
from urllib.parse import unquote, urlsplit

from trainlaunch.errors import JobError
from trainlaunch.job.documents import read_text
from trainlaunch.source.install import PYPROJECT, read_toml
from trainlaunch.source.install_commands import PIP, ask, home

# pip's settings by the names of its long options. The items of a list are separated by spaces.
PipSettings = dict[str, str]

FALSE = ("", "0", "n", "no", "f", "false", "off")
# These settings become variables with the same value.
_AS_VARIABLES = {
    "timeout": "UV_HTTP_TIMEOUT",
    "default-timeout": "UV_HTTP_TIMEOUT",
    "retries": "UV_HTTP_RETRIES",
    "client-cert": "SSL_CLIENT_CERT",
}
# These settings become arguments if they are true.
_AS_ARGUMENTS = ("break-system-packages", "compile", "no-deps", "no-index", "pre", "require-hashes")
# These settings each have a rule of their own below.
_BY_RULE = re.compile(
    "(extra-)?index-url|find-links|(build-)?constraint|(no|only)-binary|(no-)?cache-dir"
    "|cert|trusted-host|proxy|no-build-isolation|target"
)
# These settings do not change what is installed or where.
_WITHOUT_EFFECT = re.compile(
    "config-file|disable-pip-version-check|exists-action|log|no-color|no-compile|no-input"
    "|no-python-version-warning|no-warn-.*|progress-bar|quiet|root-user-action|verbose"
)
# With these settings of its own, uv is told where packages come from.
_PLACES = ("index", "default-index", "index-url", "extra-index-url", "no-index", "sources")
# pip trusts the system's certificates, but uv trusts only those that it was built with.
_SYSTEM_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")


class LeftToPip(Exception):
    """uv cannot do this install as pip would. The text says why."""


def read_pip_settings(environ: Mapping[str, str], code: Path) -> PipSettings:
    """Return the settings that `pip install` would use in the folder `code`."""
    listed = _list_config_files(environ, code) if find_spec("pip") else {}
    variables = {
        name[4:].lower().replace("_", "-"): {value}
        for name, value in environ.items()
        if name.startswith("PIP_") and value
    }
    settings = {}
    merged = {**listed.get("global", {}), **listed.get("install", {}), **variables}
    for name, values in merged.items():
        if _WITHOUT_EFFECT.fullmatch(name):
            continue
        if len(values) > 1:  # Since 25.2, pip lists each file's value and not which one wins.
            raise LeftToPip(f"pip's configuration files disagree about {name}")
        settings[name] = values.pop()
    return {name: value for name, value in settings.items() if value}


def add_requirements(pip: PipSettings, lines: Iterable[str], folder: Path) -> list[str]:
    """Add to `pip` what these requirements set and uv would ignore. Return their local projects."""
    projects = []
    for line in _with_included(lines, folder, set()):
        if re.match(r"-i|--index-url", line):  # For pip, this replaces all indexes so far.
            pip.pop("index-url", None)
            pip.pop("extra-index-url", None)
        for flag in re.findall(r"(?<!\S)--(pre|prefer-binary|require-hashes)(?!\S)", line):
            pip[flag] = "1"
        if re.search(r"(?<!\S)--hash\b", line):
            pip.setdefault("require-hashes", "1")
        if line.startswith((".", "/")) and os.path.isdir(folder / line.partition("[")[0]):
            projects.append(line)
    return projects


def uv_arguments(pip: PipSettings) -> list[str]:
    """Return the arguments for `uv pip install`. None of them can hold credentials."""
    unknown = filterfalse(_BY_RULE.fullmatch, pip.keys() - {*_AS_VARIABLES, *_AS_ARGUMENTS})
    # pip does not negate the value of most names that begin with "no-", so false counts for those.
    if names := [name for name in unknown if is_on(pip, name) or name.startswith("no-")]:
        raise LeftToPip(f"uv is not given pip's setting {' and '.join(sorted(names))}")
    arguments = [f"--{name}" for name in _AS_ARGUMENTS if is_on(pip, name)]
    if "no-build-isolation" in pip and not is_on(pip, "no-build-isolation"):
        arguments.append("--no-build-isolation")
    return arguments + (["--target", pip["target"]] if "target" in pip else [])


def uv_environment(pip: PipSettings, environ: Mapping[str, str], code: Path) -> dict[str, str]:
    """Return uv's whole environment. What the user has told uv itself wins over `pip`."""
    defaults = {variable: pip[name] for name, variable in _AS_VARIABLES.items() if name in pip}
    own = uvs_own_settings(environ, code)
    if not names_an_index(own) and "index-strategy" not in own:
        # pip takes the best version from all indexes. uv would stop at the first with that name.
        defaults["UV_INDEX_STRATEGY"] = "unsafe-best-match"
    if "cache-dir" not in own:
        defaults |= _cache(pip, environ, code)
    env = {**defaults, **environ, **_network(pip, environ), "UV_NO_WRAP": "1"}

    lists = {
        "UV_BUILD_CONSTRAINT": pip.get("build-constraint") or pip.get("constraint"),
        "UV_INSECURE_HOST": pip.get("trusted-host"),
    }
    for variable, items in lists.items():
        if items:
            env[variable] = " ".join(f"{items} {environ.get(variable, '')}".split())
    # The job's CodeArtifact repository wins even over an index that the image has set for uv.
    if environ.get("CA_REPOSITORY_ARN") and "index-url" in pip:
        env["UV_DEFAULT_INDEX"] = pip["index-url"]
    return env


def uv_constraints(pip: PipSettings, environ: Mapping[str, str], code: Path) -> list[str]:
    """Return the lines of a constraints file that names pip's indexes, links and constraints."""
    # The argument for this file replaces uv's variable, so the variable's files are included here.
    included = f"{pip.get('constraint', '')} {environ.get('UV_CONSTRAINT', '')}".split()
    lines = [f"-c {_as_url(place, code)}" for place in included]
    for name in ("index-url", "extra-index-url"):
        lines += [f"--{name} {url}" for url in pip.get(name, "").split()]
    for url in (_as_url(place, code) for place in pip.get("find-links", "").split()):
        # pip passes over a folder that is missing, where uv would fail.
        if not url.startswith("file:") or os.path.exists(unquote(urlsplit(url).path)):
            lines.append(f"--find-links {url}")
    for name in ("no-binary", "only-binary"):
        lines += [f"--{name} {one}" for one in pip.get(name, "").replace(",", " ").split()]
    return lines


def uvs_own_settings(environ: Mapping[str, str], code: Path) -> dict[str, str]:
    """By name, return the values in uv's variables and configuration files, joined as text."""
    own: dict[str, str] = defaultdict(str)
    for name in (name for name in environ if name.startswith("UV_") and environ[name]):
        own[name[3:].lower().replace("_", "-")] = environ[name]
    user = environ.get("XDG_CONFIG_HOME") or f"{home(environ)}/.config"
    folders = (user, *(environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":"), "/etc")
    files = [environ.get("UV_CONFIG_FILE", "uv.toml"), *(f"{at}/uv/uv.toml" for at in folders)]
    for file in (PYPROJECT, *files):
        with suppress(JobError, AttributeError, TypeError):  # uv reports a file that is wrong.
            table = read_toml(code / file)
            table = table.get("tool", {}).get("uv", {}) if file == PYPROJECT else table
            for name, value in (*table.items(), *table.get("pip", {}).items()):
                own[name] += f" {value}"
    return own


def names_an_index(own: Mapping[str, str]) -> bool:
    """Say whether uv's own settings name a place for packages."""
    return any(name in own for name in _PLACES)


def pip_lacks_an_index(pip: PipSettings, own: Mapping[str, str]) -> bool:
    """Say whether uv's own settings name a place for packages that pip's settings do not."""
    known = _urls(f"{pip.get('index-url', '')} {pip.get('extra-index-url', '')}")
    named = (_urls(own[name]) for name in _PLACES if name in own)
    return any(not urls or urls - known for urls in named)


def _urls(text: str) -> set[str]:
    """Logins are left out, as the two installers may be given theirs in different ways."""
    return {url.rstrip("/") for url in re.findall(r"://(?:[^/\s]*@)?([^\s'\"]+)", text)}


def is_on(pip: PipSettings, name: str) -> bool:
    return pip.get(name, "").lower() not in FALSE


def _list_config_files(environ: Mapping[str, str], code: Path) -> dict[str, dict[str, set[str]]]:
    """Return the values in pip's files, by section and name."""
    # A quiet pip would list nothing, and a pip with a log file would write credentials to it.
    argv = (*PIP, "config", "list", "--log", os.devnull)
    listing = ask(*argv, env={**environ, "PIP_QUIET": "0"}, cwd=code)
    sections: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for section, name, value in re.findall(r"^(\S+?)\.([\w-]+)=(['\"].*['\"])$", listing, re.M):
        sections[section][name].add(ast.literal_eval(value))
    if "quiet" not in sections[":env:"]:
        raise LeftToPip("`pip config list` failed")
    return sections


def _with_included(lines: Iterable[str], folder: Path, seen: set[str]) -> Iterable[str]:
    """Yield these lines of requirements, and those of the files that they include."""
    for line in (re.sub(r"(^|\s)#.*", "", line).strip() for line in lines):
        yield line
        if included := re.fullmatch(r"(?:-[rc]|--requirement|--constraint)[ =]*(.+)", line):
            path = folder / included[1].strip("'\"")
            if os.path.realpath(path) not in seen:
                seen.add(os.path.realpath(path))
                with suppress(JobError):  # uv reads a URL itself, and reports a file that is wrong.
                    yield from _with_included(read_text(path).splitlines(), path.parent, seen)


def _as_url(place: str, code: Path) -> str:
    """A URL has no spaces, and means the same in a file that lies in another folder."""
    if re.match(r"(?i)(https?|file):", place):
        return place
    return (code / os.path.expanduser(place)).absolute().as_uri()


def _cache(pip: PipSettings, environ: Mapping[str, str], code: Path) -> dict[str, str]:
    """Return the variables that put uv's cache inside pip's, or that turn it off."""
    usual = environ.get("XDG_CACHE_HOME") or f"{home(environ)}/.cache"
    folder = code / os.path.expanduser(pip.get("cache-dir", usual)) / "uv"
    if "no-cache-dir" not in pip:
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):  # pip does without a cache that it cannot write.
            # Through a hard link, a change to an installed file would reach later jobs.
            chosen = {"UV_CACHE_DIR": str(folder), "UV_LINK_MODE": "copy"}
            return chosen if "cache-dir" in pip else {}
    return {"UV_NO_CACHE": "1"}


def _network(pip: PipSettings, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that give uv the certificates and the proxy that pip would use."""
    env = {}
    bundles = (
        pip.get("cert"),
        *map(environ.get, ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")),
        *filter(os.path.isfile, _SYSTEM_BUNDLES),
    )
    if bundle := os.path.expanduser(next(filter(None, bundles), "")):
        env["SSL_CERT_DIR" if os.path.isdir(bundle) else "SSL_CERT_FILE"] = bundle
    if proxy := pip.get("proxy"):
        proxy = proxy if "://" in proxy else f"http://{proxy}"
        for name, value in (("http_proxy", proxy), ("https_proxy", proxy), ("no_proxy", "")):
            env[name] = env[name.upper()] = value
    return env
