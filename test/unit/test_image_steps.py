"""The steps of the images that cannot be built in a test, with stand-ins for what they call."""

import re
import subprocess
from pathlib import Path

import pytest
from harness.cluster import write_files

ROOT = Path(__file__).parents[2]
STEPS = ROOT / "docker/steps"
INSTALLER = """#!/bin/sh
echo "$@" > "$TMPDIR/flags"
[ -n "$SKIPS_PLUGIN" ] || touch "$TMPDIR/libnccl-net-ofi.so"
"""


def install_efa(folder, *arguments, **env):
    programs = {f"bin/{name}": "#!/bin/sh" for name in ("apt-get", "ldconfig", "rm")}
    programs["bin/curl"] = '#!/bin/sh\ntar --create --gzip --directory "$TMPDIR" download'
    write_files(folder, programs | {"download/efa_installer.sh": INSTALLER})
    env |= {"PATH": f"{folder}/bin:/usr/bin:/bin", "TMPDIR": str(folder)}
    return subprocess.run([STEPS / "efa.sh", *arguments], env=env, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("version", "told"), [("1.9.5", False), ("1.47.0", False), ("1.48.0", True), ("latest", True)]
)
def test_only_an_installer_that_knows_of_ngc_is_told_that_this_is_not(tmp_path, version, told):
    assert install_efa(tmp_path, version, tmp_path).returncode == 0
    assert ("--disable-ngc" in (tmp_path / "flags").read_text().split()) == told


def test_a_skipped_plugin_fails_only_the_image_that_needs_it(tmp_path):
    assert install_efa(tmp_path, "1.50.0", SKIPS_PLUGIN="1").returncode == 0
    done = install_efa(tmp_path, "1.50.0", tmp_path, SKIPS_PLUGIN="1")
    assert (done.returncode, "no NCCL plugin" in done.stderr) == (1, True)


def test_the_steps_are_valid_shell():
    for step in STEPS.glob("*.sh"):
        subprocess.run(["bash", "-n", step], check=True)


def test_the_manual_has_every_build_argument():
    files = ROOT.glob("docker/*.Dockerfile")
    names = {name for file in files for name in re.findall(r"^ARG (\w+)", file.read_text(), re.M)}
    manual = (ROOT / "docs/sagemaker.md").read_text()
    assert [name for name in names if f"`{name}`" not in manual] == []
