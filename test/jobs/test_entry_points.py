"""Every kind of entry point, under every runner."""

import shutil

import pytest
from sources import RUNNERS, command_line, refusal, write_files

EVERY_RUNNER = pytest.mark.parametrize("runner", RUNNERS)
MARK_ARGV = "import marks, sys; marks.mark('argv', sys.argv)"
PACKAGE = {
    "pkg/__init__.py": "NAME = 'pkg'",
    "pkg/train.py": f"from . import NAME\nassert __name__ == '__main__'\n{MARK_ARGV}",
}
# The shell's own $0 and arguments, as the arguments of Python.
SHELL = f'python -c "{MARK_ARGV}" "$0" "$@"\n'


def on_every_rank(runner, value):
    return dict.fromkeys(range(1 if runner == "process" else 2), value)


@EVERY_RUNNER
def test_a_nested_script_with_an_odd_name_imports_from_the_root(cluster, runner):
    name = "mes scripts/entraîner $1.py"
    job = cluster.run(MARK_ARGV, program=name, runner=runner, ranks=2, hyperparameters={"n": 1})
    assert job.expect(0).marks("argv") == on_every_rank(runner, [name, "-n", "1"])


@EVERY_RUNNER
def test_a_module(cluster, runner):
    settings = {"module": "pkg.train"}
    job = cluster.run(program=None, files=PACKAGE, settings=settings, runner=runner, ranks=2)
    assert job.expect(0).marks("argv") == on_every_rank(runner, ["/opt/ml/code/pkg/train.py"])


def test_a_module_of_the_image_needs_no_code_folder(cluster):
    job = cluster.prepare(program=None, settings={"module": "calendar", "args": "2024 2"})
    shutil.rmtree(job[0].base / "code")
    assert b"February 2024" in job.start().expect(0)[0].stdout


@EVERY_RUNNER
def test_a_shell_script_with_no_run_bit_or_first_line_runs_once_a_rank(cluster, runner):
    given = {"note": "a 'b' $HOME"}
    job = cluster.run(SHELL, program="my run.sh", runner=runner, ranks=2, hyperparameters=given)
    argv = ["-c", "./my run.sh", "--note", given["note"]]
    assert job.expect(0).marks("argv") == on_every_rank(runner, argv)


def test_a_shell_script_from_windows_keeps_its_exit_code(cluster):
    script = f"\ufeff#!/bin/bash\n{SHELL}exit 42\n".replace("\n", "\r\n").encode()
    job = cluster.run(script, program="run.sh").expect(42)
    assert job.marks("argv") == {0: ["-c", "./run.sh"]}
    assert (job[0].base / "code/run.sh").read_bytes() == script


def test_a_binary_with_no_run_bit(cluster):
    job = cluster.prepare(program="say", hyperparameters={"word": "hello"})
    shutil.copyfile("/bin/echo", job[0].base / "code/say")
    assert job.start().expect(0)[0].stdout == b"--word hello\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"program": "pkg/trian.py"}, "The nearest files are: pkg/train.py"),
        ({"program": "run.sh", "script": "#!/no/such/bash\n"}, "/no/such/bash"),
    ],
    ids=["wrong", "interpreter"],
)
def test_a_bad_entry_point_is_refused(cluster, options, message):
    assert message in refusal(cluster.run(files=PACKAGE, **options))


def test_a_module_that_nothing_installed_is_named(cluster):
    job = cluster.run(program=None, settings={"module": "absent"}).expect(1)
    assert "No module named absent" in job[0].reason


def test_a_local_run_of_a_module(tmp_path):
    write_files(tmp_path, {**PACKAGE, "pkg/train.py": "from . import NAME; print('in', NAME)"})
    result = command_line("run", "-m", "pkg.train", cwd=tmp_path)
    assert (result.returncode, "in pkg" in result.stdout) == (0, True), result.stdout
