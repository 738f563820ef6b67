import gzip
import io
import os
import random
import shutil
import stat
import sys
import tarfile
import zipfile

import pytest

from trainlaunch.errors import JobError
from trainlaunch.source import extraction_filter
from trainlaunch.source.fetch import fetch_code

TAR_TYPES = {
    "file": tarfile.REGTYPE,
    "folder": tarfile.DIRTYPE,
    "link": tarfile.SYMTYPE,
    "hard": tarfile.LNKTYPE,
    "pipe": tarfile.FIFOTYPE,
}
ZIP_TYPES = {"file": stat.S_IFREG, "folder": stat.S_IFDIR, "link": stat.S_IFLNK}
FORMATS = ["tar.gz", "tar", "zip"]


def member(name, content="", kind="file", mode=0o644):
    return name, content, kind, mode


def pack(path, *members):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, content, kind, mode in members:
                info = zipfile.ZipInfo(name)
                info.external_attr = (ZIP_TYPES[kind] | mode) << 16
                archive.writestr(info, content, zipfile.ZIP_DEFLATED)
        return path
    with tarfile.open(path, "w:" + path.suffix[1:].replace("tar", "")) as archive:
        for name, content, kind, mode in members:
            info = tarfile.TarInfo(name)
            info.type, info.mode, info.mtime = TAR_TYPES[kind], mode, 10**9
            if kind == "file":
                info.size = len(content.encode())
            else:
                info.linkname = content
            archive.addfile(info, io.BytesIO(content.encode()))
    return path


def contents(folder):
    return {
        str(path.relative_to(folder)): f"-> {os.readlink(path)}"
        if path.is_symlink()
        else path.read_text()
        for path in folder.rglob("*")
        if path.is_symlink() or path.is_file()
    }


@pytest.fixture
def code(tmp_path):
    return tmp_path / "ml" / "code"


@pytest.fixture
def fetch(code):
    return lambda source: fetch_code(
        str(source), code, code.parent / "spare" / "code", region=None, endpoint_url=None
    )


@pytest.mark.parametrize("suffix", [*FORMATS, "tar.bz2", "tar.xz"])
def test_modes_links_and_names_are_kept(tmp_path, code, fetch, suffix, caplog):
    archive = pack(
        tmp_path / f"code.{suffix}",
        member("./", kind="folder"),
        member("latest", "bin/run me.sh", "link"),
        member("./bin/run me.sh", "echo", mode=0o4777),
        member("données\\é.py", "é", mode=0o400),
        member("empty/", kind="folder"),
    )
    assert fetch(archive) == code
    assert contents(code) == {
        "latest": "-> bin/run me.sh",
        "bin/run me.sh": "echo",
        "données/é.py": "é",
    }
    assert stat.S_IMODE((code / "bin/run me.sh").stat().st_mode) == 0o755
    assert stat.S_IMODE((code / "données/é.py").stat().st_mode) == 0o600
    assert sorted(os.listdir(code)) == ["bin", "données", "empty", "latest"]
    assert not caplog.records


def test_hard_links_times_and_repeated_names(tmp_path, code, fetch):
    members = [member("a", "old"), member("b", "a", "hard"), member("a", "new")]
    fetch(pack(tmp_path / "c.tar", *members, member("a", "a", "hard"), member("p", kind="pipe")))
    assert contents(code) == {"a": "new", "b": "old"}
    assert not (code / "p").exists()
    assert (code / "a").stat().st_mtime == 10**9


def test_a_link_or_a_skipped_member_changes_no_other(tmp_path, code, fetch):
    members = [member("run", "x", mode=0o755), member("twin", "run", "hard", mode=0o600)]
    fetch(pack(tmp_path / "c.tar", *members, member("p/pipe", kind="pipe"), member("p", "kept")))
    assert contents(code) == {"run": "x", "twin": "x", "p": "kept"}
    assert stat.S_IMODE((code / "run").stat().st_mode) == 0o755


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_name_that_is_a_file_and_then_a_folder_is_refused(tmp_path, fetch, suffix):
    with pytest.raises(JobError, match="'a' is both a file and a folder"):
        fetch(pack(tmp_path / f"c.{suffix}", member("a"), member("a/b/c")))


@pytest.mark.parametrize("suffix", FORMATS)
def test_the_content_decides_the_format(tmp_path, code, fetch, suffix):
    archive = pack(tmp_path / f"c.{suffix}", member("train.py", "x"))
    fetch(archive.rename(tmp_path / "sourcedir"))
    assert contents(code) == {"train.py": "x"}


def test_zip_names_in_unflagged_utf8(tmp_path, code, fetch):
    archive = pack(tmp_path / "c.zip", member("XX.py"))
    archive.write_bytes(archive.read_bytes().replace(b"XX.py", "é.py".encode()))
    fetch(archive)
    assert os.listdir(code) == ["é.py"]


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("suffix", FORMATS)
def test_nothing_is_written_or_linked_outside(tmp_path, code, fetch, suffix, caplog):
    outside = tmp_path / "outside"
    outside.mkdir()
    archive = pack(
        tmp_path / f"c.{suffix}",
        member("../../../outside/up", "1"),
        member("/absolute", "2"),
        member("door", str(outside), "link"),
        member("door/through", "3"),
        member("swap", str(outside / "swapped"), "link"),
        member("swap", "4"),
        member("here", ".", "link"),
        member("chain", "here/..", "link"),
        member("venv/python", sys.executable, "link"),
    )
    fetch(archive)
    assert not os.listdir(outside)
    assert contents(code) == {
        "outside/up": "1",
        "absolute": "2",
        "door/through": "3",
        "swap": "4",
        "here": "-> .",
    }
    assert "'venv/python'" in caplog.text


def test_a_hard_link_reaches_nothing_outside(tmp_path, code, fetch):
    (tmp_path / "private").write_text("x")
    fetch(pack(tmp_path / "c.tar", member("a", str(tmp_path / "private"), "hard")))
    assert contents(code) == {}


@pytest.mark.parametrize("suffix", [*FORMATS, "tar.xz"])
def test_damage_anywhere_gives_all_of_the_code_or_none(tmp_path, code, fetch, suffix):
    chance = random.Random(0)
    files = {f"pkg/{number}.py": chance.randbytes(300).hex() for number in range(4)}
    archive = pack(tmp_path / f"c.{suffix}", *(member(*pair) for pair in files.items()))
    whole = archive.read_bytes()
    end = len(whole.rstrip(b"\0"))
    damaged = [whole[:length] for length in {*range(0, end, 512), *range(1, end, 97), end - 1}]
    # Of a plain tar file, only the headers have a checksum.
    for at in range(0, end, 1536) if suffix == "tar" else range(0, end, 13):
        damaged.append(whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :])
    damaged.append(whole[:1536] + bytes(512) + whole[2048:])
    refused = 0
    for content in damaged:
        archive.write_bytes(content)
        try:
            fetch(archive)
        except JobError as error:
            outcome = str(error)
        else:
            assert contents(code) == files
            shutil.rmtree(code)
            continue
        assert f"The code archive {archive}" in outcome
        assert not os.listdir(code)
        refused += 1
    assert refused > len(damaged) * 0.8


def test_a_damaged_archive_leaves_the_images_files_as_they_were(tmp_path, code, fetch):
    code.mkdir(parents=True)
    (code / "train.py").write_text("old")
    archive = pack(tmp_path / "c.tar.gz", member("train.py", "new"))
    archive.write_bytes(archive.read_bytes()[:-4])
    with pytest.raises(JobError, match="is damaged"):
        fetch(archive)
    assert contents(code) == {"train.py": "old"}


@pytest.mark.parametrize(
    "content", [b"<html>Denied</html>", gzip.compress(b"not a tar file", mtime=0)]
)
def test_what_is_no_archive_but_is_named_so(tmp_path, fetch, content):
    (tmp_path / "c.tar.gz").write_bytes(content)
    with pytest.raises(JobError, match=r"c\.tar\.gz is damaged or of an unknown kind"):
        fetch(tmp_path / "c.tar.gz")


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize(
    ("limit", "message"),
    [("MAX_MEMBERS", "limit of 3 files"), ("MAX_BYTES", "limit of 3 bytes"), ("MAX_DEPTH", "deep")],
)
def test_limits(tmp_path, code, fetch, monkeypatch, suffix, limit, message):
    monkeypatch.setattr(extraction_filter, limit, 3)
    fetch(pack(tmp_path / f"fits.{suffix}", member("a/b/c", "123")))
    with pytest.raises(JobError, match=message):
        fetch(pack(tmp_path / f"c.{suffix}", member("w/x/y/z", "1234")))
    assert os.listdir(code) == ["a"]


@pytest.mark.parametrize(
    ("kind", "message"), [(tarfile.REGTYPE, "limit of 100 GiB"), (tarfile.XHDTYPE, "impossible")]
)
def test_a_vast_member_is_refused_from_its_header(tmp_path, fetch, kind, message):
    header = tarfile.TarInfo("vast")
    header.type, header.size = kind, 2**40
    (tmp_path / "c.tar").write_bytes(header.tobuf(tarfile.GNU_FORMAT) + bytes(2**25))
    with pytest.raises(JobError, match=message):
        fetch(tmp_path / "c.tar")


def test_the_submitted_code_replaces_what_the_image_left(tmp_path, code, fetch):
    (code / "lib").mkdir(parents=True)
    (code / "was_folder").mkdir()
    (tmp_path / "elsewhere").mkdir()
    (code / "was_link").symlink_to(tmp_path / "elsewhere")
    for name in ("train.py", "lib/kept.so", "was_folder/x"):
        (code / name).write_text("old")
    new = dict.fromkeys(("train.py", "lib/new.py", "was_folder", "was_link/x"), "new")
    assert fetch(pack(tmp_path / "c.tar", *(member(*pair) for pair in new.items()))) == code
    assert contents(code) == {**new, "lib/kept.so": "old"}
    assert not os.listdir(tmp_path / "elsewhere")


def test_a_linked_code_folder_is_left_alone(tmp_path, code, fetch):
    own = tmp_path / "own"
    own.mkdir()
    (own / "train.py").write_text("mine")
    code.parent.mkdir()
    code.symlink_to(own)
    assert fetch(own) == fetch(code) == fetch(f"{code}/") == code
    folder = fetch(pack(tmp_path / "c.tar", member("train.py", "submitted")))
    assert contents(folder) == {"train.py": "submitted"}
    assert contents(own) == {"train.py": "mine"}
    with pytest.raises(JobError, match="holds other files"):
        fetch(tmp_path / "c.tar")


@pytest.mark.parametrize("spelling", ["{}", "file://{}", "file://localhost{}/", " {}\r\n"])
def test_a_folder_is_copied_with_working_links(tmp_path, code, fetch, spelling):
    source = tmp_path / "my code"
    (source / "pkg").mkdir(parents=True)
    (source / "pkg/run.sh").write_text("x")
    (source / "pkg/run.sh").chmod(0o755)
    (source / "inner").symlink_to("pkg/run.sh")
    (source / "outer").symlink_to("../shared")
    assert fetch(spelling.format(source)) == code
    assert contents(code) == {
        "pkg/run.sh": "x",
        "inner": "-> pkg/run.sh",
        "outer": f"-> {tmp_path}/shared",
    }
    assert os.access(code / "inner", os.X_OK)


def test_a_read_only_folder_is_copied_as_one_that_pip_can_build_in(tmp_path, code, fetch):
    (tmp_path / "source/pkg").mkdir(parents=True)
    (tmp_path / "source/pkg").chmod(0o2555)
    fetch(tmp_path / "source")
    assert stat.S_IMODE((code / "pkg").stat().st_mode) == 0o755


def test_a_folder_around_the_code_folder_is_not_copied_into_itself(code, fetch):
    code.parent.mkdir()
    (code.parent / "train.py").write_text("x")
    assert contents(fetch(code.parent)) == {"train.py": "x"}


def test_a_single_file_by_its_escaped_url(tmp_path, code, fetch):
    (tmp_path / "my train.py").write_text("x")
    assert contents(fetch((tmp_path / "my train.py").as_uri())) == {"my train.py": "x"}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("/no/such.tar.gz", "no code at /no/such.tar.gz"),
        ("/dev/null", "device or pipe"),
        ("https://user:s3cret@localhost/c.zip", "from a https:// URL"),
    ],
)
def test_a_bad_source_is_explained(fetch, source, message):
    with pytest.raises(JobError, match=message) as error:
        fetch(source)
    assert "sagemaker_submit_directory" in str(error.value)
    assert "s3cret" not in str(error.value)
