"""Seeded histories of a training job, on separate disks and on one folder that all hosts share.

SHARING_SEEDS=1000:4000 runs another range of seeds.
"""

import os
import random
import re
import shutil
from contextlib import suppress
from itertools import islice

import pytest
from harness.disks import Disk, SeparateDisks, tick

from trainlaunch.restart.checkpoints.catalog import CannotShare

SEEDS = range(*map(int, os.environ.get("SHARING_SEEDS", "0:25").split(":")))
MARKERS = ".sagemaker-uploading", ".sagemaker-uploaded"


def number(path):
    return int(re.search(r"step-(\d+)", str(path))[1])


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


class Script:
    """A way to save. It yields actions: a host's number, and what that host does to a Disk."""

    def __init__(self, dice, hosts):
        self.dice, self.hosts = dice, hosts
        self.layout = dice.choice(("file", "folder", "sharded", "sharded"))
        self.main = dice.randrange(hosts)
        self.base = dice.choice(("", "run/"))
        self.keep = dice.choice((None, 1, 2, 3))
        self.link = dice.choice((None, "relative", "absolute"))
        self.renames, self.hard_link, self.logs, self.tidies, self.each_rotates, self.archives = (
            dice.random() < 0.4 for _ in range(6)
        )

    def attempt(self, shared):
        def saved():
            return sorted(map(number, (shared.root / self.base).glob("step-*")))

        step = max(saved(), default=self.dice.choice((0, 7)))
        if step in saved() and self.layout != "file":
            last = f"{self.base}step-{step}"
            if not (shared.root / last / "done").exists():
                step -= 1
                if self.tidies:
                    yield self.main, lambda disk: remove(disk.root / last)
        while True:
            step += 1
            yield from self.save(f"step-{step}", f"{step} {self.dice.random()}")
            for old in saved()[: -self.keep] if self.keep else ():
                yield from self.rotate(f"{self.base}step-{old}")

    def save(self, name, text):
        base, main = self.base, self.main
        final = base + name
        draft = f"{base}tmp-{name}" if self.renames and self.layout != "sharded" else final
        if self.layout == "file":
            yield main, lambda disk: disk.write(draft, text[:3])
            yield main, lambda disk: disk.write(draft, text).chmod(0o640)
        else:
            writers = range(self.hosts) if self.layout == "sharded" else [main]
            for host in writers:
                yield host, lambda disk: (disk.root / draft).mkdir(parents=True, exist_ok=True)
            for host in self.dice.sample(writers, len(writers)):
                yield host, lambda disk, host=host: disk.write(f"{draft}/shard-{host}", text)
            yield main, lambda disk: disk.write(f"{draft}/done", "")
        if draft != final:
            yield main, lambda disk: (disk.root / draft).rename(disk.root / final)
        if self.link:
            yield main, lambda disk: (disk.root / base / "latest").unlink(missing_ok=True)
            yield (
                main,
                lambda disk: (disk.root / base / "latest").symlink_to(
                    disk.root / final if self.link == "absolute" else name
                ),
            )
        if self.hard_link and self.layout == "file":
            yield main, lambda disk: (disk.root / base / "last").unlink(missing_ok=True)
            yield main, lambda disk: os.link(disk.root / final, disk.root / base / "last")
        yield main, lambda disk: disk.write(f"{base}latest.txt", name)
        for host in range(self.hosts) if self.logs else ():
            yield host, lambda disk, host=host: disk.write(f"logs/{host}.log", text)

    def rotate(self, name):
        if self.archives and self.layout != "sharded":
            archived = name.replace("step", "old")
            yield self.main, lambda disk: (disk.root / name).rename(disk.root / archived)
            return
        # One action, as a crash in mid-deletion would make the old folder the newest anywhere.
        hosts = range(self.hosts) if self.each_rotates else [self.main]
        yield hosts, lambda disk: remove(disk.root / name)


def sync(dice, disk):
    """SageMaker puts a marker beside a file, or takes one away."""
    if files := sorted(disk.files):
        path = disk.root / dice.choice(files)
        if path.name.endswith(MARKERS):
            path.unlink()
        else:
            path.with_name(path.name + dice.choice(MARKERS)).touch()


def picks(folder):
    """For each usual way to pick the newest checkpoint, the answers that tie for first."""

    def best(pattern, key):
        paths = [path for path in folder.glob(pattern) if not path.name.endswith(MARKERS)]
        top = max(map(key, paths), default=None)
        return {number(path) for path in paths if key(path) == top}

    found = {
        (pattern, key.__name__): best(pattern, key)
        for pattern in ("step-*", "step-*/shard-*", "step-*/done")
        for key in (number, os.path.getmtime, os.path.getctime)
    }
    link, text = folder / "latest", folder / "latest.txt"
    found["link"] = {link.exists() and os.path.relpath(link.resolve(), folder)}
    found["text"] = {text.exists() and text.read_text()}
    return found


def check(script, shared, disks):
    expected = picks(shared.root / script.base)
    seen = [picks(disk.root / script.base) for disk in disks]
    for way, answers in expected.items():
        assert all(it[way] == seen[0][way] for it in seen), way
        assert seen[0][way] <= answers, way
        assert bool(seen[0][way]) == bool(answers), way
    wanted = shared.files
    for disk in disks:
        files = {name: text for name, text in disk.files.items() if not name.endswith(MARKERS)}
        assert wanted.items() <= files.items()
        for name in wanted:
            assert (disk.root / name).stat().st_mode == (shared.root / name).stat().st_mode
        for name in files.keys() - wanted.keys():
            assert script.layout == "sharded"
            assert "/shard-" in name


def play(seed, folder):
    """Return False if the hosts refused to restart."""
    dice = random.Random(seed)
    script = Script(dice, dice.randint(2, 4))
    shared, has_markers = Disk("all", folder / "shared"), dice.random() < 0.6
    for _, action in islice(script.attempt(shared), dice.choice((0, 0, 30))):
        action(shared)
        tick()
    # S3 has only regular files, and they get new times on each host.
    in_s3 = {n: text for n, text in shared.files.items() if not (shared.root / n).is_symlink()}
    shutil.rmtree(shared.root, ignore_errors=True)

    def download(disks):
        for name in sorted(in_s3, key=lambda name: (number(f"{name} step-0"), name)):
            for disk in (shared, *disks):
                disk.write(name, in_s3[name])

    disks = SeparateDisks(folder, script.hosts, download)
    for _ in range(dice.randint(1, 5)):
        for hosts, action in islice(script.attempt(shared), dice.choice((1, 5, 15, 40))):
            for disk in (shared, *(disks[n] for n in ([hosts] if type(hosts) is int else hosts))):
                action(disk)
                tick()
            if has_markers and dice.random() < 0.5:
                with suppress(OSError):
                    sync(dice, dice.choice(disks))
        try:
            disks.restart()
        except CannotShare:
            # Only an unfinished checkpoint that one host has deleted may prevent a restart.
            if not (script.tidies and script.layout == "sharded"):
                raise
            return False
        check(script, shared, disks)
    return True


def test_every_host_picks_the_checkpoint_that_a_shared_folder_gives(tmp_path):
    refused = []
    for seed in SEEDS:
        try:
            refused += [] if play(seed, tmp_path / "job") else [seed]
        except (AssertionError, CannotShare, OSError) as error:
            pytest.fail(f"Seed {seed}: {error!r}")
        shutil.rmtree(tmp_path / "job")
    assert len(refused) <= len(SEEDS) / 10
