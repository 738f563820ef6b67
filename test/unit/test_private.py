"""What we make in shared temporary space."""

import getpass
import os
import shutil
import tempfile
import zipfile
from pathlib import Path

import pytest

from trainlaunch.bundle import boot
from trainlaunch.process.scratch import make_scratch, restore_scratch
from trainlaunch.restart.compile_cache.files import link_headers
from trainlaunch.sdk.sending import local_folder
from trainlaunch.supervisor.torchrun.job import record_paths
from trainlaunch.supervisor.torchrun.result import ChannelInfo

CHANNEL = ChannelInfo("job", 1, "token")
NOBODY = 65534


@pytest.fixture(autouse=True)
def shared(tmp_path, monkeypatch):
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture(params=["link", pytest.param("folder", marks=pytest.mark.needs_root)])
def take(request, tmp_path):
    """Takes a name as another user would. Nothing may appear behind it."""
    taken = []

    def take(name):
        folder = tmp_path / "theirs" if request.param == "link" else name
        folder.mkdir()
        folder.chmod(0o777)
        name.symlink_to(folder) if request.param == "link" else os.chown(folder, NOBODY, NOBODY)
        taken.append(folder)

    yield take
    assert [(list(folder.iterdir()), mode(folder)) for folder in taken] == [([], 0o777)]


def mode(path):
    return path.stat().st_mode & 0o777


def test_the_records_folder_is_private_also_when_it_is_made_again(shared):
    paths = record_paths(CHANNEL, "")
    assert (paths.base, mode(paths.base)) == (shared / "trainlaunch-job", 0o700)
    assert record_paths(CHANNEL, "") == paths  # As for a second host on this machine.
    shutil.rmtree(shared)
    paths.make_folder(paths.kept / "records")
    assert (mode(paths.base), (paths.kept / "records").is_dir()) == (0o700, True)


def test_the_records_go_elsewhere_if_the_name_is_taken(shared, take):
    take(shared / "trainlaunch-job")
    paths = record_paths(CHANNEL, "")
    paths.make_folder(paths.kept / "records")
    assert (paths.base.parent, mode(paths.base)) == (shared, 0o700)
    assert record_paths(CHANNEL, "") == paths


def test_no_record_is_written_if_the_name_is_taken_later(take):
    paths = record_paths(CHANNEL, "")
    paths.base.rmdir()
    take(paths.base)
    with pytest.raises(PermissionError):
        paths.make_folder(paths.kept / "records")


def test_a_log_dir_has_the_users_usual_mode(tmp_path):
    paths = record_paths(CHANNEL, str(tmp_path / "logs"))
    paths.make_folder(paths.kept / "records")
    assert mode(paths.base) == mode(tmp_path / "logs")


def test_scratch_that_a_tool_has_made_again_is_closed(tmp_path):
    scratch = make_scratch(tmp_path)
    scratch.chmod(0o755)
    assert (restore_scratch(scratch), mode(scratch)) == (True, 0o700)


def test_scratch_that_is_taken_is_not_used(tmp_path, take):
    scratch = make_scratch(tmp_path)
    scratch.rmdir()
    take(scratch)
    assert not restore_scratch(scratch)


def test_no_link_to_the_compile_cache_is_put_in_anothers_folder(tmp_path, shared, take):
    take(shared / f"torchinductor_{getpass.getuser()}")
    assert link_headers(tmp_path) is None


def test_local_modes_bundle_is_for_any_user_of_the_image_and_no_other(shared):
    folder = Path(local_folder(str(shared)))
    assert (mode(folder), mode(folder.parent)) == (0o755, 0o700)


def test_a_bundle_unpacks_though_its_name_is_taken_in_every_place(shared, monkeypatch):
    zipfile.ZipFile(bundle := shared / "empty.pyz", "w").close()
    claim, foreseen = boot._claim, set()

    def claim_unless_foreseen(folder):
        if not foreseen:
            foreseen.add(Path(folder).name)
        if Path(folder).name in foreseen or Path(folder).parent != shared:
            raise PermissionError(0, "taken")
        claim(folder)

    monkeypatch.setattr(boot, "_claim", claim_unless_foreseen)
    assert mode(Path(boot._unpack(str(bundle)))) == 0o700
