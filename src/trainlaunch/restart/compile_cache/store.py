"""Keeps a host's compile cache as one archive, in the checkpoint folder or in S3.

SageMaker syncs every host's writes and deletions in the checkpoint folder to one S3 prefix. So
compilers never work there, each host writes only the archive with its name, and nothing is deleted.
"""

import logging
import os
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO, TYPE_CHECKING

from trainlaunch.folders import Snapshot
from trainlaunch.job.job import Job
from trainlaunch.job.text import readable_size
from trainlaunch.restart.compile_cache.files import list_files, remove_unfinished

if TYPE_CHECKING:
    from trainlaunch.source.s3 import Bucket

log = logging.getLogger("trainlaunch")


class Store:
    """Moves the cache between `folder`, where compilers work, and its archive under `place`."""

    def __init__(self, job: Job, folder: Path, place: str, scratch: Path) -> None:
        self._job = job
        self._folder = folder
        self._place = place
        self._scratch = scratch
        self._in_s3 = place.startswith("s3://")
        self._saved: Snapshot = {}
        self._seen: Snapshot = {}
        self._warned: set[str] = set()

    def restore(self) -> None:
        # A host that is new to the job does better with the first host's cache than with none.
        for host in dict.fromkeys((self._job.host, self._job.peers[0])):
            if self._restore(f"{self._place}/{host}.zip"):
                break
        remove_unfinished(self._folder)
        self._saved = list_files(self._folder)

    def save_if_settled(self) -> None:
        """Save if nothing has changed since the last call, as compilers are then likely done."""
        before, self._seen = self._seen, list_files(self._folder)
        if before == self._seen:
            self.save()

    def save(self) -> None:
        files = list_files(self._folder)
        url = f"{self._place}/{self._job.host}.zip"
        # The script, or the rollback after a trial run, may have emptied the checkpoint folder.
        saved = self._saved if self._in_s3 or os.path.exists(url) else {}
        # Only sizes are compared, because Inductor rewrites some files unchanged in every job.
        if _sizes(files).items() <= _sizes(saved).items():
            return
        with self._warning("store", url), TemporaryFile(dir=self._scratch) as file:
            with zipfile.ZipFile(
                file, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False
            ) as archive:
                for name in files:
                    with suppress(FileNotFoundError):
                        archive.write(self._folder / name, name)
            size = file.tell()
            self._put(file, url)
            self._saved = files
            log.info("Stored the compile cache as %s (%s).", url, readable_size(size))

    def _restore(self, url: str) -> bool:
        with self._warning("read", url), TemporaryFile(dir=self._scratch) as file:
            if not self._get(url, file):
                return False
            # It is unpacked to one side, so that a damaged archive leaves nothing behind.
            with TemporaryDirectory(dir=self._folder) as draft, zipfile.ZipFile(file) as archive:
                archive.extractall(draft)
                # The files move one by one, as the image or a mount may have put others there.
                for name in list_files(Path(draft)):
                    (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
                    Path(draft, name).replace(self._folder / name)
            log.info("Restored the compile cache from %s.", url)
            return True
        return False

    def _get(self, url: str, file: IO[bytes]) -> bool:
        """Copy an archive into `file`, and say whether there was one."""
        if self._in_s3:
            bucket, key = self._locate(url)
            return bucket.download_if_present(key, file)
        with suppress(FileNotFoundError), open(url, "rb") as stored:
            shutil.copyfileobj(stored, file)
            return True
        return False

    def _put(self, file: IO[bytes], url: str) -> None:
        if self._in_s3:
            bucket, key = self._locate(url)
            bucket.upload(key, file)
            return
        os.makedirs(self._place, exist_ok=True)
        draft = Path(f"{url}.part")
        try:
            file.seek(0)
            with draft.open("wb") as stored:
                shutil.copyfileobj(file, stored)
            draft.replace(url)
        finally:
            draft.unlink(missing_ok=True)

    def _locate(self, url: str) -> tuple["Bucket", str]:
        from trainlaunch.source.s3 import Bucket

        # `split_s3_url` would strip a slash from the start of the key, which a cache's may have.
        name, _, key = url.removeprefix("s3://").partition("/")
        return Bucket(name, self._job.region, self._job.environ.get("S3_ENDPOINT_URL")), key

    @contextmanager
    def _warning(self, verb: str, url: str) -> Iterator[None]:
        """Turn any error into a warning, which is logged only once for each verb."""
        try:
            yield
        except Exception as error:
            rights = " Its role needs s3:GetObject, s3:PutObject and s3:ListBucket there."
            advice = rights if self._in_s3 and not isinstance(error, zipfile.BadZipFile) else ""
            what = " ".join(str(error).split()).rstrip(".")
            if verb not in self._warned:
                self._warned.add(verb)
                log.warning(
                    "Cannot %s the compile cache %s: %s. The job goes on.%s",
                    verb,
                    url,
                    what,
                    advice,
                )


def _sizes(files: Snapshot) -> dict[str, int]:
    return {name: size for name, (size, _) in files.items()}
