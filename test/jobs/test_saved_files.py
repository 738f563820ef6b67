"""What Windows, an editor or a locale does to a file changes nothing, or is explained."""

import json

import pytest
from sources import (
    ASCII_LOCALE,
    command_line,
    make_wheel,
    offline_pip,
    refusal,
    tar_gz,
    write_files,
)

CONFIG_FILES = ["hyperparameters.json", "resourceconfig.json", "inputdataconfig.json"]
MARK_CONTRACT = """
import marks, os, sys
marks.mark("got", [sys.argv, {k: v for k, v in os.environ.items() if k.startswith("SM_")}])
"""


def from_windows(text, encoding):
    return text.replace("\n", "\r\n").encode(encoding)


def test_config_files_from_windows(cluster):
    options = {"hyperparameters": {"note": "café"}, "channels": {"train": {}}}
    clean = cluster.run(MARK_CONTRACT, **options).expect(0).marks("got")
    for encoding in ("utf-8-sig", "utf-16"):
        job = cluster.prepare(MARK_CONTRACT, **options)
        for name in CONFIG_FILES:
            path = job[0].base / "input/config" / name
            text = json.dumps(json.loads(path.read_text()), indent=2, ensure_ascii=False)
            path.write_bytes(from_windows(text, encoding))
        assert job.start().expect(0).marks("got") == clean


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (CONFIG_FILES[0], '{"a": "1",\n"a": "2"}', ", line 2: the key 'a' appears twice"),
        (CONFIG_FILES[1], '{\n"hosts": ["algo-1"],}', ", line 2, column "),
        (CONFIG_FILES[2], "", " is empty"),
    ],
    ids=CONFIG_FILES,
)
def test_a_broken_config_file_is_named(cluster, name, content, message):
    job = cluster.prepare("pass")
    (job[0].base / "input/config" / name).write_text(content)
    assert refusal(job.start()).startswith(f"/opt/ml/input/config/{name}{message}")


def test_code_from_windows_in_an_ascii_locale(cluster, tmp_path):
    make_wheel(tmp_path / "wheels", "tinydep", "1.0")
    site = tmp_path / "site"
    code = {
        "données/entraîné.py": from_windows("import tinydep\nprint(ascii('é'))\n", "utf-8-sig"),
        "requirements.txt": from_windows("# Zoë's\n-r more.txt\n", "utf-16"),
        "more.txt": from_windows("tinydep  # 漢\n", "utf-8"),
    }
    job = cluster.prepare(
        program="données\\entraîné.py",
        hyperparameters={"sagemaker_submit_directory": "/opt/ml/input/café.tar.gz"},
        env={**ASCII_LOCALE, **offline_pip(tmp_path / "wheels", site), "PYTHONPATH": str(site)},
    )
    write_files(job[0].base, {"input/café.tar.gz": tar_gz(code)})
    assert job.start().expect(0)[0].stdout.endswith(b"'\\xe9'\n")


def test_a_message_keeps_its_letters_in_an_ascii_locale(cluster):
    job = cluster.run(program="entraîne.py", files={"entraîné.py": ""}, env=ASCII_LOCALE)
    reason = refusal(job)
    assert "'entraîne.py'" in reason
    assert "nearest files are: entraîné.py" in reason


SAVED = {
    "clean.json": '{"lr": 0.001, "amp": true, "n": 3, "version": "1.10", "note": "café", '
    '"sagemaker_trainlaunch_args_style": "flags"}',
    "windows.yaml": from_windows(
        "lr: 1e-3\namp: True\nn: '3'\nversion: '1.10'\nnote: café\n"
        "sagemaker_trainlaunch_args_style: Flags\nsagemaker_trainlaunch_log_prefix: no\n"
        "sagemaker_trainlaunch_stop_grace: 1.5m\n",
        "utf-16",
    ),
    "from-a-job.json": json.dumps(
        {"lr": "0.001", "amp": "true", "n": "3", "version": '"1.10"', "note": '"café"'}
        | {"sagemaker_trainlaunch_args_style": '"flags"'}
    ),
}
ARGUMENTS = "--amp --lr 0.001 -n 3 --note 'café' --version 1.10"


@pytest.mark.parametrize("env", [{}, ASCII_LOCALE], ids=["utf-8", "ascii"])
@pytest.mark.parametrize("name", SAVED)
def test_plan_reads_a_hyperparameter_file(tmp_path, name, env):
    write_files(tmp_path, {"train.py": "", name: SAVED[name]})
    result = command_line("plan", "train.py", "--hyperparameters", name, cwd=tmp_path, **env)
    assert f" train.py {ARGUMENTS}\n" in result.stdout


def test_run_reads_a_hyperparameter_file_in_an_ascii_locale(tmp_path):
    script = "import os, sys; open('got', 'wb').write(os.fsencode(' '.join(sys.argv[1:])))"
    write_files(tmp_path, {"é/é.py": script, "é.yaml": SAVED["windows.yaml"]})
    words = ["run", "é/é.py", "--hyperparameters", "é.yaml", "--output", "où", "--", "漢"]
    result = command_line(*words, cwd=tmp_path, **ASCII_LOCALE)
    assert result.returncode == 0, result.stdout
    assert (tmp_path / "é/got").read_text() == ARGUMENTS.replace("'", "") + " 漢"


def test_a_broken_hyperparameter_file_starts_nothing(tmp_path):
    write_files(tmp_path, {"train.py": "", "h.yaml": "a: 1\na: 2\n"})
    result = command_line("run", "train.py", "--hyperparameters", "h.yaml", cwd=tmp_path)
    message = "trainlaunch: error: h.yaml, line 2: the key 'a' appears twice. Keep one.\n"
    assert (result.returncode, result.stdout) == (2, message)
    assert not (tmp_path / "trainlaunch-output").exists()
