"""What is read from the user's source, and from the machine, before ranks are made ready."""

import textwrap

import pytest
from harness.cluster import write_files

from trainlaunch.errors import JobError
from trainlaunch.hardware.memory import FreeMemory, read_free_memory
from trainlaunch.job.settings import parse_setting
from trainlaunch.restart.warm.opening import Ownership, opening_imports
from trainlaunch.restart.warm.ready import preload_advice

LIBRARIES = {f"site-packages/{name}.py": "x = 1" for name in ("a", "b", "c", "big/__init__")}
OWN = {
    "code/thin.py": '"""Only imports."""\nimport b',
    "code/thick.py": "import b\nx = 1\nimport c",
    "code/circle.py": "import circle, b",
    "code/pkg/__init__.py": "from .inner import b",
    "code/pkg/inner.py": "import b",
    "code/pkg/model.py": "from . import inner\nimport c\nclass Model: ...",
    "code/pkg/__main__.py": "import a\nmain()",
    "code/bare/deep/part.py": "import b",
    "code/big/output.log": "",
}


def opening(folder, source, *command, preload=()):
    write_files(folder, LIBRARIES | OWN)
    (folder / "code/train.py").write_bytes(source if type(source) is bytes else source.encode())
    path = [str(folder / "code"), str(folder / "site-packages")]
    argv = ["python", *(command or ["train.py"])]
    found = opening_imports(argv, path[0], preload, path, lambda _, file: "/code/" in file)
    return "; ".join(one.statement for one in found)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import a.x as p\nfrom b import (x as y,\nz)", "import a.x; from b import x, z"),
        ('#!/bin/python\n"""Trains."""\nfrom a import *; import b', "from a import *; import b"),
        ("import a\nos.environ['A'] = '1'\nimport b", "import a"),
        ("import a\ntry:\n  import b\nfinally:\n  pass\nimport c", "import a"),
        ("import a\n'text'\nimport b", "import a"),
        ("import thin, a", "import b; import a"),
        ("import a, thick, c", "import a; import b"),
        ("import thin, circle, thin, a", "import b; import b; import a"),
        ("from pkg import b\nimport a", "import b; import a"),
        ("from pkg import model\nimport a", "import b; import c"),
        ("import pkg.model, a", "import b; import c"),
        ("import pkg.missing, a", "import b"),
        ("from bare.deep import part\nimport a", "import b; import a"),
        ("import big.part, missing", "import big.part; import missing"),
        ("import a\nfrom . import b\nimport c", "import a"),
        ("import a\ndef broken(:", ""),
        ("", ""),
    ],
)  # fmt: skip
def test_the_opening_imports_end_at_anything_else(tmp_path, source, expected):
    assert opening(tmp_path, source) == expected


def test_a_module_begins_with_its_package(tmp_path):
    assert opening(tmp_path, "", "-m", "pkg.model") == "import b; import c"
    assert opening(tmp_path, "", "-m", "pkg") == "import b; import a"
    assert opening(tmp_path, "", "-m", "missing") == ""


def test_preloads_come_as_if_the_script_began_with_them(tmp_path):
    assert opening(tmp_path, "import a", preload=["c", "thin"]) == "import c; import b; import a"
    assert opening(tmp_path, "import a", preload=["thick", "c"]) == "import b"


@pytest.mark.parametrize(
    "source",
    [
        "\ufeffimport a\r\nimport b\r\n".encode(),
        "# coding: latin-1\n# Zoë\nimport a\rimport b".encode("latin-1"),
        rb"import a, b; x = '\d'",
    ],
)
def test_a_script_as_people_save_it_is_read_without_a_warning(tmp_path, recwarn, source):
    assert opening(tmp_path, source) == "import a; import b"
    assert not recwarn.list


def test_the_advice_lists_the_opening_packages_and_then_the_costly_late_modules(tmp_path):
    opening(tmp_path, "import os, a, thick\nimport big")
    site, code = tmp_path / "site-packages", tmp_path / "code"
    (site / "big/part.py").touch()

    def advice(late):
        def at(*places):
            return tuple((str(file), line) for file, line in places)

        seconds = {
            at((code / "train.py", 1), (site / "a.py", 1)): 9,
            at((code / "train.py", 1), (code / "thick.py", 1), (site / "b.py", 1)): 9,
            at((code / "train.py", 1), (code / "thick.py", 2)): 9,
            at((code / "train.py", 1), (code / "thick.py", 3), (site / "c.py", 1)): 0.05,
            at((code / "train.py", 2), (site / "big/__init__.py", 1), (site / "c.py", 1)): late,
            at((code / "train.py", 2), (site / "big/part.py", 1)): late,
        }
        return preload_advice(
            seconds, ["python", "train.py"], {"PYTHONPATH": str(site)}, [str(code)]
        )

    assert advice(0.2) is None
    assert advice(2).startswith("The script spent 4.0 s on imports after its opening ones")
    assert advice(2).endswith(" preload=a,b,big,big.part")


def test_the_advice_keeps_the_order_of_a_packages_parts(tmp_path):
    opening(tmp_path, "import big.patch\nfrom big import more, x\nimport a\nx = 1\nimport b")
    site, script = tmp_path / "site-packages", str(tmp_path / "code/train.py")
    write_files(site, {"big/patch.py": "", "big/more.py": ""})
    seconds = {((script, 5), (str(site / "b.py"), 1)): 9}
    env, folders = {"PYTHONPATH": str(site)}, [str(tmp_path / "code")]
    advice = preload_advice(seconds, ["python", "train.py"], env, folders)
    assert advice.endswith(" preload=big.patch,big,big.more,a,b")


def test_whose_code_a_file_is(tmp_path, monkeypatch):
    site = "code/.venv/site-packages"
    info = f"{site}/mine-1.dist-info"
    origin = f'{{"url": "{(tmp_path / "code").as_uri()}", "dir_info": {{}}}}'
    files = {f"{info}/direct_url.json": origin, f"{info}/RECORD": "mine/a.py,,\n"}
    write_files(tmp_path, {**files, f"{site}/mine/a.py": "", "target/a-1.dist-info/RECORD": ""})
    path = [str(tmp_path / folder) for folder in ("code/lib", "image", "target", site)]
    monkeypatch.setattr("sys.path", path)
    ownership = Ownership([str(tmp_path / "code")], ["named.part"], path)
    own = ["code/a.py", "code/lib/a.py", f"{site}/mine/a.py", "elsewhere/a.py", "image/a.py"]
    others = ["image/named/a.py", "target/a.py", f"{site}/theirs/a.py"]
    assert [file for file in own + others if ownership.is_users(str(tmp_path / file))] == own


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/job\n",
            "sys/fs/cgroup/pod/job/memory.max": "max\n",
            "sys/fs/cgroup/pod/memory.max": "1000\n",
            "sys/fs/cgroup/pod/memory.current": "900\n",
            "sys/fs/cgroup/pod/memory.stat": "file 500\ninactive_file 200\nactive_file 100\n",
        },
        {
            "proc/self/cgroup": "4:memory:/docker/abc\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "900\n",
            "sys/fs/cgroup/memory/memory.stat": textwrap.dedent("""
                inactive_file 7
                total_inactive_file 200
                total_active_file 100
            """),
        },
    ],
    ids=["v2", "v1"],
)
def test_the_tightest_limit_counts_and_the_file_cache_is_available(tmp_path, files):
    write_files(tmp_path, files)
    assert read_free_memory(tmp_path) == FreeMemory(400, 1000, used_by_cgroup=600)


@pytest.mark.parametrize(
    "value", ["a,b.c", " a, b.c,\n", "a b.c a", '["a", "b.c"]', "['a', 'b.c']", ["a", "b.c"]]
)
def test_preload_as_people_write_it(value):
    assert parse_setting("preload", value, "") == ("a", "b.c")


def test_preloads_words_and_mistakes():
    assert [parse_setting("preload", v, "") for v in ("None", "AUTO", None)] == [(), "auto", "auto"]
    with pytest.raises(JobError, match="Set preload to modules as Python imports them"):
        parse_setting("preload", "scikit-learn", "")
