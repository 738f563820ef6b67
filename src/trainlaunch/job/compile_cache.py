"""Chooses where Inductor, Triton and the Neuron compiler keep their caches for a later job."""

from dataclasses import dataclass
from pathlib import Path

from trainlaunch.job.job import Job
from trainlaunch.job.paths import WARM_POOL

CACHE_FOLDER = "compile-cache"
# These hold native TorchNeuron's compiled and lowered graphs. It keeps its locks elsewhere.
TORCH_NEURON_CACHES = {
    "TORCH_NEURONX_NEFF_CACHE_DIR": "neuron-neff",
    "TORCH_NEURONX_HLO_CACHE_DIR": "neuron-hlo",
}


@dataclass(frozen=True)
class Cache:
    # The compilers write here. They record absolute paths, so this folder is the same in every job.
    folder: Path
    why: str
    # The folder or S3 prefix that holds one archive of `folder` for each host.
    store: str | None = None


def find_cache(job: Job) -> Cache | None:
    wanted = job.settings.compile_cache
    # Inductor builds for this CPU and this torch, but not all of its cache keys include them.
    build = f"{job.instance_type}-torch-{job.torch_version or 'none'}"
    if wanted == "none":
        return None
    if wanted == "auto":
        pool = job.environ.get(WARM_POOL)
        return (
            Cache(Path(pool, CACHE_FOLDER, build).absolute(), "the warm pool keeps it")
            if pool
            else None
        )
    store = job.paths.checkpoints / CACHE_FOLDER if wanted == "checkpoints" else wanted
    return Cache(job.paths.base / CACHE_FOLDER, f"compile_cache is {wanted}", f"{store}/{build}")


def cache_variables(job: Job, cache: Cache) -> dict[str, str]:
    variables = {"TORCHINDUCTOR_CACHE_DIR": str(cache.folder / "inductor")}
    # A user who has set either of these has chosen a place for Triton's kernels as well.
    if not {"TORCHINDUCTOR_CACHE_DIR", "TRITON_HOME"} & job.environ.keys():
        variables["TRITON_CACHE_DIR"] = str(cache.folder / "triton")
    if job.devices.neuron_cores:
        # Both stacks get their variables, since the job's requirements may yet install either. The
        # XLA stack can share an S3 cache among hosts by itself. The native stack knows only
        # folders.
        wanted = job.settings.compile_cache
        home = wanted if wanted.startswith("s3://") else cache.folder
        variables["NEURON_COMPILE_CACHE_URL"] = f"{home}/neuron"
        variables |= {name: str(cache.folder / own) for name, own in TORCH_NEURON_CACHES.items()}
    return variables
