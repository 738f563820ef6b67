"""The planned installs, run by the real pip."""

import os
import subprocess
import sys

import psutil
import pytest
from sources import (
    NO_AWS,
    REPOSITORY_ARN,
    TOKEN,
    codeartifact,
    make_wheel,
    offline_pip,
    serve,
    tar_gz,
    write_files,
)

from trainlaunch.errors import JobError
from trainlaunch.source.entry import Entry
from trainlaunch.source.install import plan_install
from trainlaunch.source.install_commands import PIP_INSTALL
from trainlaunch.source.pip_failure import explain_install_failure

ENTRY = Entry((sys.executable, "train.py"), ("train.py",))
SDIST_PYPROJECT = "[build-system]\nrequires = []\nbuild-backend = 'setuptools.build_meta'\n"
NEEDS_A_HEADER = """
from setuptools import Extension, setup
setup(name="kernels", version="1.0", ext_modules=[Extension("kernels", ["kernels.c"])])
"""


@pytest.fixture
def wheels(tmp_path):
    folder = tmp_path / "wheels"
    make_wheel(folder, "tinydep", "1.0")
    make_wheel(folder, "tinydep", "2.0")
    make_wheel(folder, "picky", "1.0", requires=["tinydep<2"])
    return folder


@pytest.fixture
def pip(tmp_path, wheels, monkeypatch):
    for name, value in NO_AWS.items():
        monkeypatch.setenv(name, value)

    def run(files, **variables):
        code = write_files(tmp_path / "code", files)
        environ = {
            **{name: value for name, value in os.environ.items() if not name.startswith("PIP_")},
            **offline_pip(wheels, tmp_path / "site"),
            "HOME": str(tmp_path),
            **variables,
        }
        install = plan_install(code, ENTRY, "all", environ)
        return subprocess.run(
            [*PIP_INSTALL, *install.targets],
            cwd=code,
            env=environ | install.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
        )

    return run


@pytest.mark.parametrize(
    ("files", "headline"),
    [
        (
            {"requirements.txt": "tinydep==3"},
            "tinydep==3: No matching distribution found for tinydep==3 "
            "(the newest versions are 1.0, 2.0)",
        ),
        ({"requirements.txt": "picky\ntinydep==2.0"}, "picky 1.0 depends on tinydep<2"),
        ({"requirements.txt": "picky\ntinydep=1.0"}, "line 2 of requirements.txt"),
        ({"requirements.txt": "-r gone.txt"}, "gone.txt'"),
        (
            {"requirements.txt": "picky\nflash"},
            "flash: its build failed. ModuleNotFoundError: No module named 'nvcc'",
        ),
        (
            {"requirements.txt": "kernels\npicky"},
            "kernels: its build failed. kernels.c:1:10: fatal error: absent.h",
        ),
        ({"setup.py": "open('README.md')"}, "its build failed. FileNotFoundError"),
    ],
    ids=["version", "conflict", "syntax", "include", "metadata", "compiler", "project"],
)
def test_a_failure_gives_the_package_and_the_reason(pip, wheels, files, headline):
    for name, sources in {
        "flash": {"setup.py": "import nvcc"},
        "kernels": {"setup.py": NEEDS_A_HEADER, "kernels.c": "#include <absent.h>\n"},
    }.items():
        sources["pyproject.toml"] = SDIST_PYPROJECT
        packed = tar_gz({f"{name}-1.0/{path}": text for path, text in sources.items()})
        (wheels / f"{name}-1.0.tar.gz").write_bytes(packed)
    result = pip(files)
    assert result.returncode
    explained = explain_install_failure(result.stdout[-16384:])
    assert headline in explained, result.stdout
    assert "\n" not in explained


def test_an_index_that_is_down_is_not_taken_for_a_missing_package(pip):
    def hang_up(request):
        request.connection.shutdown(2)
        request.wfile = open(os.devnull, "wb")  # noqa: SIM115
        return 200, b"", {}

    with serve(hang_up) as url:
        variables = {"PIP_NO_INDEX": "0", "PIP_INDEX_URL": url, "PIP_RETRIES": "1"}
        result = pip({"requirements.txt": "absent"}, **variables)
    explained = explain_install_failure(result.stdout)
    assert "absent: the package index could not be reached" in explained, result.stdout


def test_codeartifact_and_the_warm_pool(pip, wheels, tmp_path, monkeypatch):
    answer, commands, downloads = codeartifact(wheels), set(), []

    def watch(request):
        commands.update(" ".join(child.cmdline()) for child in psutil.Process().children(True))
        downloads.extend([request.path] * request.path.endswith(".whl"))
        return answer(request)

    # A build requirement makes pip start a second pip, and hand it the index as an argument.
    backend = """
import shutil, tinydep
def build_wheel(folder, *args, **kwargs):
    return shutil.copy("picky-1.0-py3-none-any.whl", folder).rpartition("/")[2]
"""
    pyproject = """
project = {name = "picky", version = "1.0"}
build-system = {requires = ["tinydep<2"], build-backend = "backend", backend-path = ["."]}
"""
    make_wheel(tmp_path / "code", "picky", "1.0", requires=["tinydep<2"])
    with serve(watch) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        result = pip(
            {"pyproject.toml": pyproject, "backend.py": backend},
            CA_REPOSITORY_ARN=REPOSITORY_ARN,
            SAGEMAKER_MANAGED_WARMPOOL_CACHE_DIRECTORY=str(tmp_path / "warm"),
            PIP_NO_INDEX="0",
            PIP_FIND_LINKS="",
            PIP_NO_BUILD_ISOLATION="",
            PIP_TARGET="",  # The second pip would inherit it, and has a prefix of its own.
            PIP_PREFIX=str(tmp_path / "site"),
            PIP_IGNORE_INSTALLED="1",
            PIP_TRUSTED_HOST="127.0.0.1",  # pip caches plain HTTP only from a trusted host.
        )
    assert result.returncode == 0, result.stdout
    assert next((tmp_path / "site").rglob("tinydep.py")).read_text() == "VERSION = '1.0'\n"
    assert downloads == ["/tinydep-1.0-py3-none-any.whl"]  # Needed twice, fetched once.
    assert any(path.is_file() for path in (tmp_path / "warm/pip").rglob("*"))
    assert any("/pypi/packages/simple/" in command for command in commands)
    assert TOKEN not in " ".join([*commands, result.stdout])
    for path in filter(os.path.isfile, tmp_path.rglob("*")):
        assert TOKEN.encode() not in path.read_bytes()


@pytest.mark.parametrize(
    ("arn", "message"),
    [
        ("team/packages", "not the ARN of a repository"),
        (REPOSITORY_ARN.replace("team", "other"), "AccessDenied.*GetAuthorizationToken"),
    ],
)
def test_a_bad_repository_is_explained(pip, wheels, monkeypatch, arn, message):
    with serve(codeartifact(wheels)) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        with pytest.raises(JobError, match=f"CA_REPOSITORY_ARN.*{message}"):
            pip({"requirements.txt": "tinydep"}, CA_REPOSITORY_ARN=arn)
