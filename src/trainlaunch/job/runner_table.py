"""The runners that a job can ask for, and what each can do. Nothing else tests a runner's name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Runner:
    name: str
    # These are modules in `runners`. The first has `plan(request)`. The second is optional, and has
    # `survey(job)` and `hooks(plan)`.
    planner: str
    hooks: str = ""
    # It starts one process group over all hosts. Otherwise it starts one process on each.
    is_distributed: bool = True
    # Its ranks can use NeuronCores: it sets the runtime up, or leaves that to the script.
    drives_neuron: bool = False
    # Its ranks reach every kind of device through XLA.
    drives_xla: bool = False
    # This runner takes its place where there are NeuronCores.
    on_neuron: str = ""
    # Each host counts its own ranks, so hosts of different types may have different numbers.
    counts_by_host: bool = False
    # Its ranks may spin in a collective that no recorder shows.
    waits_in_mpi: bool = False
    # This says why its ranks cannot come from the fork server, and is empty if they can.
    starts_cold: str = "warm_start works only under the torchrun runner"
    # A rank's variables are known before its launch, so it can be made ready for a restart.
    gets_ready: bool = False
    # The SDK's estimators ask for it with this `distribution`.
    distribution: str = ""


_TORCH_DISTRIBUTED = '{"torch_distributed": {"enabled": True}}'
_ROWS = (
    Runner("process", "process", is_distributed=False, drives_neuron=True, gets_ready=True),
    Runner(
        "torchrun",
        "torchrun",
        on_neuron="neuron",
        counts_by_host=True,
        starts_cold="",
        gets_ready=True,
        distribution=_TORCH_DISTRIBUTED,
    ),
    Runner(
        "neuron",
        "neuron",
        drives_neuron=True,
        counts_by_host=True,
        starts_cold="torch-neuronx reads each rank's variables as it is imported",
        gets_ready=True,
        distribution=_TORCH_DISTRIBUTED,
    ),
    Runner(
        "mpi",
        "mpi.planner",
        "mpi.hooks",
        waits_in_mpi=True,
        distribution='{"mpi": {"enabled": True}}',
    ),
    Runner(
        "smddp",
        "mpi.smddp",
        "mpi.hooks",
        waits_in_mpi=True,
        distribution='{"smdistributed": {"dataparallel": {"enabled": True}}}',
    ),
    Runner(
        "xla",
        "xla.planner",
        drives_neuron=True,
        drives_xla=True,
        starts_cold="torch_xla reads each rank's variables as it is imported",
    ),
)
RUNNERS = {runner.name: runner for runner in _ROWS}
DEFAULT_RUNNER = _ROWS[0]

# The SDK's switches, in their order of precedence.
SWITCHES = (
    ("mpi_enabled", "mpi"),
    ("pytorch_ddp_enabled", "smddp"),
    ("torch_distributed_enabled", "torchrun"),
    ("distributed_dataparallel_enabled", "smddp"),
    ("pytorch_xla_multi_worker_enabled", "xla"),
)
