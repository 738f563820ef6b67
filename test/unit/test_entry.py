import os
import shutil
import subprocess
import sys

import pytest

from trainlaunch.errors import JobError
from trainlaunch.source.entry import find_entry
from trainlaunch.source.install import plan_install

SHOW = "import sys; print(*sys.argv, sep='|')"
BASH = """#!/bin/bash -u
words=("$0" "${BASH_SOURCE[0]}" "$@" é)
IFS="|"
echo "${words[*]}"
exit 7
"""


def write(code, files, mode=0o644):
    for name, content in files.items():
        path = code / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        path.chmod(mode)


def run(code, program, module=None):
    argv = [*find_entry(code, program, module).argv, "a b", "$HOME"]
    return subprocess.run(argv, cwd=code, capture_output=True, encoding="utf-8")


@pytest.mark.parametrize(
    ("program", "script"),
    [
        ("train.py", "train.py"),
        ("./train.py", "train.py"),
        ("train.py\r\n", "train.py"),
        ("{code}/train.py", "train.py"),
        ("src/train.py", "src/train.py"),
        ("src\\train.py", "src/train.py"),
        ("mon entraîné.py", "mon entraîné.py"),
        ("caf\xe9.py", "cafe\u0301.py"),
        ("-c.py", "./-c.py"),
    ],
)
def test_a_script_runs_under_its_own_name(tmp_path, program, script):
    write(tmp_path, {script: SHOW})
    program = program.format(code=tmp_path)
    assert find_entry(tmp_path, program, None).python_args == (script,)
    assert run(tmp_path, program).stdout == f"{script}|a b|$HOME\n"


@pytest.mark.parametrize("program", ["pkg.train", "pkg/train.py", "pkg/train", "pkg.train.py"])
def test_beside_setup_py_it_runs_as_a_module(tmp_path, program):
    train = "from . import NAME; print(NAME, __name__)"
    write(tmp_path, {"setup.py": "", "pkg/__init__.py": "NAME = 'pkg'", "pkg/train.py": train})
    assert find_entry(tmp_path, program, None).python_args == ("-m", "pkg.train")
    assert run(tmp_path, program).stdout == "pkg __main__\n"


@pytest.mark.parametrize(
    ("file", "program", "python_args"),
    [
        ("train.py", "train.py", ("-m", "train")),
        ("train.py", "train", ("-m", "train")),
        ("src/pkg/train.py", "pkg/train.py", ("-m", "pkg.train")),
        ("src/train.py", "train.py", ("-m", "train")),
        ("my-scripts/train.py", "my-scripts/train.py", ("-m", "my-scripts.train")),
        ("pkg/__main__.py", "pkg", ("-m", "pkg")),
        ("other.py", "from_requirements.cli", ("-m", "from_requirements.cli")),
        ("train.v2.py", "train.v2.py", ("train.v2.py",)),
        ("code/train.py", "code/train.py", ("code/train.py",)),
        ("run.sh", "run.sh", None),
        ("run", "run", None),
    ],
)
def test_other_layouts_beside_setup_py(tmp_path, file, program, python_args):
    write(tmp_path, {"setup.py": "", file: ""})
    assert find_entry(tmp_path, program, None).python_args == python_args


@pytest.mark.parametrize(
    ("content", "is_python"),
    [
        ("#!/usr/bin/env python3\npass", True),
        ("#!/usr/bin/env -S python -u\npass", True),
        ("\ufeff#!/usr/bin/python3.8 -u\r\npass", True),
        ("#!/home/me/gone/bin/python\npass", True),
        ("import pkg", True),
        ("print('\\d')\r\n", True),
        pytest.param(f"text = '{'x' * 70_000}'\nprint(text)", True, id="long"),
        ("#!{code}/python\nimport pkg", False),
        ("#!/usr/bin/env bash\npython -m pkg", False),
        ("python train.py", False),
        ("make -j4", False),
        ("\x7fELF\0", False),
    ],
)
def test_without_a_suffix_beside_setup_py_python_is_known_by_content(tmp_path, content, is_python):
    content = content.replace("{code}", str(tmp_path))
    write(tmp_path, {"setup.py": "", "python": "", "bin/train": content})
    entry = find_entry(tmp_path, "bin/train", None)
    assert entry.python_args == (("bin/train",) if is_python else None)
    assert bool(plan_install(tmp_path, entry, "default", {})) == is_python


@pytest.mark.parametrize(
    ("module", "python_args"),
    [
        ("train.py", ("-m", "train")),
        ("src/train/__main__.py", ("-m", "train")),
        ("lib/train.py", ("-m", "train")),
        ("examples/train.py", ("train",)),
    ],
)
def test_an_installed_module_wins_over_a_file_of_its_name(tmp_path, module, python_args):
    write(tmp_path, {"setup.py": "setup(package_dir={'': 'lib'})", "train": SHOW, module: ""})
    assert find_entry(tmp_path, "train", None).python_args == python_args


def test_a_module_wins_over_the_program_and_may_come_from_the_install(tmp_path):
    entry = find_entry(tmp_path, "missing.py", "later.cli")
    assert entry.argv == (sys.executable, "-m", "later.cli")


@pytest.mark.parametrize("mode", [0o644, 0o755])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_shell_script_runs_however_it_was_saved(tmp_path, mode, line_end, encoding):
    content = BASH.replace("\n", line_end).encode(encoding)
    write(tmp_path, {"bin/my run.sh": content}, mode)
    result = run(tmp_path, "bin/my run.sh")
    assert result.stdout == "./bin/my run.sh|./bin/my run.sh|a b|$HOME|é\n"
    assert (result.returncode, result.stderr) == (7, "")
    script = tmp_path / "bin/my run.sh"
    assert (script.read_bytes(), script.stat().st_mode & 0o777) == (content, mode)


@pytest.mark.parametrize("mode", [0o644, 0o755])
@pytest.mark.parametrize(
    "content",
    [
        'echo "$0|$1|$2"\n',
        'echo "$0|$1|$2"\r\n',
        '#!/bin/sh -\r\necho "$0|$1|$2"\r\n',
        '#! /usr/bin/env bash\r\necho "$0|$1|$2"\r\n',
        '#!/usr/bin/env -S bash -e\necho "$0|$1|$2"\n',
        f"#!PYTHON\n{SHOW}\n",
        f"\ufeff#!PYTHON\r\n{SHOW}\r\n",
    ],
)
def test_any_first_line_works(tmp_path, mode, content):
    python = tmp_path / "python"  # A first line cannot name a path that has a space.
    python.symlink_to(sys.executable)
    write(tmp_path, {"run": content.replace("PYTHON", str(python))}, mode)
    assert run(tmp_path, "run").stdout == "./run|a b|$HOME\n"


@pytest.mark.parametrize("mode", [0o644, 0o755])
def test_a_binary_runs_and_finding_it_changes_nothing(tmp_path, mode):
    shutil.copy("/bin/echo", tmp_path / "echo")
    (tmp_path / "echo").chmod(mode)
    assert find_entry(tmp_path, "echo", None).python_args is None
    assert (tmp_path / "echo").stat().st_mode & 0o777 == mode
    assert run(tmp_path, "echo").stdout == "a b $HOME\n"


def test_a_missing_interpreter_is_what_the_error_names(tmp_path):
    write(tmp_path, {"run.sh": "#!/no/such/bash\n"}, 0o755)
    assert find_entry(tmp_path, "run.sh", None).argv == ("/no/such/bash", "./run.sh")


@pytest.mark.parametrize(
    ("program", "module", "message"),
    [
        (None, None, "names no entry point"),
        ("../outside.py", None, "outside the code folder"),
        ("pkg/../../outside.py", None, "outside the code folder"),
        ("..\\outside.py", None, "outside the code folder"),
        ("/bin/sh", None, "outside the code folder"),
        ("trian.py", None, "nearest files are: pkg/train.py,"),
        ("Train.py", None, "nearest files are: pkg/train.py,"),
        ("pkg", None, "is a folder"),
        ("dangling.py", None, "link to a missing file"),
        ("a\0.py", None, "NUL"),
        ("x" * 300, None, "x{300}"),
        ("wide.py", None, "saved as UTF-16"),
        ("book.ipynb", None, "is a notebook"),
        ("train.exe", None, "nor a Linux executable"),
        (None, "pkg.trian", "nearest files are: pkg/train.py,"),
        (None, "pkg", "pkg/__main__.py"),
        (None, "-c", "not the name of a Python module"),
        (None, ".train", "not the name of a Python module"),
    ],
)
def test_a_bad_entry_point_is_explained(tmp_path, program, module, message):
    code = tmp_path / "code"
    files = {"../outside.py": "", "pkg/__init__.py": "", "pkg/train.py": "", "book.ipynb": "{}"}
    write(code, {**files, "wide.py": "pass".encode("utf-16"), "train.exe": b"MZ\x90\0\3\0"})
    os.symlink("gone", code / "dangling.py")
    with pytest.raises(JobError, match=message):
        find_entry(code, program, module)


def test_a_wrong_name_beside_setup_py_is_caught_before_the_install(tmp_path):
    write(tmp_path, {"setup.py": "", "train.py": ""})
    with pytest.raises(JobError, match=r"nearest files are: train\.py"):
        find_entry(tmp_path, "trian.py", None)


def test_an_empty_code_folder_points_to_the_source(tmp_path):
    with pytest.raises(JobError, match=r"holds no files\. Set sagemaker_submit_directory"):
        find_entry(tmp_path / "missing", "train.py", None)
