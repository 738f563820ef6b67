"""Rounds of sharing between real folders, over real sockets."""

import hashlib
import os
import shutil
import time
import tracemalloc
from dataclasses import replace

import pytest
from harness.disks import Disk, SeparateDisks, tick

from trainlaunch.coordinator.transport import connection
from trainlaunch.restart.checkpoints import mirror
from trainlaunch.restart.checkpoints.catalog import CannotShare, Catalog, CatalogEntry, FileKind
from trainlaunch.restart.checkpoints.exchange import Digest, Named, Proceed
from trainlaunch.restart.checkpoints.folder import OURS, Stamp


def by_time(disk, key, pattern="*"):
    times = {path.name: key(path) for path in disk.root.glob(pattern)}
    assert len(set(times.values())) == len(times), times
    return sorted(times, key=times.get)


def test_every_host_gets_odd_names_with_their_modes_and_times(tmp_path):
    hosts = SeparateDisks(tmp_path, 3)
    names = ["a/b/c", "line\nbreak", os.fsdecode(b"\xff\xfe"), "-rf *", "é" * 127, ".hidden", "..."]
    for number, name in enumerate(names):
        hosts[number % 3].write(name, "x" * number * 500_000, 10**18 + number * 10**6).chmod(0o4750)
    (hosts[0].root / "a").chmod(0o710)
    hosts.restart()
    for host in hosts:
        assert host.files == {name: "x" * number * 500_000 for number, name in enumerate(names)}
        assert (host.root / "a").stat().st_mode & 0o777 == 0o710
        for number, name in enumerate(names):
            status = (host.root / name).stat()
            assert status.st_mtime_ns == 10**18 + number * 10**6
            assert status.st_mode & 0o7777 == (0o4750 if host is hosts[number % 3] else 0o750)


def test_the_latest_folder_is_the_latest_on_every_host(tmp_path):
    hosts = SeparateDisks(tmp_path, 2)
    for number, host in enumerate(hosts):
        for step in (9, 10):
            shard = host.write(f"step-{step}/shard-{number}", "x")
            os.utime(shard.parent, (0, 1000 * step + number))
    hosts.restart()
    for host in hosts:
        times = {folder.name: folder.stat().st_mtime for folder in host.root.iterdir()}
        assert times == {"step-9": 9001, "step-10": 10001}


def test_ctimes_keep_their_order_on_a_coarse_clock(tmp_path, monkeypatch):
    hosts = SeparateDisks(tmp_path, 2, {"start": "S3"})
    for number, name in enumerate("edcba"):
        time.sleep(0.01)
        hosts[number % 2].write(name, "x")
    exact = Stamp.of

    def coarse(*arguments, **options):
        stamp = exact(*arguments, **options)
        return replace(stamp, ctime=stamp.ctime // 4_000_000 * 4_000_000)

    monkeypatch.setattr(Stamp, "of", coarse)
    for host in hosts:
        host.ledger.stamps["start"] = coarse((host.root / "start").stat())
    hosts.restart()
    for host in hosts:
        assert by_time(host, lambda path: coarse(path.stat()).ctime) == ["start", *"edcba"]


def test_hosts_agree_on_ties_and_on_files_that_they_downloaded_in_different_orders(tmp_path):
    def download(disks):
        for disk, names in zip(disks, ("abc", "cba"), strict=True):
            for name in names:
                disk.write(name, "S3")

    hosts = SeparateDisks(tmp_path, 2, download)
    hosts[0].write("step-10", "x", mtime=5)
    hosts[1].write("step-9", "x", mtime=5)
    hosts.restart()
    for key in (os.path.getmtime, os.path.getctime):
        assert by_time(hosts[0], key) == by_time(hosts[1], key)


def test_a_later_attempt_is_later_by_ctime_whatever_the_clocks_say():
    early = CatalogEntry("a", FileKind.FILE, "algo-1", 1, ctime=900, changed=1)
    late = CatalogEntry("b", FileKind.FILE, "algo-2", 2, ctime=100, changed=2)
    shared = Catalog({"algo-1": [early], "algo-2": [early, late]}).shared
    assert shared["a"].recency < shared["b"].recency


def test_renaming_a_folder_does_not_make_its_files_the_newest(tmp_path):
    hosts = first, _ = SeparateDisks(tmp_path, 2)
    first.write("step-1/old", "x")
    first.write("step-2/new", "x")
    hosts.restart()
    (first.root / "step-1").rename(first.root / "best")
    hosts.restart()
    for host in hosts:
        assert by_time(host, os.path.getctime, "*/*") == ["old", "new"]
        assert by_time(host, os.path.getctime) == ["step-2", "best"]
        assert by_time(host, os.path.getmtime) == ["best", "step-2"]


def test_a_copy_stays_put_until_its_original_changes_or_goes(tmp_path):
    hosts = first, second, third = SeparateDisks(tmp_path, 3)
    second.write("deep/step-1/model", "one")
    second.write("last", "one", mtime=5)
    hosts.restart()
    os.link(first.root / "last", tmp_path / "elsewhere")
    tick()
    (third.root / "last").chmod(0o600)
    assert [(it.copied, it.removed, it.differing) for it in hosts.restart()] == [([], [], [])] * 3
    assert (first.root / "last").stat().st_mode & 0o777 == 0o600
    shutil.rmtree(second.root / "deep")
    second.write("last", "two", mtime=5)
    hosts.restart()
    for host in hosts:
        assert (os.listdir(host.root), host.files) == (["last"], {"last": "two"})


def test_hosts_that_write_one_name_keep_their_own_and_the_others_get_the_latest(tmp_path):
    hosts = first, second, _ = SeparateDisks(tmp_path, 3, {"log": "S3"})
    for attempt in "12":
        for host in (second, first):
            host.write("log", host.name + attempt)
            host.write("model", attempt)
        assert [it.differing for it in hosts.restart()] == [["log"]] * 3
        logs = [f"algo-{number}{attempt}" for number in (1, 2, 1)]
        assert [host.files for host in hosts] == [{"log": log, "model": attempt} for log in logs]


@pytest.mark.parametrize("deleted_first", [False, True])
def test_a_host_may_replace_its_copy_only_with_an_equal_file(tmp_path, deleted_first):
    hosts = first, second = SeparateDisks(tmp_path, 2)
    first.write("last", "one")
    first.write("other", "x")
    hosts.restart()
    if deleted_first:
        (second.root / "last").unlink()
        hosts.restart()
    else:
        second.write("other", "x")
        assert hosts.restart()[0].differing == []
    second.write("last", "two")
    with pytest.raises(CannotShare, match="'last' differs on algo-1 and algo-2"):
        hosts.restart()
    assert (first.files["last"], second.files["last"]) == ("one", "two")


def test_files_from_the_start_follow_the_host_that_changes_them(tmp_path):
    at_start = {"kept": "S3", "last": "S3", "step-1/model": "S3", "old": "S3", OURS + "x": "litter"}
    hosts = first, second = SeparateDisks(tmp_path, 2, at_start)
    second.write("last", "new")
    shutil.rmtree(second.root / "step-1")
    (second.root / "old").rename(second.root / "renamed")
    assert {entry.name for entry in hosts.restart()[0].copied} == {"last", "renamed"}
    assert first.files == second.files == {"kept": "S3", "last": "new", "renamed": "S3"}
    assert not (first.root / "step-1").exists()


def save_shards(hosts, *folders):
    for folder in folders:
        for host in hosts:
            host.write(f"{folder}/{host.name}", "x")


def test_a_shard_that_another_host_rotated_away_stays_only_with_its_writer(tmp_path):
    hosts = first, second, third = SeparateDisks(tmp_path, 3)
    save_shards(hosts[:2], "step-9", "tmp-10")
    hosts.restart()
    save_shards(hosts[:2], "step-10")
    for old in ("step-9", "tmp-10"):
        shutil.rmtree(first.root / old)
    for _ in range(2):
        hosts.restart()
        assert os.listdir(first.root) == os.listdir(third.root) == ["step-10"]
        assert second.files.keys() - first.files.keys() == {"step-9/algo-2", "tmp-10/algo-2"}
        for key in (os.path.getmtime, os.path.getctime):
            assert by_time(second, key) == ["step-9", "tmp-10", "step-10"]


@pytest.mark.parametrize("later", ["notes.txt", "step-8/algo-1"])
def test_no_restart_if_such_a_shard_could_pass_for_the_newest(tmp_path, later):
    hosts = first, second = SeparateDisks(tmp_path, 2)
    save_shards(hosts, "step-7", "step-9")
    hosts.restart()
    shutil.rmtree(first.root / "step-9")
    first.write(later, "x")
    with pytest.raises(CannotShare, match="algo-2 wrote 'step-9/algo-2' and another host deleted"):
        hosts.restart()
    assert "step-9/algo-2" in second.files


def test_markers_are_not_shared_keep_no_folder_and_make_none_the_newest(tmp_path):
    hosts = first, second = SeparateDisks(tmp_path, 2)
    for step in "123":
        first.write(f"step-{step}/model", "x")
    first.write("step-1/model.sagemaker-uploading", "")
    hosts.restart()
    assert sorted(second.files) == [f"step-{step}/model" for step in "123"]
    assert by_time(first, os.path.getmtime) == ["step-1", "step-2", "step-3"]
    (first.root / "step-1/model").unlink()
    second.write("step-1/model.sagemaker-uploaded", "")
    second.write("step-2/model.sagemaker-uploading", "").unlink()
    hosts.restart()
    for host in hosts:
        assert by_time(host, os.path.getmtime) == ["step-2", "step-3"]


def test_an_empty_folder_is_shared_until_a_host_removes_it(tmp_path):
    hosts = first, second = SeparateDisks(tmp_path, 2)
    (first.root / "run/step-1").mkdir(parents=True)
    hosts.restart()
    (second.root / "run/step-1").rmdir()
    hosts.restart()
    assert list(first.root.rglob("*")) == [first.root / "run"]


def test_links_are_copied_and_never_followed(tmp_path):
    hosts = first, second = SeparateDisks(tmp_path, 2, {"kept": "S3"})
    outside = Disk("outside", tmp_path / "outside")
    outside.write("secret", "secret", mtime=5)
    targets = {"near": "kept", "file": outside.root / "secret", "folder": "../outside", "no": "x/y"}
    for name, target in {**targets, "absolute": first.root / "kept"}.items():
        (first.root / name).symlink_to(target)
    os.mkfifo(first.root / "fifo")
    first.write("compile-cache/archive", "x")
    hosts.restart()
    links = {path.name: os.readlink(path) for path in second.root.iterdir() if path.name != "kept"}
    assert links == {n: str(t) for n, t in {**targets, "absolute": second.root / "kept"}.items()}
    for name, written in (("file", "file"), ("folder", "folder/secret")):
        (first.root / name).unlink()
        first.write(written, "new")
    hosts.restart()
    assert second.files["file"] == second.files["folder/secret"] == "new"
    assert outside.files == {"secret": "secret"}
    assert (outside.root / "secret").stat().st_mtime_ns == 5


def test_a_file_may_become_a_folder_and_back(tmp_path):
    hosts = first, second = SeparateDisks(tmp_path, 2)
    for name in ("last", "last/shard", "last", "last/a/b", "last/c/d"):
        shutil.rmtree(first.root, ignore_errors=True)
        first.write(name, name)
        hosts.restart()
        assert second.files == {name: name}


@pytest.mark.parametrize("make", ["link", "file"])
def test_a_name_cannot_be_a_file_here_and_a_folder_there(tmp_path, make):
    hosts = first, second = SeparateDisks(tmp_path, 2, {"kept": ""})
    first.write("last/model", "x")
    second.write("last", "x") if make == "file" else (second.root / "last").symlink_to(tmp_path)
    with pytest.raises(CannotShare, match="'last' is a file on one host and a folder on another"):
        hosts.restart()
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("roots", "copying"), [((0, 0, 0), []), ((0, 1, 1), [0, 1]), ((0, 0, 1), [0, 2])]
)
def test_one_host_acts_for_all_that_have_the_same_folder(tmp_path, roots, copying):
    hosts = SeparateDisks(tmp_path, 3, roots=roots)
    for host in hosts:
        host.write(host.name, "x")
    assert [number for number, result in enumerate(hosts.restart()) if result] == copying
    for host in hosts:
        assert sorted(os.listdir(host.root)) == ["algo-1", "algo-2", "algo-3"]


def test_no_folder_is_made_for_nothing(tmp_path):
    assert [result.copied for result in SeparateDisks(tmp_path, 2).restart()] == [[], []]
    assert os.listdir(tmp_path) == []


def test_memory_does_not_grow_with_a_file_and_no_descriptor_stays_open(tmp_path):
    hosts = SeparateDisks(tmp_path, 2)
    os.truncate(hosts[1].write("large", ""), 5 * connection.MAX_SIZE)
    for number in range(30):
        hosts[1].write(f"{number % 7}/{number}", str(number))
    descriptors = len(os.listdir("/proc/self/fd"))
    tracemalloc.start()
    try:
        hosts.restart()
        assert tracemalloc.get_traced_memory()[1] < 1.5 * connection.MAX_SIZE
    finally:
        tracemalloc.stop()
    assert hosts[0].files == hosts[1].files
    assert len(os.listdir("/proc/self/fd")) == descriptors


@pytest.mark.parametrize(
    ("host", "change", "error"),
    [
        (0, lambda path: path.write_text("still growing"), "'last' has changed"),
        (0, lambda path: path.write_text(""), "'last' has changed"),
        (0, lambda path: path.unlink(), "No such file or directory: 'last'"),
        (1, lambda path: path.write_text("late"), "'last' has changed"),
    ],
)
def test_a_file_that_changes_meanwhile_is_kept(tmp_path, monkeypatch, host, change, error):
    hosts = first, second = SeparateDisks(tmp_path, 2, {"kept": ""})
    first.write("last", "first's")
    make_room = mirror.Mirror.make_room

    def interfere(self):
        make_room(self)
        if self.wanted:
            change(hosts[host].root / "last")
            tick()

    monkeypatch.setattr(mirror.Mirror, "make_room", interfere)
    with pytest.raises(OSError, match=error):
        hosts.restart()
    assert second.files == {"kept": "", **({"last": "late"} if host else {})}


def offering(*entries, data=b"", then=(), wants=()):
    """A host that lists `entries`, and answers a request with `data` and `then`."""

    def play(leader):
        for _ in range(2):
            leader.send(Proceed())
            leader.receive(Proceed)
        leader.send_list(entries)
        leader.send_list(list(leader.receive_list(Named)))
        list(leader.receive_list(Named))
        list(leader.receive_list(CatalogEntry))
        leader.send_list(map(Named, wants))
        leader.receive(Named)
        leader.send_bytes(data + b"".join(map(connection.encode, then)))
        if then:
            leader.receive(Proceed)

    return play


MODEL = CatalogEntry("model", FileKind.FILE, "algo-3", 1, size=4)
DIGEST = Digest(hashlib.sha256(b"good").hexdigest())
ESCAPES = ["../out", "/out", "a/../../out", "a//b", "", "a\0", "\ud800", "compile-cache/x", OURS]


def with_folders(name):
    folders = ("/".join(name.split("/")[:n]) for n in range(1, name.count("/") + 1))
    return replace(MODEL, name=name), *(CatalogEntry(it, FileKind.FOLDER) for it in folders if it)


@pytest.mark.parametrize(
    ("last_host", "why"),
    [
        *((offering(*with_folders(name)), "out of bounds") for name in ESCAPES),
        (
            offering(
                CatalogEntry("a", FileKind.LINK, target=".."), CatalogEntry("a/out", FileKind.FILE)
            ),
            "no sense",
        ),
        (offering(CatalogEntry("a", FileKind.LINK, target="\0")), "no sense"),
        (offering(replace(MODEL, size=-1)), "no sense"),
        (offering(replace(MODEL, mode=0o4777)), "no sense"),
        (offering(replace(MODEL, size=2**62)), "do not fit on algo-1"),
        (offering(wants=["../secret"]), "no sense"),
        (offering(MODEL, data=b"evil", then=[DIGEST]), "'model' was damaged"),
        (offering(MODEL, data=b"good and more", then=[DIGEST]), "no sense"),
        (offering(MODEL, data=b"good", then=[Named("other")]), "no sense"),
        (offering(MODEL, data=b"go"), "the link to algo-3 has broken"),
        (lambda leader: leader.send_bytes(b"\xff" * 9), "no sense"),
        (lambda leader: leader.send_bytes(b"\0\0\0\2[]"), "no sense"),
    ],
)
def test_bad_input_from_a_peer_ends_the_round_and_leaves_nothing(tmp_path, last_host, why):
    hosts = SeparateDisks(tmp_path, 3, {"model": "S3"})
    with pytest.raises((CannotShare, ConnectionError), match=why):
        hosts.restart(last_host)
    assert [host.files for host in hosts] == [{"model": "S3"}] * 3
    assert sorted(os.listdir(tmp_path)) == ["disk-0", "disk-1", "disk-2"]


def test_a_silent_host_is_given_up(tmp_path):
    with pytest.raises(ConnectionError, match="algo-2 has stalled"):
        SeparateDisks(tmp_path, 2).restart(lambda leader: leader.receive(Proceed), patience=0.3)


@pytest.mark.parametrize("name", ["../secret", "link", "compile-cache/x"])
def test_a_host_sends_only_the_regular_files_that_it_listed(tmp_path, name):
    def greedy(links):
        (link,) = links
        for _ in range(2):
            link.receive(Proceed)
            link.send(Proceed())
        listing = list(link.receive_list(CatalogEntry))
        link.send_list([])
        list(link.receive_list(Digest))
        link.send_list([])
        link.send_list(listing)
        list(link.receive_list(Named))
        link.send(Named(name))
        list(link.receive_bytes(1))

    (host,) = hosts = SeparateDisks(tmp_path, 1, {"compile-cache/x": "x"})
    (tmp_path / "secret").write_text("secret")
    (host.root / "link").symlink_to("../secret")
    with pytest.raises(ConnectionError, match="makes no sense"):
        hosts.restart(leader=greedy)
