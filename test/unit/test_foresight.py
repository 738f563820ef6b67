"""What is read from the user's source, and from the machine, before ranks are made ready."""

import textwrap

import pytest
from harness.cluster import write_files

from trainlaunch.errors import JobError
from trainlaunch.hardware.memory import Room, read_room
from trainlaunch.job.settings import parse_setting
from trainlaunch.warm.ownership import Ownership
from trainlaunch.warm.variables_in_code import set_before, unsteady_writes

COUNT = "os.environ['TORCHELASTIC_RESTART_COUNT']"


@pytest.mark.parametrize(
    ("source", "unsteady"),
    [
        ("os.environ['A'] = '1'", ""),
        ("os.environ.setdefault('A', os.environ['LOCAL_RANK'])", ""),
        ("base = Path(__file__).parent\nos.environ['A'] = f'{base}/hf'", ""),
        ("if 'A' not in os.environ:\n  os.environ['A'] = str(os.cpu_count() // 8)", ""),
        ("ENV = {'A': '1'}\nfor k, v in ENV.items():\n  os.environ[k] = v", ""),
        ("def main():\n  os.environ.update(A='1')", ""),
        ("options['A'] = time.time()\noptions.update(A=now())", ""),
        ("os.environ['A'] = tempfile.mkdtemp()", "A"),
        ("environ['A'] = str(os.getpid())", "A"),
        (f"os.environ['A'] = {COUNT}", "A"),
        (f"n = {COUNT}\nif n != '0':\n  del os.environ['A']", "A"),
        ("x = '1'\nif os.path.exists('last.pt'):\n  x = '2'\nos.environ['A'] = x", "A"),
        ("x = '1'\nx += x\nos.putenv('A', x)", "A"),
        ("def setup(rank):\n  os.environ['A'] = str(rank)", "A"),
        ("try:\n  go()\nexcept OSError:\n  os.environ['A'] = '1'", "A"),
        ("os.environ.update({'A': run_id()}, B='/')", "A B"),
        ("os.environ |= {'A': run_id()}", "A"),
        ("for k in ('A', 'B'):\n  os.environ[k] = now()", "A B"),
        ("def broken(:", ""),
    ],
)
def test_which_writes_may_differ_between_attempts(tmp_path, source, unsteady):
    (script := tmp_path / "train.py").write_text(source)
    assert " ".join(sorted({write.name for write in unsteady_writes(str(script))})) == unsteady


@pytest.mark.parametrize(
    ("source", "surely", "perhaps"),
    [
        ("os.environ['A'] = '2'\nimport torch", "A", "A"),
        ("os.environ['A'] = '2'\nfrom transformers import Trainer", "A", "A"),
        ("import torch\nos.environ['A'] = '2'\nimport transformers", "", ""),
        ("os.environ['A'] = '2'\nimport json", "", ""),
        ("os.environ['A'] = '1'\nos.environ.setdefault('A', '2')\nimport torch", "", ""),
        ("os.environ.pop('A')\nos.environ.pop('B', None)\nimport torch", "A", "A"),
        ("import setup_env\nimport torch", "B", "B"),
        ("if rank:\n  os.environ['A'] = '2'\nimport torch", "", "A"),
    ],
)
def test_what_is_set_before_torch(tmp_path, monkeypatch, source, surely, perhaps):
    monkeypatch.setenv("A", "1")
    monkeypatch.delenv("B", raising=False)
    write_files(
        tmp_path, {"train.py": source, "setup_env.py": "import train_\nos.environ['B']='1'"}
    )
    found = [set_before(("torch",), f"{tmp_path}/train.py", surely=way) for way in (True, False)]
    assert ["".join(set(names)) for names in found] == [surely, perhaps]


def test_reading_the_source_repeats_none_of_its_warnings(tmp_path, recwarn):
    (script := tmp_path / "train.py").write_text(r"os.environ['A'] = find('\d')")
    assert [write.name for write in unsteady_writes(str(script))] == ["A"]
    assert not recwarn.list


def test_whose_code_a_file_is(tmp_path, monkeypatch):
    site = "code/.venv/site-packages"
    info = f"{site}/mine-1.dist-info"
    origin = f'{{"url": "{(tmp_path / "code").as_uri()}", "dir_info": {{}}}}'
    files = {f"{info}/direct_url.json": origin, f"{info}/RECORD": "mine/a.py,,\n"}
    write_files(tmp_path, {**files, f"{site}/mine/a.py": "", "target/a-1.dist-info/RECORD": ""})
    path = [str(tmp_path / folder) for folder in ("code/lib", "image", "target", site)]
    monkeypatch.setattr("sys.path", path)
    ownership = Ownership([str(tmp_path / "code")], ["named.part"])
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
    assert read_room(tmp_path) == Room(available=400, total=1000)


@pytest.mark.parametrize(
    "value", ["a,b.c", " a, b.c,\n", "a b.c a", '["a", "b.c"]', "['a', 'b.c']", ["a", "b.c"]]
)
def test_preload_as_people_write_it(value):
    assert parse_setting("preload", value, "") == ("a", "b.c")


def test_preloads_words_and_mistakes():
    assert [parse_setting("preload", v, "") for v in ("None", "AUTO", None)] == [(), "auto", "auto"]
    with pytest.raises(JobError, match="Set preload to modules as Python imports them"):
        parse_setting("preload", "scikit-learn", "")
