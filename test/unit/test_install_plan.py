import logging
import sys

import pytest

from trainlaunch.errors import JobError
from trainlaunch.job.packages import installed_version
from trainlaunch.source.entry import Entry
from trainlaunch.source.install import plan_install, quicker_ways
from trainlaunch.source.pip_failure import explain_install_failure

PYTHON = Entry((sys.executable, "train.py"), ("train.py",))
SHELL = Entry(("./train.sh",), None)
FILES = {
    "r": ("requirements.txt", "six"),
    "s": ("setup.py", ""),
    "p": ("pyproject.toml", "\ufeff[project]\r\nname = 'x'\r\n"),
    "o": ("pyproject.toml", "[tool.poetry]\nname = 'x'\n"),
    "t": ("pyproject.toml", "[tool.ruff]\n"),
    "b": ("pyproject.toml", "[project]\nname = \n"),
}


def lay_out(code, letters):
    for name, content in map(FILES.get, letters):
        (code / name).write_bytes(content.encode())


@pytest.mark.parametrize(
    ("files", "entry", "mode", "installed", "left"),
    [
        ("", PYTHON, "all", None, None),
        ("r", PYTHON, "default", "-r requirements.txt", None),
        ("s", PYTHON, "default", ".", None),
        ("rsp", PYTHON, "default", ". -r requirements.txt", None),
        ("rp", PYTHON, "default", "-r requirements.txt", "pyproject.toml"),
        ("rp", PYTHON, "all", ". -r requirements.txt", None),
        ("o", PYTHON, "all", ".", None),
        ("t", PYTHON, "all", None, None),
        ("b", PYTHON, "default", None, None),
        ("rs", SHELL, "default", None, "requirements.txt and setup.py"),
        ("r", SHELL, "all", "-r requirements.txt", None),
        ("r", PYTHON, "none", None, "requirements.txt"),
    ],
)
def test_what_is_installed_and_what_is_said(tmp_path, caplog, files, entry, mode, installed, left):
    caplog.set_level(logging.INFO, "trainlaunch")
    lay_out(tmp_path, files)
    install = plan_install(tmp_path, entry, mode, {})
    assert (install and " ".join(install.targets)) == installed
    assert [line.split(". To install")[0] for line in caplog.messages] == (
        [f"Not installed: {left}"] if left else []
    )


@pytest.mark.parametrize(
    ("locks", "mode", "installer", "locked", "said"),
    [
        (["uv.lock"], "all", "uv", True, None),
        (["uv.lock", "pdm.lock"], "all", "uv", True, "pdm.lock. uv.lock is installed instead"),
        (["uv.lock"], "default", "uv", False, "uv.lock. To install uv.lock as locked"),
        (["uv.lock"], "all", "pip", False, "uv.lock. To install uv.lock as locked"),
        (["poetry.lock", "pylock.gpu.toml"], "all", "uv", False, "poetry.lock and pylock.gpu.toml"),
        (["Pipfile.lock"], "default", "pip", False, "Pipfile.lock. To install the locked versions"),
    ],
)
def test_a_lock_file_is_used_or_named(tmp_path, caplog, locks, mode, installer, locked, said):
    caplog.set_level(logging.INFO, "trainlaunch")
    lay_out(tmp_path, "rp")
    for name in locks:
        (tmp_path / name).touch()
    assert plan_install(tmp_path, PYTHON, mode, {}, installer).locked == locked
    lines = [line for line in caplog.messages if line.startswith("Lock file not used: ")]
    assert [said in line for line in lines] == ([True] if said else [])


def test_only_a_slow_pip_gets_advice_and_only_what_is_not_yet_done():
    assert quicker_ways(14, "pip", {}) is None
    advice = quicker_ways(27.2, "pip", {})
    assert advice.startswith("pip took 27 s. To start sooner, set the hyperparameter")
    assert "installer to uv" in advice
    assert "warm pool" in advice
    advice = quicker_ways(27.2, "uv", {"SAGEMAKER_MANAGED_WARMPOOL_CACHE_DIRECTORY": "/warm"})
    assert advice == "pip took 27 s. To start sooner, put the packages in the image."


def test_a_broken_pyproject_is_named_when_it_was_asked_for(tmp_path):
    lay_out(tmp_path, "b")
    with pytest.raises(JobError, match=r"pyproject\.toml is not valid TOML.*line 2"):
        plan_install(tmp_path, PYTHON, "all", {})


@pytest.mark.parametrize(
    ("own", "cache"),
    [({}, "/warm/pip"), ({"PIP_CACHE_DIR": "/mine"}, None), ({"PIP_NO_CACHE_DIR": "1"}, None)],
)
def test_the_users_cache_settings_win_over_the_warm_pool(tmp_path, own, cache):
    lay_out(tmp_path, "r")
    environ = {"SAGEMAKER_MANAGED_WARMPOOL_CACHE_DIRECTORY": "/warm", **own}
    assert plan_install(tmp_path, PYTHON, "default", environ).env.get("PIP_CACHE_DIR") == cache


@pytest.mark.parametrize(
    ("output", "ending"),
    [
        ("", "it printed nothing"),
        ("/usr/bin/python3: No module named pip\n", "No module named pip"),
        ("\x1b[31mERROR: 404 for https://me:s3cret@host/x\x1b[0m\n", "404 for https://****@host/x"),
        pytest.param("ERROR: " + "x" * 16000 + " the end", "the end", id="long"),
    ],
)
def test_any_output_gives_a_short_headline(output, ending):
    headline = explain_install_failure(output)
    assert headline.endswith(ending)
    assert len(headline) < 500


def test_a_version_follows_changes_on_disk(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    assert installed_version("just-installed") is None
    (tmp_path / "just_installed-2.0.dist-info").mkdir()
    (tmp_path / "just_installed-2.0.dist-info/METADATA").write_text("Name: x\nVersion: 2.0\n")
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("raise ImportError")
    (tmp_path / "torch/version.py").write_text("__version__ = '2.1.0+cu121'\n")
    assert installed_version("just-installed") == "2.0"
    assert installed_version("torch") == "2.1.0+cu121"
