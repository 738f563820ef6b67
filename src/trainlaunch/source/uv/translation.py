"""Says pip's settings in uv's words. What the user has told uv itself wins."""

import logging
import math
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from trainlaunch.errors import JobError
from trainlaunch.job.packages import installed_version, release_of
from trainlaunch.source.install import PYPROJECT, read_toml
from trainlaunch.source.user_folders import home, own_config, shared_configs
from trainlaunch.source.uv.pip_settings import FALSE, LeftToPip, PipSettings, as_url, local_path

logger = logging.getLogger("trainlaunch")


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# How packages are found and fetched. The pip that gets uv is given these alone.
FETCHING = _names(
    "cache-dir cert client-cert constraint extra-index-url find-links index-url keyring-provider "
    "no-cache-dir no-index proxy retries timeout trusted-host"
)
_TRANSLATED = FETCHING | _names(
    "break-system-packages build-constraint build-isolation compile no-binary no-deps only-binary "
    "pre require-hashes require-virtualenv target"
)
# They change only what pip prints or asks, or ask for what uv always does.
_WITHOUT_EFFECT = _names(
    "config-file debug disable-pip-version-check exists-action local-log log log-file no-clean "
    "no-color no-input no-python-version-warning no-warn-conflicts no-warn-script-location "
    "progress-bar quiet resume-retries root-user-action upgrade-strategy use-pep517 verbose"
)
# They change what is installed or where, and uv has nothing that means the same.
_PIP_ONLY = _names(
    "abi all-releases check-build-dependencies config-settings dry-run editable force-reinstall "
    "global-option group ignore-installed ignore-requires-python implementation install-option "
    "isolated no-proxy-env no-require-hashes no-use-pep517 only-dependencies only-deps only-final "
    "platform prefer-binary prefix python python-version refresh-package report requirement "
    "requirements-from-script root source source-dir source-directory src upgrade "
    "uploaded-prior-to use-deprecated user"
)
# pip trusts the system's certificates, and uv only its own.
_SYSTEM_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")


@dataclass(frozen=True)
class Translation:
    """pip's settings, for `uv pip install`."""

    arguments: list[str]
    env: dict[str, str] = field(repr=False)
    lines: list[str] = field(repr=False)
    """For a constraints file, where they rank below uv's own settings and no process lists them."""
    build_lines: list[str] = field(repr=False)


def refuse_what_only_pip_does(pip: PipSettings) -> None:
    names = [name for name in pip.values.keys() & _PIP_ONLY if _is_set(pip, name)]
    if pip.values.get("keyring-provider") == "import":
        names.append("keyring-provider=import")
    if pip.flag("require-virtualenv") and sys.prefix == sys.base_prefix:
        names.append("require-virtualenv")
    if names:
        raise LeftToPip(f"uv has nothing like pip's setting {' and '.join(sorted(names))}")


def _is_set(pip: PipSettings, name: str) -> bool:
    return pip.values[name].lower() not in FALSE


def translate(pip: PipSettings, environ: Mapping[str, str], code: Path) -> Translation:
    if unknown := pip.values.keys() - _TRANSLATED - _WITHOUT_EFFECT - _PIP_ONLY:
        logger.info("uv is not given these settings of pip: %s.", ", ".join(sorted(unknown)))
    arguments = ["--no-deps"] * pip.flag("no-deps")
    if target := pip.values.get("target"):
        arguments += ["--target", target]
    constraints, for_builds = pip.items("constraint"), pip.items("build-constraint")
    # Before 26.2, pip applies its constraints to builds too.
    if not for_builds and release_of(installed_version("pip")) < (26, 2):
        for_builds = constraints
    return Translation(
        arguments,
        {**_options(pip, environ, code), **_network(pip, environ)},
        _sources(pip) + _includes(constraints, environ.get("UV_CONSTRAINT", ""), code),
        _includes(for_builds, environ.get("UV_BUILD_CONSTRAINT", ""), code),
    )


def _includes(pips: list[str], own: str, code: Path) -> list[str]:
    """uv's variable is repeated here, because our argument takes its place."""
    return [f"-c {as_url(place, code)}" for place in (*pips, *own.split())]


def _sources(pip: PipSettings) -> list[str]:
    if pip.flag("no-index"):
        lines = ["--no-index"]
    else:
        names = ("index-url", "extra-index-url")
        lines = [f"--{name} {url}" for name in names for url in pip.items(name)]
    for url in pip.items("find-links"):
        if (path := local_path(url)) and not os.path.exists(path):  # uv would fail.
            logger.info("Ignoring %s in pip's find-links: it does not exist.", path)
        else:
            lines.append(f"--find-links {url}")
    for name in ("no-binary", "only-binary"):
        lines += [f"--{name} {one}" for item in pip.items(name) for one in item.split(",") if one]
    return lines


def _options(pip: PipSettings, environ: Mapping[str, str], code: Path) -> dict[str, str]:
    """A variable would beat uv's files, so none is set that they have a value for."""
    options = {
        # pip takes the best version of all indexes, and uv that of the first to know the name.
        "index-strategy": pip.sources() > 1 and "unsafe-best-match",
        "prerelease": pip.flag("pre") and "allow",
        "keyring-provider": pip.values.get("keyring-provider") == "subprocess" and "subprocess",
        "no-build-isolation": not pip.flag("build-isolation", True) and "1",
        "require-hashes": pip.flag("require-hashes") and "1",
        "break-system-packages": pip.flag("break-system-packages") and "1",
    }
    own = _own_settings(environ, code)
    if not own & {"cache-dir", "no-cache"}:
        options |= _cache(pip, environ, code)
    return {
        f"UV_{name.upper().replace('-', '_')}": value
        for name, value in options.items()
        if isinstance(value, str) and name not in own
    }


def _cache(pip: PipSettings, environ: Mapping[str, str], code: Path) -> dict[str, str]:
    chosen = pip.values.get("cache-dir")
    parent = chosen or environ.get("XDG_CACHE_HOME") or f"{home(environ)}/.cache"
    folder = code / os.path.expanduser(parent) / "uv"
    if "no-cache-dir" not in pip.values:
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):  # pip does without a cache that it cannot write.
            # Through a hard link, a change to an installed file would reach later jobs.
            return {"cache-dir": str(folder), "link-mode": "copy"} if chosen else {}
    return {"no-cache": "1"}


def _own_settings(environ: Mapping[str, str], code: Path) -> set[str]:
    """The names that have a value in uv's variables or files."""
    names = {
        name[3:].lower().replace("_", "-")
        for name, value in environ.items()
        if name.startswith("UV_") and value
    }
    folders = (own_config(environ), *shared_configs(environ), "/etc")
    files = [PYPROJECT, "uv.toml", *(f"{folder}/uv/uv.toml" for folder in folders)]
    if "config-file" in names:
        files = [environ["UV_CONFIG_FILE"]]
    elif environ.get("UV_NO_CONFIG", "0").lower() not in FALSE:
        files = []
    for file in files:
        with suppress(JobError, AttributeError, TypeError):  # uv reports a file that is wrong.
            table = read_toml(code / file)
            table = table.get("tool", {}).get("uv", {}) if file == PYPROJECT else table
            names.update(table, table.get("pip", {}))
    return names


def _network(pip: PipSettings, environ: Mapping[str, str]) -> dict[str, str]:
    env = {}
    for name, variable in (("timeout", "UV_HTTP_TIMEOUT"), ("retries", "UV_HTTP_RETRIES")):
        if name in pip.values and not environ.get(variable):
            try:
                env[variable] = str(math.ceil(float(pip.values[name])))
            except (ValueError, OverflowError):
                raise LeftToPip(f"pip's setting {name} is not a number") from None
    if hosts := pip.items("trusted-host"):
        env["UV_INSECURE_HOST"] = " ".join([*hosts, *environ.get("UV_INSECURE_HOST", "").split()])
    bundles = (
        pip.values.get("cert"),
        *map(environ.get, ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")),
        *filter(os.path.isfile, _SYSTEM_BUNDLES),
    )
    if bundle := os.path.expanduser(next(filter(None, bundles), "")):
        env["SSL_CERT_DIR" if os.path.isdir(bundle) else "SSL_CERT_FILE"] = bundle
    if certificate := pip.values.get("client-cert"):
        env["SSL_CLIENT_CERT"] = os.path.expanduser(certificate)
    if proxy := pip.values.get("proxy"):
        proxy = proxy if "://" in proxy else f"http://{proxy}"
        for name, value in (("http_proxy", proxy), ("https_proxy", proxy), ("no_proxy", "")):
            env[name] = env[name.upper()] = value
    return env
