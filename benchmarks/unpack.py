"""Time and peak memory of unpacking a code archive: python benchmarks/unpack.py [FOLDER]"""

import io
import json
import random
import statistics
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

COUNTS = (10_000, 100_000)
RUNS = 3
# VmHWM starts afresh at exec; ru_maxrss would include this process's own memory.
MEASURE = """
import json, re, sys, time
from pathlib import Path
from trainlaunch.source.fetch import fetch_code

start = time.perf_counter()
fetch_code(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[2]), region=None, endpoint_url=None)
seconds = time.perf_counter() - start
peak = re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]
print(json.dumps([seconds, int(peak) / 1024]))
"""


def pack(path: Path, count: int) -> None:
    chance = random.Random(0)
    files = ((f"pkg{n // 100}/m{n}.py", chance.randbytes(512).hex().encode()) for n in range(count))
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in files:
                archive.writestr(name, content)
        return
    with tarfile.open(path, "w:gz", compresslevel=1) as tar:
        for name, content in files:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))


def measure(archive: Path) -> list[float]:
    with tempfile.TemporaryDirectory(dir=archive.parent) as code:
        return json.loads(subprocess.check_output([sys.executable, "-c", MEASURE, archive, code]))


def main() -> None:
    print("| Format | Files | Seconds | Peak memory, MiB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as folder:
        for suffix in (".tar.gz", ".zip"):
            for count in COUNTS:
                archive = Path(folder, f"code{suffix}")
                pack(archive, count)
                runs = [measure(archive) for _ in range(RUNS)]
                seconds, memory = map(statistics.median, zip(*runs, strict=True))
                print(f"| `{suffix}` | {count:,} | {seconds:.1f} | {memory:.0f} |", flush=True)


if __name__ == "__main__":
    main()
