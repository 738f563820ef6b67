"""Stand-in GPUs: a `libnvidia-ml.so.1` for the real pynvml, whose answers a test can change.

gpus = StandInGpus(tmp_path / "driver", COMPUTING, IDLE)
job = cluster.start(script, env=gpus.environ)
gpus.set(1, COMPUTING, clock=600, reasons=HW_THERMAL)
"""

import subprocess
import tempfile
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from harness import needs

# NVML's return codes, and two of our own for a call that never returns.
SUCCESS, NOT_SUPPORTED, NO_PERMISSION, DRIVER_NOT_LOADED = 0, 3, 4, 9
LOST, RESET_REQUIRED, UNKNOWN = 15, 16, 999
HANG, CRASH = -1, -2
# NVML's reasons for a low clock.
GPU_IDLE, APPLICATION_CLOCKS, POWER_CAP, HW_SLOWDOWN = 0x1, 0x2, 0x4, 0x8
SW_THERMAL, HW_THERMAL, POWER_BRAKE = 0x20, 0x40, 0x80
_CALLS = ("handle", "uuid", "utilization", "memory", "clock", "reasons")


@dataclass(frozen=True)
class GpuFigures:
    """In nvidia-smi's units: percent, MiB and MHz."""

    utilization: int
    traffic: int
    used: int
    clock: int
    reasons: int = 0
    total: int = 81559
    reserved: int = 479
    # A return code for any of `_CALLS`.
    errors: dict[str, int] = field(default_factory=dict)

    def line(self):
        assert set(self.errors) <= set(_CALLS)
        memory = (mebibytes << 20 for mebibytes in (self.used, self.reserved, self.total))
        errors = (self.errors.get(call, SUCCESS) for call in _CALLS)
        numbers = (self.utilization, self.traffic, *memory, self.clock, self.reasons, *errors)
        return " ".join(map(str, numbers))


# An H100 80GB HBM3 on driver 590.48.01. The figures are from the captures of
# https://github.com/utkuozdemir/nvidia_gpu_exporter, by Utku Özdemir and its contributors.
IDLE = GpuFigures(utilization=0, traffic=0, used=0, clock=345, reasons=GPU_IDLE)
COMPUTING = GpuFigures(utilization=100, traffic=11, used=19818, clock=1980)
MIG = GpuFigures(0, 0, used=11125, clock=1980, errors={"utilization": NOT_SUPPORTED})
# This one is not a capture. A kernel that waits in NCCL runs, and moves no memory.
WAITING = replace(COMPUTING, traffic=0)


class StandInGpus:
    """A process that has `environ` sees these GPUs. The UUID of GPU n starts with `GPU-an`.

    An old driver has only the first call for memory, and only the old name of that for reasons.
    """

    def __init__(self, folder, *gpus, old_driver=False):
        assert len(gpus) <= 16
        self.environ = {"LD_LIBRARY_PATH": str(folder)}
        self._folder = folder
        self._gpus = list(gpus)
        self._driver = SUCCESS
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "libnvidia-ml.so.1").write_bytes(_library(old_driver))
        (folder / "readings").touch()
        self._write()

    def set(self, index, figures=None, **changes):
        """Give a GPU other figures, or change some. The next reading has them."""
        self._gpus[index] = replace(figures or self._gpus[index], **changes)
        self._write()

    def set_driver(self, code):
        """Set what starting NVML and counting the GPUs return."""
        self._driver = code
        self._write()

    @property
    def readings(self):
        """How many have taken their figures so far. A host's count of its GPUs is one."""
        return (self._folder / "readings").stat().st_size

    @property
    def has_hung(self):
        return (self._folder / "hung").exists()

    def _write(self):
        lines = (f"{self._driver} {len(self._gpus)}", *(gpu.line() for gpu in self._gpus))
        (self._folder / "next").write_text("\n".join(lines))
        (self._folder / "next").replace(self._folder / "answers")


@cache
def _library(old_driver):
    needs.programs("gcc")
    source = Path(__file__).with_name("nvml.c")
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "library")
        options = ["-shared", "-fPIC", *["-DOLD_DRIVER"] * old_driver]
        subprocess.run(["gcc", *options, source, "-o", built, "-ldl"], check=True)
        return built.read_bytes()
