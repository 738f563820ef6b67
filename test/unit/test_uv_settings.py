"""pip's settings as we read them, held against pip itself, and what uv is then told."""

import contextlib
import logging
import os

import pytest
from pip._internal.commands import create_command
from sources import write_files

from trainlaunch.source.uv.pip_settings import LeftToPip, read_pip_settings
from trainlaunch.source.uv.translation import refuse_what_only_pip_does, translate


@pytest.fixture
def told(tmp_path):
    def run(files=None, **variables):
        write_files(tmp_path, {"requirements.txt": "", **(files or {})})
        environ = {"HOME": str(tmp_path), "PIP_CONFIG_FILE": os.devnull, **variables}
        pip = read_pip_settings(environ, tmp_path, tmp_path / "requirements.txt")
        refuse_what_only_pip_does(pip)
        return translate(pip, environ, tmp_path)

    return run


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"PIP_INDEX_URL": "http://variable", "PIP_DEFAULT_TIMEOUT": "7"},
        {"PIP_INDEX_URL": "", "PIP_NO_BUILD_ISOLATION": "1", "PIP_NO_COMPILE": "off"},
        {"PIP_CONFIG_FILE": "chosen.conf"},
        {"PIP_CONFIG_FILE": "absent.conf"},
        {"XDG_CONFIG_HOME": "/absent"},
    ],
    ids=str,
)
def test_settings_rank_as_in_pip(tmp_path, monkeypatch, variables):
    files = {
        "shared/pip/pip.conf": "[install]\nretries = 1\n[global]\nindex-url = http://shared\n",
        ".pip/pip.conf": "[global]\r\nindex_url = http://old\r\ntimeout = 3\r\n",
        ".config/pip/pip.conf": "[global]\nretries = 2\nindex-url = http://user\n"
        "extra-index-url =\n  http://a\n  http://b%20c\nno-build-isolation = no\n"
        "[download]\ntimeout = 9\n",
        "chosen.conf": "[global]\ntimeout = 4\n",
    }
    monkeypatch.chdir(write_files(tmp_path, files))
    environ = {"HOME": str(tmp_path), "XDG_CONFIG_DIRS": str(tmp_path / "shared"), **variables}
    monkeypatch.setattr(os, "environ", environ)
    theirs, _ = create_command("install").parse_args([])
    ours = read_pip_settings(environ, tmp_path, None)
    assert ours.values["index-url"] == theirs.index_url
    assert ours.items("extra-index-url") == theirs.extra_index_urls
    assert float(ours.values["timeout"]) == theirs.timeout
    assert int(ours.values["retries"]) == theirs.retries
    assert ours.flag("build-isolation", True) == theirs.build_isolation
    assert ours.flag("compile", True) == theirs.compile


def test_no_option_of_pip_is_unknown_to_us(told, caplog):
    caplog.set_level(logging.INFO, "trainlaunch")
    options = create_command("install").parser.option_list_all
    names = {name for option in options for name in option._long_opts} - {"--help", "--use-feature"}
    for name in names:
        variable = "PIP" + name[1:].upper().replace("-", "_")
        with contextlib.suppress(LeftToPip):
            told(**{variable: "1"})
    assert not [line for line in caplog.messages if "uv is not given" in line]
    told(PIP_NEW_IDEA="1")
    assert caplog.messages[-1] == "uv is not given these settings of pip: new-idea."


@pytest.mark.parametrize(
    ("variables", "name", "value"),
    [
        ({"PIP_PRE": "yes"}, "UV_PRERELEASE", "allow"),
        ({"PIP_PRE": "yes", "UV_PRERELEASE": "disallow"}, "UV_PRERELEASE", None),
        ({"PIP_TIMEOUT": "0.5"}, "UV_HTTP_TIMEOUT", "1"),
        ({"PIP_RETRIES": "9", "UV_HTTP_RETRIES": "2"}, "UV_HTTP_RETRIES", None),
        ({"PIP_TRUSTED_HOST": "a\nb:1", "UV_INSECURE_HOST": "c"}, "UV_INSECURE_HOST", "a b:1 c"),
        ({"PIP_CERT": "/a.pem", "REQUESTS_CA_BUNDLE": "/b.pem"}, "SSL_CERT_FILE", "/a.pem"),
        ({"REQUESTS_CA_BUNDLE": "/b.pem", "SSL_CERT_FILE": "/c"}, "SSL_CERT_FILE", "/b.pem"),
        ({"PIP_CLIENT_CERT": "/me.pem"}, "SSL_CLIENT_CERT", "/me.pem"),
        ({"PIP_PROXY": "gate:3128"}, "HTTPS_PROXY", "http://gate:3128"),
        ({"PIP_BREAK_SYSTEM_PACKAGES": "true"}, "UV_BREAK_SYSTEM_PACKAGES", "1"),
        ({"PIP_KEYRING_PROVIDER": "subprocess"}, "UV_KEYRING_PROVIDER", "subprocess"),
        ({"PIP_NO_BUILD_ISOLATION": "1"}, "UV_NO_BUILD_ISOLATION", None),
        ({"PIP_NO_CACHE_DIR": "off"}, "UV_NO_CACHE", "1"),
        ({"HOME": "/dev/null"}, "UV_NO_CACHE", "1"),
        ({"PIP_CACHE_DIR": "kept", "UV_CACHE_DIR": "/mine"}, "UV_CACHE_DIR", None),
        ({"PIP_USER": "false"}, "UV_INDEX_STRATEGY", None),
    ],
    ids=str,
)
def test_what_uv_is_told(told, variables, name, value):
    assert told(**variables).env.get(name) == value


@pytest.mark.parametrize(
    "files",
    [
        {"uv.toml": "index-strategy = 'first-index'"},
        {"pyproject.toml": "[tool.uv.pip]\nindex-strategy = 'first-index'"},
        {".config/uv/uv.toml": "index-strategy = 'first-index'"},
    ],
    ids=list,
)
def test_uvs_own_files_win(told, files):
    assert told(PIP_EXTRA_INDEX_URL="http://b").env["UV_INDEX_STRATEGY"] == "unsafe-best-match"
    assert "UV_INDEX_STRATEGY" not in told(files, PIP_EXTRA_INDEX_URL="http://b").env


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_options_in_requirements_beat_the_settings(told, tmp_path, encoding):
    text = "-ihttp://${WHO}@mine # ours\r\n--pre --trusted-host=mine\r\n-r more/b.txt\r\n"
    files = {
        "requirements.txt": text.encode(encoding),
        "more/b.txt": "--extra-index-url \\\n http://b\n-f wheels\n-r ../requirements.txt\n",
        "more/wheels/.keep": "",
    }
    said = told(files, PIP_INDEX_URL="http://a", PIP_EXTRA_INDEX_URL="http://gone", WHO="me")
    assert said.lines == [
        "--index-url http://me@mine",
        "--extra-index-url http://b",
        f"--find-links {tmp_path.as_uri()}/more/wheels",
    ]
    assert (said.env["UV_PRERELEASE"], said.env["UV_INSECURE_HOST"]) == ("allow", "mine")


@pytest.mark.parametrize(
    ("files", "variables", "reason"),
    [
        ({}, {"PIP_USER": "1", "PIP_UPGRADE": "1"}, "setting upgrade and user"),
        ({}, {"PIP_KEYRING_PROVIDER": "import"}, "keyring-provider=import"),
        ({}, {"PIP_PRE": "perhaps"}, "pre is neither true nor false"),
        ({}, {"PIP_TIMEOUT": "long"}, "timeout is not a number"),
        ({"requirements.txt": "--prefer-binary"}, {}, "setting prefer-binary"),
        ({"requirements.txt": b"# caf\xe9"}, {}, "requirements.txt .* not Unicode"),
    ],
    ids=str,
)
def test_what_uv_cannot_heed_is_left_to_pip(told, files, variables, reason):
    with pytest.raises(LeftToPip, match=reason):
        told(files, **variables)
