"""What uv is told of pip's settings, and which of them leave the install to pip."""

import os
from contextlib import suppress

import pytest
from sources import write_files

from trainlaunch.source.uv.settings import (
    LeftToPip,
    add_requirements,
    read_pip_settings,
    uv_arguments,
    uv_constraints,
    uv_environment,
)


@pytest.fixture
def read(tmp_path):
    def read(files, **variables):
        write_files(tmp_path, files)
        folders = {"HOME": str(tmp_path), "XDG_CONFIG_DIRS": str(tmp_path / "shared")}
        return read_pip_settings({**folders, **variables}, tmp_path)

    return read


@pytest.fixture
def told(tmp_path):
    """Gives uv's environment."""
    return lambda pip, **variables: uv_environment(
        pip, {"HOME": str(tmp_path), **variables}, tmp_path
    )


def test_a_variable_beats_the_install_section_which_beats_the_global_one(read):
    conf = (
        "[install]\r\nretries = 1\r\ntimeout = 2\r\n[download]\r\ncert = x\r\n[global]\r\n"
        "retries = 3\r\nindex_url = http://me:it's@a\r\nfind-links =\r\n  b\r\n  c\r\n"
    )
    pip = read({".config/pip/pip.conf": conf}, PIP_TIMEOUT="4", PIP_INDEX_URL="")
    assert (pip["retries"], pip["timeout"], pip["index-url"]) == ("1", "4", "http://me:it's@a")
    assert pip["find-links"].split() == ["b", "c"]
    assert pip.get("cert") != "x"


def test_a_quiet_pip_with_a_log_gives_its_index_and_logs_no_password(read, tmp_path):
    conf = f"[global]\nquiet = 2\nlog = {tmp_path}/pip.log\nindex-url = http://me:s3cret@a\n"
    assert read({".pip/pip.conf": conf}, PIP_QUIET="1")["index-url"] == "http://me:s3cret@a"
    assert not (tmp_path / "pip.log").exists()


def test_of_two_files_that_disagree_the_weaker_is_never_taken(read):
    files = {
        "shared/pip/pip.conf": "[global]\nindex-url = http://weaker\n",
        ".config/pip/pip.conf": "[global]\nindex-url = http://stronger\n",
    }
    assert read(files, PIP_INDEX_URL="http://variable")["index-url"] == "http://variable"
    with suppress(LeftToPip):  # Only a pip before 25.2 tells which file wins.
        assert read(files)["index-url"] == "http://stronger"


def test_a_broken_pip_conf_is_left_to_pip(read):
    with pytest.raises(LeftToPip, match="pip config list"):
        read({".config/pip/pip.conf": "index-url = http://a"})


@pytest.mark.parametrize(
    ("pip", "variables", "name", "value"),
    [
        ({"timeout": "5"}, {}, "UV_HTTP_TIMEOUT", "5"),
        ({"retries": "9"}, {"UV_HTTP_RETRIES": "2"}, "UV_HTTP_RETRIES", "2"),
        ({"trusted-host": "a\nb:1"}, {"UV_INSECURE_HOST": "c"}, "UV_INSECURE_HOST", "a b:1 c"),
        ({"cert": "/a.pem"}, {"REQUESTS_CA_BUNDLE": "/b.pem"}, "SSL_CERT_FILE", "/a.pem"),
        ({}, {"REQUESTS_CA_BUNDLE": "/b.pem", "SSL_CERT_FILE": "/c"}, "SSL_CERT_FILE", "/b.pem"),
        ({"client-cert": "/me.pem"}, {}, "SSL_CLIENT_CERT", "/me.pem"),
        ({"proxy": "gate:3128"}, {}, "HTTPS_PROXY", "http://gate:3128"),
        ({"constraint": "a.txt"}, {}, "UV_BUILD_CONSTRAINT", "a.txt"),
        ({"no-cache-dir": "off"}, {}, "UV_NO_CACHE", "1"),
        ({}, {"HOME": os.devnull}, "UV_NO_CACHE", "1"),
        ({"cache-dir": "kept"}, {"UV_CACHE_DIR": "/mine"}, "UV_CACHE_DIR", "/mine"),
    ],
    ids=str,
)
def test_what_uv_is_told(told, pip, variables, name, value):
    assert told(pip, **variables).get(name) == value


@pytest.mark.parametrize(
    "files",
    [
        {"uv.toml": "index-strategy = 'first-index'"},
        {"pyproject.toml": "[tool.uv.pip]\nindex-strategy = 'first-index'"},
        {".config/uv/uv.toml": "index-strategy = 'first-index'"},
        {"pyproject.toml": "[[tool.uv.index]]\nurl = 'http://private'"},
    ],
    ids=str,
)
def test_uvs_own_files_keep_uvs_rule_for_several_indexes(told, tmp_path, files):
    assert told({})["UV_INDEX_STRATEGY"] == "unsafe-best-match"
    write_files(tmp_path, files)
    assert "UV_INDEX_STRATEGY" not in told({})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_options_in_requirements_beat_the_settings(tmp_path, encoding):
    files = {
        "requirements.txt": "-ihttp://mine # --prefer-binary\r\n-r more/b.txt\r\n".encode(encoding),
        "more/b.txt": "--pre\n-r ../requirements.txt\n",
    }
    write_files(tmp_path, files)
    pip = {"index-url": "http://a", "extra-index-url": "http://b", "find-links": "more /absent"}
    add_requirements(pip, ["-r requirements.txt"], tmp_path)
    assert uv_arguments(pip) == ["--pre"]
    assert uv_constraints(pip, {}, tmp_path) == [f"--find-links {tmp_path.as_uri()}/more"]


@pytest.mark.parametrize(
    ("pip", "reason"),
    [
        ({"user": "1", "upgrade": "yes", "force-reinstall": "false"}, "setting upgrade and user"),
        ({"keyring-provider": "import"}, "setting keyring-provider"),
        ({"new-idea": "1"}, "setting new-idea"),
        ({"no-use-pep517": "0"}, "setting no-use-pep517"),
    ],
    ids=str,
)
def test_what_uv_cannot_heed_is_left_to_pip(pip, reason):
    with pytest.raises(LeftToPip, match=reason):
        uv_arguments(pip)
