"""Rounds of sharing between real folders, over real sockets."""

import hashlib
import os
import random
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from trainlaunch.checkpoints import intake, link
from trainlaunch.checkpoints.exchange import Exchange
from trainlaunch.checkpoints.folder import OURS, CannotShare, Folder
from trainlaunch.checkpoints.ledger import Entry, Kind, Ledger, Why
from trainlaunch.checkpoints.link import Digest, File, Link, Next, Offer, Role, Want


class Host:
    def __init__(self, name, root, at_start):
        self.name, self.root, self.folder = name, root, Folder(root)
        self.unfinished, self.touched = set(), set()
        for file, text in at_start.items():
            self.write(file, text)
        self.touched.clear()
        self.ledger = Ledger(name, self.folder.scan(tidy=True))

    def write(self, name, text, mtime=None):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        self.touched.add(name)
        if mtime:
            os.utime(path, ns=(mtime, mtime))
        return path

    def end_attempt(self, attempt):
        self.ledger.take_stock(self.folder.scan(), attempt, self.unfinished, self.touched)
        self.unfinished, self.touched = set(), set()

    @property
    def files(self):
        found = (path for path in self.root.rglob("*") if path.is_file())
        return {str(path.relative_to(self.root)): path.read_text() for path in found}


class Hosts(list):
    def __init__(self, folder, count, at_start=None, roots=None):
        roots = roots or range(count)
        super().__init__(
            Host(f"algo-{n + 1}", folder / f"disk-{roots[n]}", at_start or {}) for n in range(count)
        )
        self.attempt = 0

    def restart(self, stand_in=None, meanwhile=lambda: None):
        """What each host's round gave or raised. `stand_in` plays the last host, on its link."""
        self.attempt += 1
        for host in self:
            host.end_attempt(self.attempt)
        meanwhile()
        names, links = [host.name for host in self], [[] for _ in self]
        for number, host in enumerate(self[1:], 1):
            near, far = socket.socketpair()
            near.settimeout(30)
            links[0].append(Link(host.name, near))
            links[number].append(Link(names[0], far))
        parts = [
            Exchange(host.folder, host.ledger, names, own, f"round{self.attempt}").run
            for host, own in zip(self, links, strict=True)
        ]

        def play():
            with suppress(CannotShare):
                stand_in(*links[-1])
            links[-1][0].close()

        with ThreadPoolExecutor(len(self)) as pool:
            running = [pool.submit(part) for part in (*parts[:-1], play if stand_in else parts[-1])]
        return [part.exception() or part.result() for part in running]


@pytest.fixture(params=["nameless drafts", "named drafts"])
def drafts(request, monkeypatch):
    if request.param == "named drafts":
        monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)  # As on a file system without them.


def test_every_host_gets_odd_names_with_their_modes_and_times(tmp_path, drafts):
    hosts = Hosts(tmp_path, 3)
    names = ["a/b/c", "line\nbreak", os.fsdecode(b"\xff\xfe"), "-rf *", "é" * 127, ".hidden", "..."]
    for number, name in enumerate(names):
        hosts[number % 3].write(name, "x" * number * 500_000, 10**18 + number).chmod(0o4750)
    hosts.restart()
    for host in hosts:
        assert host.files == {name: "x" * number * 500_000 for number, name in enumerate(names)}
        for number, name in enumerate(names):
            status = (host.root / name).stat()
            assert status.st_mtime_ns == 10**18 + number
            assert status.st_mode & 0o7777 == (0o4750 if host is hosts[number % 3] else 0o750)


def test_the_latest_folder_is_the_latest_on_every_host(tmp_path, drafts):
    hosts = Hosts(tmp_path, 2)
    for number, host in enumerate(hosts):
        for step in (9, 10):
            shard = host.write(f"step-{step}/shard-{number}", "x")
            os.utime(shard.parent, (0, 1000 * step + number))
    hosts.restart()
    for host in hosts:
        times = {folder.name: folder.stat().st_mtime for folder in host.root.iterdir()}
        assert times == {"step-9": 9001, "step-10": 10001}


def test_a_copy_stays_put_until_its_original_changes_or_goes(tmp_path, drafts):
    hosts = first, second, third = Hosts(tmp_path, 3)
    second.write("deep/step-1/model", "one")
    second.write("last", "one", mtime=5)
    hosts.restart()
    (third.root / "last").chmod(0o600)
    os.link(first.root / "last", tmp_path / "elsewhere")
    assert [(c.wanted, c.obsolete, c.left_out) for c in hosts.restart()] == [({}, [], {})] * 3
    shutil.rmtree(second.root / "deep")
    second.write("last", "two", mtime=5)
    hosts.restart()
    for host in hosts:
        assert (os.listdir(host.root), host.files) == (["last"], {"last": "two"})


def test_what_a_host_wrote_is_never_overwritten_or_removed(tmp_path):
    hosts = first, second, third = Hosts(tmp_path, 3)
    first.write("last", "first's")
    hosts.restart()
    second.write("last", "second's")
    first.write("last", "first's again")
    assert [c.left_out for c in hosts.restart()] == [{Why.CONTESTED: ["last"]}] * 3
    assert [host.files["last"] for host in hosts] == ["first's again", "second's", "first's"]
    (first.root / "last").unlink()
    hosts.restart()
    assert first.files == second.files == third.files == {"last": "second's"}


def test_files_from_the_start_follow_the_host_that_changes_them(tmp_path):
    at_start = {"kept": "S3", "last": "S3", "step-1/model": "S3", "old": "S3", OURS + "x": "litter"}
    hosts = first, second = Hosts(tmp_path, 2, at_start)
    second.write("last", "new")
    shutil.rmtree(second.root / "step-1")
    (second.root / "old").rename(second.root / "renamed")
    assert set(hosts.restart()[0].wanted) == {"last", "renamed"}
    assert first.files == second.files == {"kept": "S3", "last": "new", "renamed": "S3"}
    assert not (first.root / "step-1").exists()


def test_a_deletion_spares_a_different_file_of_that_name(tmp_path):
    Host("algo-2", tmp_path / "disk-1", {"last": "of an earlier job"})
    Host("algo-1", tmp_path / "disk-0", {"last": "other"})
    hosts = first, second = Hosts(tmp_path, 2)
    (first.root / "last").unlink()
    hosts.restart()
    assert second.files == {"last": "of an earlier job"}


def test_an_unfinished_file_is_left_out_until_it_is_written_again(tmp_path):
    hosts = first, second = Hosts(tmp_path, 2)
    first.write("last", "whole")
    hosts.restart()
    first.write("last", "ha")
    first.unfinished = {"last"}
    for _ in range(2):
        assert hosts.restart()[1].left_out == {Why.UNFINISHED: ["last"]}
        assert second.files == {"last": "whole"}
    first.write("last", "whole again")
    hosts.restart()
    assert second.files == {"last": "whole again"}


def test_only_regular_files_travel_and_none_through_a_link(tmp_path):
    hosts = first, second = Hosts(tmp_path, 2, {"kept": ""})
    outside = Host("outside", tmp_path / "outside", {"secret": "secret"})
    (first.root / "link").symlink_to(outside.root / "secret")
    (first.root / "folder-link").symlink_to(outside.root)
    os.mkfifo(first.root / "fifo")
    first.write("compile-cache/archive", "x")
    first.write("latest/secret", "overwritten")
    (second.root / "latest").symlink_to(outside.root)
    first.write("name", "a file")
    (second.root / "name").mkdir()
    left_out = hosts.restart()[1].left_out
    assert sorted(left_out[Why.SPECIAL]) == ["fifo", "folder-link", "latest", "link"]
    assert sorted(left_out[Why.BLOCKED]) == ["latest/secret", "name"]
    assert sorted(os.listdir(second.root)) == ["kept", "latest", "name"]
    assert outside.files == {"secret": "secret"}


def test_a_file_may_become_a_folder_and_back(tmp_path, drafts):
    hosts = first, second = Hosts(tmp_path, 2)
    for name in ("last", "last/shard", "last", "last/a/b", "last/c/d"):
        shutil.rmtree(first.root, ignore_errors=True)
        first.write(name, name)
        hosts.restart()
        assert second.files == {name: name}


@pytest.mark.parametrize(
    ("roots", "copying"), [((0, 0, 0), []), ((0, 1, 1), [0, 1]), ((0, 0, 1), [0, 2])]
)
def test_one_host_acts_for_all_that_have_the_same_folder(tmp_path, roots, copying):
    hosts = Hosts(tmp_path, 3, roots=roots)
    for host in hosts:
        host.write(host.name, "x")
    results = hosts.restart()
    assert [number for number, changes in enumerate(results) if changes] == copying
    assert not any(changes.left_out for changes in results if changes)
    for host in hosts:
        assert sorted(os.listdir(host.root)) == ["algo-1", "algo-2", "algo-3"]


def test_no_folder_is_made_for_nothing(tmp_path):
    assert [changes.wanted for changes in Hosts(tmp_path, 2).restart()] == [{}, {}]
    assert os.listdir(tmp_path) == []


def test_a_list_may_be_larger_than_any_message(tmp_path, monkeypatch):
    monkeypatch.setattr(link, "CHUNK_SIZE", 1000)
    monkeypatch.setattr(intake, "_MOST_NAMELESS", 5)
    hosts = Hosts(tmp_path, 3)
    for number in range(300):
        hosts[1].write(f"{number % 7}/{number}", str(number))
    descriptors = len(os.listdir("/proc/self/fd"))
    hosts.restart()
    assert hosts[0].files == hosts[1].files == hosts[2].files
    assert len(os.listdir("/proc/self/fd")) == descriptors


def test_a_failed_round_changes_nothing_and_the_next_makes_up_for_it(tmp_path, drafts):
    hosts = first, second, third = Hosts(tmp_path, 3, {"old": "S3"})
    first.write("model", "x")
    (first.root / "old").unlink()
    third.write("shard", "x")
    results = hosts.restart(meanwhile=lambda: third.write("shard", "still growing"))
    assert {str(r) for r in results} == {"On algo-3: 'shard' has changed since the attempt ended"}
    assert second.files == {"old": "S3"}
    hosts.restart()
    assert first.files == second.files == third.files == {"model": "x", "shard": "still growing"}


def test_a_file_that_appears_meanwhile_is_kept(tmp_path, drafts):
    hosts = first, second = Hosts(tmp_path, 2)
    first.write("last", "first's")
    results = hosts.restart(meanwhile=lambda: second.write("last", "late"))
    assert "On algo-2: 'last' has changed" in str(results[0])
    assert second.files == {"last": "late"}


def offering(entry, *pieces):
    """A host that lists `entry`, and sends `pieces` for it."""

    def play(leader):
        leader.send(Next())
        leader.expect(Next)
        leader.send(Role(True))
        leader.send_list([entry])
        leader.expect(Role)
        list(leader.receive_list(Entry))
        leader.send_list([])
        leader.expect(Offer)
        list(leader.receive_list(Want))
        for piece in pieces:
            leader.send(piece)

    return play


MODEL = Entry("algo-3", "model", Kind.WHOLE, 4)
DIGEST = Digest(hashlib.sha256(b"good").hexdigest())
ESCAPES = ["../out", "/out", "a/../../out", "a//b", "", "a\0", "\ud800", "compile-cache/x", OURS]


@pytest.mark.parametrize(
    ("stand_in", "why"),
    [
        *((offering(Entry("algo-3", name, Kind.WHOLE)), "out of bounds") for name in ESCAPES),
        (offering(Entry("algo-1", "model", Kind.WHOLE)), "no sense"),
        (offering(Entry("algo-3", "model", Kind.WHOLE, size=-1)), "no sense"),
        (offering(Entry("algo-3", "model", Kind.WHOLE, permissions=0o4777)), "no sense"),
        (offering(Entry("algo-3", "model", Kind.WHOLE, size=2**62)), "do not fit on algo-1"),
        (offering(MODEL, File("other")), "no sense"),
        (offering(MODEL, File("model"), b"evil", DIGEST), "'model' was damaged"),
        (offering(MODEL, File("model"), b"go", DIGEST), "'model' was damaged"),
        (offering(MODEL, File("model"), b"good and more"), "more than it had asked for"),
        (offering(MODEL, File("model"), b"go"), "The link to algo-3 has broken"),
        (lambda leader: leader.send_frame(b"\xff" * 9), "no sense"),
        (lambda leader: leader.send_frame(b"\0\0\0\2\0[]"), "no sense"),
    ],
)
def test_bad_input_from_a_peer_ends_the_round_and_leaves_nothing(tmp_path, drafts, stand_in, why):
    hosts = Hosts(tmp_path, 3, {"model": "S3"})
    *results, _ = hosts.restart(stand_in)
    assert all(isinstance(result, CannotShare) for result in results)
    assert why in str(results[0])
    assert [host.files for host in hosts] == [{"model": "S3"}] * 3
    assert sorted(os.listdir(tmp_path)) == ["disk-0", "disk-1", "disk-2"]


def test_a_peer_gets_no_file_that_was_not_listed(tmp_path):
    def greedy(leader):
        leader.send(Next())
        leader.expect(Next)
        leader.send(Role(True))
        leader.send_list([])
        leader.expect(Role)
        list(leader.receive_list(Entry))
        leader.send_list(map(Want, ("../secret", "from-S3", "half")))
        got.append(leader.receive())

    got, hosts = [], Hosts(tmp_path, 2, {"from-S3": "x"})
    (tmp_path / "secret").write_text("secret")
    hosts[0].write("half", "x")
    hosts[0].unfinished = {"half"}
    hosts.restart(greedy)
    assert got == [Offer()]


@pytest.mark.parametrize("seed", range(25))
def test_each_host_ends_up_with_what_the_bucket_holds(tmp_path, seed):
    """As long as each name has one writer. The bucket takes every write and deletion."""
    dice = random.Random(seed)
    names = [f"{folder}{name}" for folder in ("", "a/", "a/b/", "c/") for name in "xyz"]
    bucket = dict.fromkeys(dice.sample(names, 4), "S3")
    hosts = Hosts(tmp_path, dice.randint(2, 4), bucket)
    writers = {name: dice.choice(hosts) for name in names}
    for _ in range(4):
        for name in dice.choices(names, k=6):
            host, other = writers[name], dice.choice(names)
            if name not in bucket or dice.random() < 0.4:
                bucket[name] = str(dice.randrange(10, 99))
                host.write(name, bucket[name], mtime=dice.choice((None, 7)))
            elif writers[other] is host and (host.root / other).parent.exists():
                (host.root / name).rename(host.root / other)
                host.touched.add(other)
                bucket[other] = bucket.pop(name)
            else:
                (host.root / name).unlink()
                del bucket[name]
        assert not any(isinstance(result, Exception) for result in hosts.restart())
        assert [host.files for host in hosts] == [bucket] * len(hosts)
