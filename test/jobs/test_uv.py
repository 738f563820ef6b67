"""installer=uv, with the real uv and pip. Every index is a folder, or a server on loopback."""

import asyncio
import contextlib
import hashlib
import logging
import os
import re
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import psutil
import pytest
from sources import (
    NO_AWS,
    REPOSITORY_ARN,
    TOKEN,
    codeartifact,
    command_line,
    index,
    make_wheel,
    offline_pip,
    refusal,
    serve,
    tar_gz,
    write_files,
)
from uv import find_uv_bin

from trainlaunch.source.entry import Entry
from trainlaunch.source.install import plan_install
from trainlaunch.source.install_commands import CommandResult, Commands, InstallError
from trainlaunch.source.uv.installer import install_with_uv

UV = Path(find_uv_bin())
WARM = "SAGEMAKER_MANAGED_WARMPOOL_CACHE_DIRECTORY"
ENTRY = Entry((sys.executable, "train.py"), ("train.py",))
ONLINE = {"PIP_NO_INDEX": "0", "PIP_FIND_LINKS": ""}
# A build backend that needs nothing, and is quick.
BACKEND = """
import pathlib, shutil
def build_wheel(folder, *args, **kwargs):
    return shutil.copy(next(pathlib.Path().glob("*.whl")), folder).rpartition("/")[2]
build_editable = build_wheel
"""
BUILD_SYSTEM = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'


@pytest.fixture(autouse=True)
def no_settings_of_this_machine(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_", "XDG_"))]:
        monkeypatch.delenv(name)
    path = f"{UV.parent}:{os.environ['PATH']}"
    for name, value in {**NO_AWS, "HOME": str(tmp_path), "PATH": path}.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def wheels(tmp_path):
    folder = tmp_path / "wheels"
    for version in ("1.0", "2.0"):
        make_wheel(folder, "tinydep", version)
        make_wheel(folder, "cudalib", version)
        make_wheel(folder, "torch", version, fake_torch(version), requires=["cudalib"])
        make_wheel(folder, "vision", version, requires=[f"torch=={version}"])
    make_wheel(folder, "picky", "1.0", requires=["tinydep<2"])
    return folder


def fake_torch(version):
    return {"torch/__init__.py": "", "torch/version.py": f"__version__ = '{version}'"}


def versions(folder):
    return dict(path.stem.split("-") for path in folder.glob("*.dist-info"))


@pytest.fixture
def install(tmp_path, wheels, caplog):
    """Installs into a folder, without a job around it, and gives the versions there."""
    caplog.set_level(logging.INFO, "trainlaunch")

    async def run_command(name, argv, env, cwd):
        done = subprocess.run(argv, env=env, cwd=cwd, capture_output=True, encoding="utf-8")
        install.commands.append((name, " ".join(argv), done.stderr))
        return CommandResult(done.returncode, done.stdout + done.stderr)

    def install(files, **variables):
        code = write_files(tmp_path / "code", files)
        environ = {**os.environ, **offline_pip(wheels, tmp_path / "site"), **variables}
        plan = plan_install(code, ENTRY, "all", environ, "uv")
        (tmp_path / "scratch").mkdir(exist_ok=True)
        commands = Commands(run_command, code, environ | plan.env)
        asyncio.run(install_with_uv(plan, commands, tmp_path / "scratch"))
        return versions(tmp_path / "site")

    install.commands = []
    install.used_pip = lambda: any(name == "pip" for name, *_ in install.commands)
    return install


class Image:
    """A Python of its own, whose torch is on no index. It borrows trainlaunch and pip from ours."""

    def __init__(self, folder, wheels):
        self.folder, self.wheels = folder, wheels
        venv.create(folder / "python", symlinks=True)
        self.python = folder / "python/bin/python"
        self.site = next(folder.glob("python/lib/*/site-packages"))
        make_wheel(folder / "own", "torch", "1.0+cu1", fake_torch("1.0+cu1"))
        make_wheel(folder / "own", "bystander", "1.0")
        # By path, so each has a direct_url.json, as in AWS's images and conda's.
        own = list((folder / "own").iterdir())
        subprocess.run([UV, "pip", "install", "--offline", "-qp", self.python, *own], check=True)
        (self.site / "ours.pth").write_text(site.getsitepackages()[0])
        self.before = versions(self.site)

    def run(self, files, *, code=0, script="", **variables):
        folder = write_files(self.folder / "code", {"train.py": script, **files})
        words = ["run", folder / "train.py", "--set", "install=all", "--set", "installer=uv"]
        env = {**offline_pip(self.wheels, ""), **variables}
        result = command_line(*words, cwd=self.folder, python=self.python, **env)
        assert result.returncode == code, result.stdout
        return result.stdout

    def changes(self):
        assert self.before.keys() <= versions(self.site).keys(), "something was removed"
        return dict(versions(self.site).items() - self.before.items())


@pytest.fixture
def image(tmp_path, wheels):
    return Image(tmp_path, wheels)


def lock(folder, url, dependencies=(), more="", project=None):
    head = f"[project]\nname = 'proj'\nversion = '1'\ndependencies = {dependencies}\n"
    write_files(folder, {"pyproject.toml": project or f"{head}requires-python = '>=3.10'\n{more}"})
    argv = [UV, "lock", "-q", "--no-cache", "--python", sys.executable, "--default-index", url]
    subprocess.run(argv, cwd=folder, check=True)


def as_if_from_pypi(folder, url):
    path = folder / "uv.lock"
    text = path.read_text().replace(f'registry = "{url}', 'registry = "https://pypi.org/simple')
    path.write_text(text.replace('simple/"', 'simple"'))


def test_the_images_torch_stays(image, wheels):
    make_wheel(wheels, "big", "1.0")
    log = image.run(
        {"requirements.txt": "vision\r\nbig\r\ntorch>=1\r\n".encode("utf-16")},
        script="import vision; print('vision', vision.VERSION)",
    )
    assert "vision 1.0" in log
    assert image.changes() == {"vision": "1.0", "big": "1.0"}
    assert "replaced" not in log
    assert "pip installs" not in log


def test_a_pin_gets_another_torch_with_the_warning(image):
    log = image.run({"requirements.txt": "vision==2.0"})
    assert image.changes() == {"vision": "2.0", "torch": "2.0", "cudalib": "2.0"}
    assert "replaced the image's torch 1.0+cu1 with 2.0" in log


def test_requirements_with_hashes_keep_the_images_build_of_their_torch(image, wheels):
    lines = []
    for name in ("vision", "torch"):
        digest = hashlib.sha256((wheels / f"{name}-1.0-py3-none-any.whl").read_bytes()).hexdigest()
        lines.append(f"{name}==1.0 \\\n    --hash=sha256:{digest}\n")
    image.run({"requirements.txt": "".join(lines)})
    assert image.changes() == {"vision": "1.0"}


def test_a_torch_that_uv_would_not_see_leaves_the_install_to_pip(image, tmp_path):
    (tmp_path / "base").mkdir()
    for path in image.site.glob("torch*"):
        path.rename(tmp_path / "base" / path.name)
    log = image.run({"requirements.txt": "vision==1.0"}, PYTHONPATH=str(tmp_path / "base"))
    assert "pip installs in place of uv: uv would not see the torch in" in log
    assert versions(image.site) == {"vision": "1.0", "bystander": "1.0"}


def test_pip_gets_uv_once_for_a_warm_pool_and_the_script_does_not_see_it(image, wheels, tmp_path):
    make_wheel(wheels, "uv", "9.0", {"uv-9.0.data/scripts/uv": UV.read_bytes()})
    write_files(tmp_path / "old", {"uv": "#!/bin/sh\necho uv 0.4.30"})
    (tmp_path / "old/uv").chmod(0o755)
    variables = {"PATH": f"{tmp_path}/old:/usr/bin:/bin", WARM: str(tmp_path / "warm")}
    script = "import os; assert not [name for name in os.environ if name.startswith('UV_')]"
    log = image.run({"requirements.txt": "tinydep"}, script=script, **variables)
    assert "so pip gets it" in log
    assert image.changes() == {"tinydep": "2.0"}
    assert not list(image.python.parent.glob("uv*"))
    assert list((tmp_path / "warm").rglob("tinydep.py"))
    log = image.run({"requirements.txt": "picky"}, **variables)
    assert "so pip gets it" not in log
    assert f"from {tmp_path}/warm/" in log
    assert image.changes() == {"tinydep": "1.0", "picky": "1.0"}


def test_with_no_way_to_get_uv_pip_installs_but_a_lock_fails(image):
    log = image.run({"requirements.txt": "tinydep"}, PATH="/absent")
    assert "pip installs in place of uv: pip could not install uv>=" in log
    assert image.changes() == {"tinydep": "2.0"}
    log = image.run({"uv.lock": "", "pyproject.toml": ""}, code=1, PATH="/absent")
    assert "uv.lock needs uv. Put uv in the image" in log


def test_a_lock_is_installed_as_locked_from_pips_index(image, wheels, tmp_path):
    code = write_files(tmp_path / "code", {"backend.py": BACKEND})
    make_wheel(code, "proj", "1")
    make_wheel(wheels, "linter", "1.0")
    make_wheel(wheels, "loose", "1.0")
    with serve(index(wheels)) as url:
        more = f"[dependency-groups]\ndev = ['linter']\n{BUILD_SYSTEM}"
        lock(code, url, ["vision<2", "tinydep"], more)
    as_if_from_pypi(code, url)
    before = (code / "uv.lock").read_bytes()
    make_wheel(wheels, "tinydep", "3.0")
    with serve(index(wheels)) as mirror:
        log = image.run({"requirements.txt": "loose\ntinydep"}, PIP_INDEX_URL=mirror, **ONLINE)
    assert image.changes() == {"proj": "1", "vision": "1.0", "tinydep": "2.0", "loose": "1.0"}
    assert "The image's torch 1.0+cu1 fits uv.lock" in log
    assert "pip installs" not in log
    assert (code / "uv.lock").read_bytes() == before


def test_a_lock_with_another_torch_replaces_it_from_the_locks_own_index(image, wheels, tmp_path):
    with serve(index(wheels)) as url, serve(index(tmp_path / "empty")) as empty:
        lock(tmp_path / "code", url, ["torch"])
        log = image.run({}, PIP_INDEX_URL=empty, **ONLINE)
    assert image.changes() == {"torch": "2.0", "cudalib": "2.0"}
    assert "replaced the image's torch 1.0+cu1 with 2.0" in log


def test_a_lock_holds_against_a_changed_project_file_or_requirement(install, wheels, tmp_path):
    code = tmp_path / "code"
    with serve(index(wheels)) as url:
        lock(code, url, ["picky"])
        project = (code / "pyproject.toml").read_text()
        online = {**ONLINE, "PIP_INDEX_URL": url}
        with pytest.raises(InstallError, match=r"uv\.lock does not match pyproject\.toml"):
            install({"pyproject.toml": project.replace("picky", "vision")}, **online)
        original = (wheels / "tinydep-1.0-py3-none-any.whl").read_bytes()
        make_wheel(wheels, "tinydep", "1.0", {"tinydep.py": "changed"})
        with pytest.raises(InstallError, match=r"DO NOT MATCH THE HASHES.* tinydep"):
            install({}, UV_FROZEN="1", PIP_NO_CACHE_DIR="1", **online)
        write_files(wheels, {"tinydep-1.0-py3-none-any.whl": original})
        with pytest.raises(InstallError, match=r"tinydep==2\.0"):
            install({"pyproject.toml": project, "requirements.txt": "tinydep==2.0"}, **online)
    with pytest.raises(InstallError, match=r"could not install uv\.lock: Failed to parse"):
        install({"uv.lock": "<<<<<<< HEAD"})


def test_a_lock_that_takes_a_build_to_check_is_used_as_it_is(install, wheels, tmp_path, caplog):
    code = write_files(tmp_path / "code", {"backend.py": BACKEND})
    make_wheel(code, "proj", "1", requires=["tinydep"])
    project = "[project]\nname = 'proj'\ndynamic = ['version', 'dependencies']\n"
    project += "requires-python = '>=3.10'\n" + BUILD_SYSTEM.replace("[]", "['cudalib']")
    with serve(index(wheels)) as url:
        lock(code, url, project=project)
        assert install({}, PIP_INDEX_URL=url, PIP_NO_BUILD_ISOLATION="", **ONLINE) == {
            "proj": "1",
            "tinydep": "2.0",
        }
    assert "uv.lock cannot be checked" in caplog.text


def test_a_lock_goes_with_the_requirements_that_were_exported_from_it(image, wheels, tmp_path):
    code = write_files(tmp_path / "code", {"backend.py": BACKEND})
    make_wheel(code, "proj", "1")
    with serve(index(wheels)) as url:
        lock(code, url, ["vision<2"], BUILD_SYSTEM)
        export = [UV, "export", "-q", "--frozen", "--no-editable", "-o", "requirements.txt"]
        subprocess.run([*export, "--python", sys.executable], cwd=code, check=True)
        image.run({}, PIP_INDEX_URL=url, **ONLINE)
    assert image.changes() == {"proj": "1", "vision": "1.0", "cudalib": "2.0"}


@pytest.mark.parametrize("login", [None, "me:s3cret"], ids=["open", "private"])
def test_a_lock_with_an_explicit_index_takes_each_package_from_its_own(
    image, wheels, tmp_path, monkeypatch, login
):
    """As on PyTorch's index, some versions there are other files than those on PyPI."""
    own = tmp_path / "pytorch"
    make_wheel(own, "torch", "2.0+cpu", fake_torch("2.0+cpu"), requires=["tinydep"])
    make_wheel(own, "tinydep", "2.0", {"tinydep.py": "ORIGIN = 'pytorch'"})
    make_wheel(own, "cudalib", "2.0", {"cudalib.py": "ORIGIN = 'pytorch'"})
    if login:
        monkeypatch.setenv("UV_INDEX_PYTORCH_USERNAME", "me")
        monkeypatch.setenv("UV_INDEX_PYTORCH_PASSWORD", "s3cret")
    with serve(index(wheels)) as url, serve(index(own, login)) as explicit:
        more = (
            "[tool.uv.sources]\ntorch = {index = 'pytorch'}\ncudalib = {index = 'pytorch'}\n"
            f"[[tool.uv.index]]\nname = 'pytorch'\nurl = '{explicit}'\nexplicit = true\n"
        )
        lock(tmp_path / "code", url, ["torch", "cudalib"], more)
        as_if_from_pypi(tmp_path / "code", url)
        script = "import cudalib, tinydep; print('found', cudalib.ORIGIN, tinydep.VERSION)"
        log = image.run({}, script=script, PIP_INDEX_URL=url, **ONLINE)
    assert image.changes() == {"torch": "2.0+cpu", "tinydep": "2.0", "cudalib": "2.0"}
    assert "found pytorch 2.0" in log
    assert "pip installs" not in log
    assert "s3cret" not in log


def test_a_locks_private_index_gets_the_login_from_pips_settings(install, wheels, tmp_path):
    with serve(index(wheels, "me:s3cret")) as url, serve(index(tmp_path / "empty")) as empty:
        private = url.replace("//", "//me:s3cret@")
        lock(tmp_path / "code", private, ["tinydep"])
        found = install({}, PIP_INDEX_URL=empty, PIP_EXTRA_INDEX_URL=private, **ONLINE)
    assert found == {"tinydep": "2.0"}
    assert not install.used_pip()
    assert "s3cret" not in str(install.commands)


def test_pip_installs_a_lock_where_uv_cannot(install, wheels, tmp_path):
    with serve(index(wheels)) as url:
        lock(tmp_path / "code", url, ["tinydep"])
        make_wheel(wheels, "tinydep", "3.0")
        assert install({}, PIP_PREFER_BINARY="1", PIP_INDEX_URL=url, **ONLINE) == {"tinydep": "2.0"}
    assert install.used_pip()


def test_pip_conf_leads_to_the_best_version_of_all_indexes(install, wheels, tmp_path):
    make_wheel(tmp_path / "extra", "tinydep", "0.5")
    make_wheel(tmp_path / "extra", "private", "1.0")
    make_wheel(tmp_path / "links", "linked", "1.0")
    with serve(index(wheels)) as url, serve(index(tmp_path / "extra", "me:s3cret")) as extra:
        conf = (
            f"[global]\nindex-url = {url}\nfind-links = ../links /absent\nconstraint = limits.txt\n"
            f"[install]\nextra-index-url = {extra.replace('//', '//me:s3cret@')}\n"
        )
        files = {"requirements.txt": "tinydep\nprivate\nlinked\ncudalib", "pip.conf": conf}
        found = install(
            {**files, "limits.txt": "cudalib<2"},
            PIP_CONFIG_FILE=str(tmp_path / "code/pip.conf"),
            XDG_CONFIG_DIRS="/absent",
            **ONLINE,
        )
    assert found == {"tinydep": "2.0", "private": "1.0", "linked": "1.0", "cudalib": "1.0"}
    assert not install.used_pip()
    assert "s3cret" not in str(install.commands)


@pytest.mark.parametrize("where", ["requirements.txt", "uv.toml", "UV_DEFAULT_INDEX"])
def test_an_index_that_was_chosen_elsewhere_beats_pips(install, wheels, tmp_path, where):
    make_wheel(tmp_path / "chosen", "tinydep", "0.5")
    with serve(index(wheels)) as url, serve(index(tmp_path / "chosen")) as chosen:
        files = {
            "requirements.txt": {"requirements.txt": f"-i {chosen}\ntinydep"},
            "uv.toml": {"uv.toml": f"index-url = '{chosen}'"},
        }.get(where, {})
        own = {} if files else {where: chosen}
        found = install(
            {"requirements.txt": "tinydep", **files}, PIP_INDEX_URL=url, **ONLINE, **own
        )
    assert found == {"tinydep": "0.5"}
    assert not install.used_pip()


@pytest.mark.parametrize(
    ("requirements", "variables", "expected"),
    [
        ("--pre\ntinydep", {}, {"tinydep": "3.0a1"}),
        ("picky", {"PIP_NO_DEPS": "1"}, {"picky": "1.0"}),
        ("cudalib", {"PIP_ONLY_BINARY": "other,cudalib"}, {"cudalib": "2.0"}),
        ("picky\ncudalib", {"UV_CONSTRAINT": "own.txt"}, {"cudalib": "1.0"}),
        ("# nothing yet", {}, {}),
    ],
    ids=["pre", "no-deps", "only-binary", "own-constraint", "empty"],
)
def test_a_setting_decides_the_version(install, wheels, requirements, variables, expected):
    make_wheel(wheels, "tinydep", "3.0a1")
    (wheels / "cudalib-3.0.tar.gz").write_bytes(b"not to be built")
    found = install({"requirements.txt": requirements, "own.txt": "cudalib<2"}, **variables)
    assert expected.items() <= found.items()
    assert "tinydep" not in found or "PIP_NO_DEPS" not in variables
    assert not install.used_pip()


def test_pip_does_not_stand_in_for_an_index_that_only_uv_knows(install, wheels):
    asked = []
    with serve(index(wheels, asked=asked)) as public, serve(lambda _: (503, b"", {})) as private:
        files = {"requirements.txt": "tinydep", "uv.toml": f"[[index]]\nurl = '{private}'"}
        with pytest.raises(InstallError, match=r"uv could not install .*503"):
            install(files, PIP_INDEX_URL=public, PIP_RETRIES="0", **ONLINE)
    assert not asked


def test_nor_when_a_setting_leaves_the_install_to_it(install, wheels):
    asked = []
    with serve(index(wheels, asked=asked)) as public:
        variables = {**ONLINE, "PIP_INDEX_URL": public, "PIP_PREFER_BINARY": "1"}
        with pytest.raises(InstallError, match=r"prefer-binary\. pip cannot take over"):
            install({"requirements.txt": "tinydep"}, UV_INDEX=f"{public}/private", **variables)
        assert not asked
        assert install({}, UV_DEFAULT_INDEX=f"{public}/", **variables) == {"tinydep": "2.0"}


def test_a_lock_goes_with_a_constraint_that_is_a_range(install, wheels, tmp_path):
    with serve(index(wheels)) as url:
        lock(tmp_path / "code", url, ["tinydep"])
        files = {"limits.txt": "unrelated<3"}
        assert install(files, PIP_CONSTRAINT="limits.txt", **ONLINE, PIP_INDEX_URL=url) == {
            "tinydep": "2.0"
        }
    assert not install.used_pip()


def test_a_lock_without_hashes_takes_no_namesake_from_another_index(install, wheels, tmp_path):
    logins = [None]
    with (
        serve(index(wheels)) as public,
        serve(lambda request: index(wheels, logins[-1])(request)) as private,
    ):
        more = (
            "[tool.uv.sources]\ntinydep = {index = 'team'}\n"
            f"[[tool.uv.index]]\nname = 'team'\nurl = '{private}'\nexplicit = true\n"
        )
        lock(tmp_path / "code", public, ["tinydep"], more)
        locked = tmp_path / "code/uv.lock"
        locked.write_text(re.sub(r', hash = "[^"]+"', "", locked.read_text()))
        assert install({}, PIP_INDEX_URL=public, **ONLINE) == {"tinydep": "2.0"}
        shutil.rmtree(tmp_path / "site")
        logins.append("me:a new token")
        with pytest.raises(InstallError, match="tinydep"):
            install({}, PIP_INDEX_URL=public, PIP_NO_CACHE_DIR="1", **ONLINE)


def test_a_proxy_carries_the_requests(install, wheels):
    asked = []
    with serve(index(wheels, asked=asked)) as proxy:
        variables = {"PIP_PROXY": proxy, "PIP_INDEX_URL": "http://127.0.0.2:1/simple", **ONLINE}
        assert install({"requirements.txt": "tinydep"}, **variables) == {"tinydep": "2.0"}
    assert asked[0] == "http://127.0.0.2:1/simple/tinydep/"
    assert not install.used_pip()


def test_a_folder_is_built_anew_whatever_is_in_the_cache(install, tmp_path):
    files = {"lib/pyproject.toml": BUILD_SYSTEM, "lib/backend.py": BACKEND}
    write_files(tmp_path / "code", files)
    for text in ("old", "new"):
        make_wheel(tmp_path / "code/lib", "lib", "1", {"lib.py": text})
        install({"requirements.txt": "./lib"})
        assert (tmp_path / "site/lib.py").read_text() == text


def test_pip_takes_over_at_a_dead_index_beside_a_good_one(install, wheels, caplog):
    with serve(index(wheels)) as url, serve(lambda _: (503, b"", {})) as dead:
        variables = {"PIP_INDEX_URL": url, "PIP_EXTRA_INDEX_URL": dead, "PIP_RETRIES": "0"}
        found = install({"requirements.txt": "tinydep"}, **variables, **ONLINE)
    assert found == {"tinydep": "2.0"}
    assert "pip installs in place of uv: uv could not install" in caplog.text


@pytest.mark.parametrize(
    ("files", "headline"),
    [
        ({"requirements.txt": "tinydep==3"}, "install tinydep==3: No matching distribution"),
        ({"requirements.txt": "absent"}, "install absent: No matching distribution"),
        ({"requirements.txt": "picky\ntinydep==2"}, "conflict.* picky.* tinydep<2"),
        ({"requirements.txt": "picky\ntinydep=1"}, "pip could not .* line 2 of requirements.txt"),
        (
            {"requirements.txt": f"tinydep==1.0 --hash=sha256:{'0' * 64}"},
            "DO NOT MATCH THE HASHES.* tinydep",
        ),
        ({"requirements.txt": f"cudalib==1.0 --hash=sha256:{'0' * 64}\npicky"}, "(?i)hashes"),
        (
            {"requirements.txt": "picky\nflash"},
            "Failed to build .flash.* ModuleNotFoundError: .* 'nvcc'",
        ),
        (
            {"setup.py": "open('README.md')"},
            "the project in the code folder: its build failed. FileNotFoundError",
        ),
        ({"requirements.txt": "needy"}, "install needy: .* torch==7"),
    ],
    ids=[
        "version",
        "name",
        "conflict",
        "syntax",
        "hash",
        "no-hash",
        "build",
        "project",
        "build-needs",
    ],
)
def test_a_failure_gives_the_package_and_the_reason(install, wheels, files, headline):
    sources = {"flash-1.0/pyproject.toml": BUILD_SYSTEM, "flash-1.0/backend.py": "import nvcc"}
    (wheels / "flash-1.0.tar.gz").write_bytes(tar_gz(sources))
    needy = {"needy-1.0/pyproject.toml": BUILD_SYSTEM.replace("[]", "['torch==7']")}
    (wheels / "needy-1.0.tar.gz").write_bytes(tar_gz(needy))
    with pytest.raises(InstallError, match=headline) as failure:
        install(files, PIP_NO_BUILD_ISOLATION="0" if "setup.py" in files else "")
    assert "\n" not in str(failure.value)


@pytest.mark.parametrize("status", [401, 503])
def test_an_index_that_refuses_is_not_taken_for_a_missing_package(install, status):
    with serve(lambda _: (status, b"", {})) as url:
        variables = {"PIP_INDEX_URL": url.replace("//", "//me:s3cret@"), "PIP_RETRIES": "0"}
        with pytest.raises(InstallError, match=f"absent: .*(not be reached|{status})") as failure:
            install({"requirements.txt": "absent"}, **variables, **ONLINE)
    assert "s3cret" not in str(failure.value) + failure.value.result.output


def test_codeartifact_gives_uv_and_the_packages_and_its_token_stays_hidden(image, wheels, tmp_path):
    make_wheel(wheels, "uv", "9.0", {"uv-9.0.data/scripts/uv": UV.read_bytes()})
    answer, seen = codeartifact(wheels), set()

    def watch(request):
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                seen.add(f"{child.cmdline()} {child.environ()}")
        return answer(request)

    with serve(watch) as url, serve(lambda _: (404, b"", {})) as images_own:
        variables = {"CA_REPOSITORY_ARN": REPOSITORY_ARN, "AWS_ENDPOINT_URL": url, **ONLINE}
        variables |= {"PATH": "/absent", "UV_DEFAULT_INDEX": images_own, "RUST_LOG": "debug"}
        log = image.run({"requirements.txt": "picky"}, **variables, **{WARM: f"{tmp_path}/warm"})
    assert image.changes() == {"picky": "1.0", "tinydep": "1.0"}
    assert any("bin/uv', 'pip', 'install'" in process for process in seen)
    assert "pip installs" not in log
    assert TOKEN not in " ".join([*seen, log])
    for path in filter(os.path.isfile, tmp_path.rglob("*")):
        assert TOKEN.encode() not in path.read_bytes(), path


def test_a_failed_install_fails_the_job_with_the_reason(cluster, wheels, tmp_path):
    options = {"env": offline_pip(wheels, tmp_path / "site"), "settings": {"installer": "uv"}}
    job = cluster.start("pass", files={"requirements.txt": "tinydep==7"}, **options)
    assert refusal(job).startswith("pip could not install tinydep==7: No matching distribution")
    assert "pip installs in place of uv: uv could not install" in job[0].log


def test_a_stop_ends_uv_and_its_build(cluster, wheels, tmp_path):
    backend = "import marks, signal; marks.mark('building'); signal.pause()"
    files = {
        "pyproject.toml": BUILD_SYSTEM + "[project]\nname = 'p'\nversion = '1'",
        "backend.py": backend,
    }
    settings = {"installer": "uv", "install": "all"}
    job = cluster.start(
        "pass", files=files, env=offline_pip(wheels, tmp_path / "site"), settings=settings
    )
    job.wait_for_marks("building")
    job.signal()
    job.expect(143)


def test_a_slow_pip_is_followed_by_advice(wheels, tmp_path):
    hook = "import trainlaunch.source.install as install; install.SLOW = 0"
    code = write_files(tmp_path / "code", {"train.py": "", "requirements.txt": "tinydep"})
    env = offline_pip(wheels, tmp_path / "site")
    env["PYTHONPATH"] = str(write_files(tmp_path / "hook", {"sitecustomize.py": hook}))
    result = command_line("run", code / "train.py", "--set", "install=all", cwd=tmp_path, **env)
    assert result.stdout.count("To start sooner, set the hyperparameter") == 1, result.stdout
