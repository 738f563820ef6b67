"""The variables that every runner gives the script, each with its reason."""

import os
from collections.abc import Mapping

from trainlaunch.errors import JobError
from trainlaunch.job import settings
from trainlaunch.job.compile_cache import cache_variables, find_cache
from trainlaunch.job.job import Job
from trainlaunch.probe.recorder import SIZE_VARIABLES
from trainlaunch.runners.plan import Request, Variable

CONTRACT = "SageMaker's contract"
_MASTER_PORT = "7777"
_RANK_VARIABLES = (
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "GROUP_RANK",
    "GROUP_WORLD_SIZE",
    "ROLE_NAME",
    "ROLE_RANK",
    "ROLE_WORLD_SIZE",
    "TORCHELASTIC_USE_AGENT_STORE",
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_ERROR_FILE",
)


class Environment:
    """Collects a plan's variables, each with its reason."""

    def __init__(self, inherited: Mapping[str, str]) -> None:
        self.inherited = inherited
        self.variables: dict[str, Variable] = {}
        self.warnings: list[str] = []

    def __getitem__(self, name: str) -> str:
        return self.variables[name].value

    def set(self, name: str, value: str, why: str) -> None:
        self.variables[name] = Variable(value, why)

    def default(self, name: str, value: str, why: str) -> None:
        """Set a variable, unless the job or the image has set it."""
        if name in self.inherited:
            self.set(name, self.inherited[name], "set by the job or the image")
        else:
            self.set(name, value, why)

    def port(self, name: str, default: str, why: str) -> None:
        """Set a default as `default` does, and check that the variable holds a port."""
        self.default(name, default, why)
        try:
            port = settings.whole_number(1, 65535)(self[name])
        except ValueError as wanted:
            raise JobError(
                f"Bad value {self[name]!r} in the variable {name}. Set it to {wanted}."
            ) from None
        self.set(name, str(port), self.variables[name].why)


def script_environment(request: Request) -> Environment:
    """Plan the variables that a script gets under every runner."""
    job = request.job
    env = Environment(job.environ)
    for name, value in job.variables.items():
        env.set(name, value, CONTRACT)
    if not job.adds_defaults:
        return env
    if not job.replaces_drivers:  # The toolkit sets these two, but ModelTrainer's drivers do not.
        if job.torch_version:
            env.set("SM_DLC_TORCH_VERSION", job.torch_version, CONTRACT)
        search_path = filter(None, (str(request.code), job.environ.get("PYTHONPATH")))
        env.set("PYTHONPATH", os.pathsep.join(search_path), "the code folder leads")
    if job.replaces_shell:
        env.set("PWD", str(request.code), "as the shell did that the bundle replaces")
    env.default("PYTHONUNBUFFERED", "1", "output appears at once, and survives a crash")
    env.set("MASTER_ADDR", job.placement.address_of(job.master), "the host of rank 0")
    env.port("MASTER_PORT", _MASTER_PORT, "SageMaker's usual port")
    env.default("NCCL_DEBUG", "WARN", "NCCL explains its errors")
    for name in ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        _interface(env, name, job, job.interface)
    if job.devices.neuron_cores and len(job.peers) > 1:
        # Neuron's collectives read NCCL's variable too, so a choice made there must carry over.
        _interface(env, "CCOM_SOCKET_IFNAME", job, env["NCCL_SOCKET_IFNAME"])
    if job.machine.hostname not in (None, job.host) and not job.placement.local_run:
        why = f"NCCL tells hosts apart by name, and this one calls itself {job.machine.hostname}"
        env.default("NCCL_HOSTID", job.host, why)
    if cache := find_cache(job):
        for name, value in cache_variables(job, cache).items():
            env.default(name, value, cache.why)
    return env


def distributed_environment(request: Request) -> Environment:
    """Plan the variables for ranks that we start, which include the recorder's and EFA's."""
    env = script_environment(request)
    if request.job.settings.probe:
        keep_recorder(env)
    if len(request.job.peers) > 1 and request.job.devices.efa and request.job.adds_defaults:
        _efa(env, request.job)
    return env


def keep_recorder(env: Environment) -> None:
    """Switch torch's flight recorder on, unless the user has set its size."""
    if not any(name in env.inherited for name in SIZE_VARIABLES):
        env.set(SIZE_VARIABLES[0], "2000", "hangs are read from the recorder")


def stale_rank_variables(job: Job) -> tuple[str, ...]:
    """List the rank variables that the container has inherited, and that would mislead a rank."""
    return tuple(
        name
        for name in job.environ
        if name in _RANK_VARIABLES or name.startswith("OMPI_COMM_WORLD_")
    )


def _interface(env: Environment, name: str, job: Job, default: str) -> None:
    """Set a variable that names network interfaces, and replace a choice that matches none."""
    env.default(name, default, "the job's network interface")
    wanted = env[name]
    # NCCL reads the names as prefixes, unless the list starts with "=". A list that starts with "^"
    # names interfaces to avoid.
    exact = name.startswith("GLOO") or wanted.startswith("=")
    exists = wanted.startswith("^") or any(
        interface == entry if exact else interface.startswith(entry)
        for entry in wanted.removeprefix("=").split(",")
        for interface in (job.interface, *job.machine.interfaces)
    )
    if not exists:
        env.set(name, job.interface, f"{wanted} does not exist here")
        env.warnings.append(f"{name}={wanted} names no interface here. Using {job.interface}.")


def _efa(env: Environment, job: Job) -> None:
    plugin = job.machine.efa_plugin
    if job.devices.neuron_cores:
        for name, value in (
            ("FI_PROVIDER", "efa"),
            ("FI_EFA_USE_DEVICE_RDMA", "1"),
            ("FI_EFA_FORK_SAFE", "1"),
        ):
            env.default(name, value, "Neuron needs it for EFA")
    elif plugin is not None:
        _lead_nccl_to_plugin(env, job)
        version = ".".join(map(str, plugin)) or "of unknown version"
        why = f"aws-ofi-nccl {version} does not set it itself"
        if plugin < (1, 6):
            env.default("FI_PROVIDER", "efa", why)
            env.default("NCCL_PROTO", "simple", why)
        # On an EFA without RDMA, this variable aborts the process.
        if plugin < (1, 7) and job.devices.rdma:
            env.default("FI_EFA_USE_DEVICE_RDMA", "1", why)


def _lead_nccl_to_plugin(env: Environment, job: Job) -> None:
    why = "NCCL would not find aws-ofi-nccl, and use TCP"
    if name := job.machine.efa_plugin_name:
        env.default("NCCL_NET_PLUGIN", name, why)
    if folder := job.machine.efa_plugin_folder:
        search_path = filter(None, (job.environ.get("LD_LIBRARY_PATH"), folder))
        env.set("LD_LIBRARY_PATH", os.pathsep.join(search_path), why)
