"""What `run --separate-disks` does with files before and after the job."""

import errno
import os
import shutil

import pytest
from harness.cluster import write_files

from trainlaunch.errors import JobError
from trainlaunch.local.layout import Layout

HOSTS = ("algo-1", "algo-2")


def begin(root):
    layout = Layout.create(root, separate_disks=True)
    layout.disks.set_up(HOSTS, None, set())
    return layout


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text() for path in files}


def age(path):
    os.utime(path, (1, 1))


def test_a_host_changes_only_its_own_copy_until_the_end(tmp_path):
    write_files(tmp_path, {"checkpoints/a/last": "old", "model/mine": "kept"})
    (tmp_path / "checkpoints/latest").symlink_to("a")
    layout = begin(tmp_path)
    (layout.hosts / "algo-2/checkpoints/latest/last").write_text("newer")
    assert contents(layout.hosts / "algo-1") == {"checkpoints/a/last": "old"}
    assert contents(layout.checkpoints) == {"a/last": "old"}
    layout.disks.gather()
    assert (layout.checkpoints / "latest/last").read_text() == "newer"
    assert contents(layout.model) == {"mine": "kept"}


def test_a_deletion_on_one_host_counts_unless_the_file_was_written_since(tmp_path):
    write_files(tmp_path / "checkpoints", dict.fromkeys(["step-8/w", "by-host", "by-user"], "old"))
    layout = begin(tmp_path)
    own = layout.hosts / "algo-1/checkpoints"
    shutil.rmtree(own)
    own.mkdir()
    write_files(tmp_path, {"hosts/algo-2/checkpoints/by-host": "2nd.", "checkpoints/by-user": "me"})
    layout.disks.gather()
    assert contents(layout.checkpoints) == {"by-host": "2nd.", "by-user": "me"}
    assert not (layout.checkpoints / "step-8").exists()


def test_of_one_name_the_newest_is_taken_and_the_other_outlasts_the_next_run(tmp_path, caplog):
    layout = begin(tmp_path)
    for host in HOSTS:
        write_files(layout.hosts / host, {"model/w": host, "model/config": "alike"})
    age(layout.hosts / "algo-1/model/w")
    layout.disks.gather()
    assert contents(layout.model) == {"w": "algo-2", "config": "alike"}
    assert "algo-1/model/w: the newer" in caplog.text
    assert "config" not in caplog.text
    begin(tmp_path)
    (kept,) = layout.hosts.glob("*/earlier-*")
    assert contents(kept) == {"model/w": "algo-1"}


def test_a_file_and_a_folder_of_one_name_lose_nothing(tmp_path, caplog):
    write_files(tmp_path, {"model/a/inside": "mine", "model/b": "mine"})
    layout = begin(tmp_path)
    written = {"a": "file", "b/inside": "file", "c": "fine"}
    write_files(layout.hosts / "algo-1/model", written)
    os.mkfifo(layout.hosts / "algo-1/model/pipe")
    layout.disks.gather()
    assert contents(layout.model) == {"a/inside": "mine", "b": "mine", "c": "fine"}
    assert contents(layout.hosts / "algo-1/model") == written
    assert caplog.text.count("cannot write") == 2


def test_the_next_run_gathers_for_one_that_was_killed_and_deletes_nothing(tmp_path):
    write_files(tmp_path, {"checkpoints/first": "1"})
    layout = begin(tmp_path)
    write_files(layout.hosts / "algo-1/checkpoints", {"second": "2", "mended": "broken"})
    age(layout.hosts / "algo-1/checkpoints/mended")
    (layout.hosts / "algo-2/checkpoints/first").unlink()
    write_files(layout.checkpoints, {"mended": "by the user"})
    os.utime(layout.checkpoints / "mended", (2**32, 2**32))
    begin(tmp_path)
    expected = {"first": "1", "second": "2", "mended": "by the user"}
    assert contents(layout.checkpoints) == contents(layout.hosts / "algo-2/checkpoints") == expected


def test_checkpoints_that_the_user_has_removed_do_not_come_back(tmp_path):
    layout = begin(tmp_path)
    write_files(layout.hosts / "algo-1/checkpoints", {"step-1/w": "1"})
    layout.disks.gather()
    shutil.rmtree(layout.checkpoints)
    begin(tmp_path)
    assert set(contents(tmp_path)) == {"hosts/.trainlaunch", "hosts/.disks.json"}


def test_half_a_copy_is_never_gathered(tmp_path, monkeypatch):
    def fill_disk(_, copy, **__):
        copy.write_text("wh")
        raise OSError(errno.ENOSPC, "No space left on device")

    write_files(tmp_path, {"checkpoints/w": "whole"})
    monkeypatch.setattr(shutil, "copy2", fill_disk)
    with pytest.raises(JobError, match=r"No space left on device\. Make room"):
        begin(tmp_path)
    Layout.create(tmp_path)
    assert contents(tmp_path) == {"checkpoints/w": "whole", "hosts/.trainlaunch": ""}
