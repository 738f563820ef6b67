"""What the tests download. It is kept in .venvs/, and made again when its recipe changes."""

import inspect
import shutil
import sys

import tomllib

from containers import ROOT
from containers.engine import run

REQUIREMENTS = ROOT / "test/requirements"
_KEPT = ROOT / ".venvs/docker"


def _kept(name, make, *inputs):
    folder, stamp = _KEPT / name, _KEPT / f"{name}.recipe"
    recipe = repr((inspect.getsource(make), inputs))
    if not stamp.exists() or stamp.read_text() != recipe:
        stamp.unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        make(folder)
        stamp.write_text(recipe)
    return folder


def debian():
    """A bare Debian whose apt and pip take from folders in it, so a build installs for real."""
    packages = (ROOT / "docker/steps/packages.txt").read_text().split()

    def make(root):
        run("unshare", "--mount", "debootstrap", "--variant=minbase", "bookworm", root)
        run("chroot", root, "apt-get", "clean")
        run("chroot", root, "apt-get", "update")
        download = ("install", "--yes", "--download-only", "--no-install-recommends")
        run("chroot", root, "apt-get", *download, *packages)
        (root / "debs").mkdir()
        for package in root.glob("var/cache/apt/archives/*.deb"):
            package.rename(root / "debs" / package.name.replace("%", "_"))
        index = run("apt-ftparchive", "packages", ".", cwd=root / "debs", stderr=None).stdout
        (root / "debs/Packages").write_text(index)
        (root / "etc/apt/sources.list").write_text("deb [trusted=yes] file:/debs ./\n")
        (root / "etc/dpkg/dpkg.cfg.d/speed").write_text("force-unsafe-io\n")
        (root / "etc/pip.conf").write_text("[global]\nno-index = true\nfind-links = /wheels\n")

    return _kept("debian", make, packages)


def wheels():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wanted = project["project"]["dependencies"] + project["build-system"]["requires"]
    extras, constraints = REQUIREMENTS / "docker-image.txt", REQUIREMENTS / "constraints.txt"

    def make(folder):
        assert sys.version_info[:2] == (3, 11), "The wheels must fit Debian 12's Python 3.11."
        options = ("--dest", folder / "wheels", "-c", constraints, "-r", extras)
        run(sys.executable, "-m", "pip", "download", *options, *wanted)

    return _kept("wheels", make, wanted, extras.read_text(), constraints.read_text())


def old_toolkit():
    """What AWS's images had before sagemaker-training 5."""
    wanted = ("sagemaker-training==4.7.4", "sagemaker-pytorch-training==2.9.0")

    def make(folder):
        run(sys.executable, "-m", "pip", "download", "--no-deps", "--dest", folder, *wanted)

    return _kept("old-toolkit", make, wanted)


def sdk(version):
    """The Python of an environment with this SDK. The two cannot share one."""
    requirements = REQUIREMENTS / f"docker-sdk-{version}.txt"
    common = REQUIREMENTS / "docker-sdk.txt"

    def make(folder):
        run(sys.executable, "-m", "venv", folder)
        install = (folder / "bin/python", "-m", "pip", "install", "--no-compile")
        run(*install, "-r", requirements, "-r", common)
        if version == "v3":  # For its pipelines. It would bring torch.
            run(*install, "--no-deps", "sagemaker-mlops==1.27.0")

    recipes = requirements.read_text(), common.read_text()
    return _kept(f"sdk-{version}", make, *recipes) / "bin/python"
