"""Keeps a host's compile cache as one archive, in the checkpoint folder or in S3.

All hosts share one prefix, to which the platform syncs writes and deletions alike. So compilers
never work there, each host writes only the archive of its own name, and nothing is deleted.
"""

import logging
import os
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO

from trainlaunch.job.job import Job
from trainlaunch.job.text import readable_size
from trainlaunch.restart.compile_cache.files import Listing, list_files, remove_unfinished

log = logging.getLogger("trainlaunch")


class Store:
    def __init__(self, job: Job, folder: Path, place: str, scratch: Path) -> None:
        self._job = job
        self._folder = folder
        self._place = place
        self._scratch = scratch
        self._in_s3 = place.startswith("s3://")
        self._saved: Listing = {}
        self._seen: Listing = {}
        self._warned: set[str] = set()

    def restore(self) -> None:
        # A host that is new to the job does better with the first host's cache than with none.
        for host in dict.fromkeys((self._job.host, self._job.peers[0])):
            if self._restore(f"{self._place}/{host}.zip"):
                break
        remove_unfinished(self._folder)
        self._saved = list_files(self._folder)

    def save_if_settled(self) -> None:
        """Save once nothing has changed since the last call, when compilers are likely done."""
        before, self._seen = self._seen, list_files(self._folder)
        if before == self._seen:
            self.save()

    def save(self) -> None:
        files = list_files(self._folder)
        url = f"{self._place}/{self._job.host}.zip"
        # A script, or the clearing up after a trial run, may have emptied the checkpoint folder.
        saved = self._saved if self._in_s3 or os.path.exists(url) else {}
        # Inductor writes some of its files afresh in every job. That alone is no news.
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
            # An archive that turns out damaged leaves nothing behind.
            with TemporaryDirectory(dir=self._folder) as draft, zipfile.ZipFile(file) as archive:
                archive.extractall(draft)
                # File by file, as the image or a mount may have put others in the folder.
                for name in list_files(Path(draft)):
                    (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
                    Path(draft, name).replace(self._folder / name)
            log.info("Restored the compile cache from %s.", url)
            return True
        return False

    def _get(self, url: str, file: IO[bytes]) -> bool:
        if self._in_s3:
            return self._transfer(url, file, upload=False)
        with suppress(FileNotFoundError), open(url, "rb") as stored:
            shutil.copyfileobj(stored, file)
            return True
        return False

    def _put(self, file: IO[bytes], url: str) -> None:
        if self._in_s3:
            self._transfer(url, file, upload=True)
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

    def _transfer(self, url: str, file: IO[bytes], upload: bool) -> bool:
        from boto3.s3.transfer import TransferConfig

        from trainlaunch.source import aws

        s3 = aws.client("s3", self._job.region, self._job.environ.get("S3_ENDPOINT_URL"))
        # Not `split_s3_url`: a stored cache's key may begin with a slash.
        bucket, _, key = url.removeprefix("s3://").partition("/")
        config = TransferConfig(use_threads=False)  # They would keep a stopped job from exiting.

        def attempt() -> None:
            file.seek(0)
            if upload:
                # boto3 closes the file that it is given.
                with open(file.fileno(), "rb", closefd=False) as twin:
                    twin.seek(0)
                    s3.upload_fileobj(twin, bucket, key, Config=config)
            else:
                s3.download_fileobj(bucket, key, file, Config=config)

        try:
            aws.with_retries(f"reach {url}", attempt)
        except aws.ERRORS as error:
            if upload or aws.error_code(error) not in ("404", "NoSuchKey"):
                raise
            return False
        return True

    @contextmanager
    def _warning(self, verb: str, url: str) -> Iterator[None]:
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


def _sizes(files: Listing) -> dict[str, int]:
    return {name: size for name, (size, _) in files.items()}
