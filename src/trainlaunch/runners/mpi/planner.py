"""Plans the mpi runner.

mpirun only starts keepers, so the script's arguments and variables never pass through it. Each rank
gets them from its own host's supervisor.
"""

import shutil
from collections.abc import Mapping
from dataclasses import replace

from trainlaunch.job.job import Job
from trainlaunch.job.packages import installed_version
from trainlaunch.runners.environment import (
    Environment,
    distributed_environment,
    stale_rank_variables,
)
from trainlaunch.runners.mpi import rank_main
from trainlaunch.runners.mpi.options import MpirunOptions, place_ranks, read_options
from trainlaunch.runners.plan import (
    AGENT,
    HOSTNAME_LIBRARY,
    KEEPER,
    SHARED_MEMORY,
    MpiLaunch,
    Plan,
    Request,
)

_GET_MPI = "install Open MPI (apt install openmpi-bin, or dnf install openmpi) and put it on PATH"
_GET_SSH = "apt install openssh-client, or dnf install openssh-clients"
_GET_SSHD = "apt install openssh-server, or dnf install openssh-server"
# A parameter of the user's also replaces ours under these other names. Open MPI 5 renamed vader to
# sm, and every version refuses a list of interfaces to use beside a list to avoid.
_PARAMETER_ALIASES = (
    ("btl_sm_", "btl_vader_"),
    ("_if_exclude", "_if_include"),
    ("prte_if_", "oob_tcp_if_"),
)


def plan(request: Request) -> Plan:
    job = request.job
    options = read_options(job.platform, "mpi_custom_mpi_options")
    counts = place_ranks(job, options, job.platform.get("mpi_num_processes"))
    env = environment(request, options)
    return plan_with(request, env, options, counts, _model_parallel(env, job))


def environment(request: Request, options: MpirunOptions) -> Environment:
    """Plan the ranks' variables. Those from `-x` count as if the job had set them."""
    job = replace(request.job, environ={**request.job.environ, **options.variables})
    env = distributed_environment(replace(request, job=job))
    stale = stale_rank_variables(job)
    for name, value in options.variables.items():
        if name not in stale and (name not in env.variables or env[name] == value):
            env.set(name, value, f"from {options.source}")
    return env


def plan_with(
    request: Request,
    env: Environment,
    options: MpirunOptions,
    counts: Mapping[str, int],
    wrapper: tuple[str, ...],
) -> Plan:
    """Plan a launch with `counts` ranks on each host. `wrapper` goes before the script."""
    job = request.job
    local = bool(job.placement.local_run)
    leader = job.peers[0]
    remote = () if local else tuple(host for host in counts if host != leader)
    ranks, world_size = counts.get(job.host, 0), sum(counts.values())
    _rank_parameters(env, request, options)
    # Open MPI puts its session files in TMPDIR, so they are removed with the scratch folder.
    launcher_env = {"TMPDIR": str(request.scratch)}
    if job.machine.hostname not in (None, job.host) and not local:
        launcher_env |= _rename_host(env, job, request.survey.get(HOSTNAME_LIBRARY))
    cwd = request.code / options.known.get("wdir", "")
    env.set("PWD", str(cwd), "the script's folder, not mpirun's")
    env.set("WORLD_SIZE", str(world_size), "as under torchrun")
    env.set("LOCAL_WORLD_SIZE", str(ranks), "as under torchrun")
    script = request.script
    if request.entry.python_args and installed_version("mpi4py"):
        script = (script[0], rank_main.__file__, *script[1:])
        why = "where a rank that waits in MPI_Finalize tells its exit code"
        env.set(rank_main.ADDRESS_VARIABLE, f"{request.scratch.name}/finalize", why)
    launcher: tuple[str, ...] = ()
    if job.host == leader:
        launcher = _mpirun(job, options, counts)
        launcher_env |= _launch_parameters(job, options, over_ssh=bool(remote))
    if not ranks:
        env.warnings.append(f"{job.host} runs none of the {world_size} ranks. It only waits.")
    sshd = shutil.which("sshd", path=job.environ.get("PATH")) or "/usr/sbin/sshd"
    programs = {"mpirun": _GET_MPI}
    if remote and job.host == leader:
        programs |= {"ssh": _GET_SSH, "ssh-keygen": _GET_SSH}
    elif job.host in remote:
        programs |= {sshd: _GET_SSHD, "ssh-keygen": _GET_SSH}
    before = sum(counts.get(host, 0) for host in job.peers[: job.peers.index(job.host)])
    return Plan(
        runner="mpi",
        hosts=job.peers,
        local_ranks=ranks,
        world_size=world_size,
        script=(*wrapper, *script),
        cwd=cwd,
        env=env.variables,
        unset=stale_rank_variables(job),
        launcher=launcher,
        launcher_env=launcher_env,
        rank_variable="OMPI_COMM_WORLD_RANK",
        mpi=MpiLaunch(remote, sshd, first_rank=before if local else None),
        required_programs=programs,
        warnings=(*env.warnings, *options.warnings),
    )


def _mpirun(job: Job, options: MpirunOptions, counts: Mapping[str, int]) -> tuple[str, ...]:
    argv = ["mpirun", "--allow-run-as-root", "--stdin", "none"]
    argv += ["--bind-to", options.known.get("bind-to", "none")]
    if job.placement.local_run:
        # Each host is a separate program to mpirun, with an argument that leads its keepers to that
        # host's supervisor.
        argv += ["--oversubscribe", *options.rest]
        for host, count in counts.items():
            argv += ["-np", str(count), *KEEPER, str(job.hosts.index(host)), ":"]
        return tuple(argv[:-1])
    argv += ["--map-by", options.known.get("map-by", "slot")]
    if "rank-by" in options.known:
        argv += ["--rank-by", options.known["rank-by"]]
    # Each host gets exactly as many slots as ranks, so mpirun must place the ranks as we expect.
    hosts = ",".join(f"{'localhost' if h == job.host else h}:{n}" for h, n in counts.items())
    argv += ["--host", hosts, "-np", str(sum(counts.values())), "--wdir", "/"]
    return (*argv, *options.rest, *KEEPER)


def _rank_parameters(env: Environment, request: Request, options: MpirunOptions) -> None:
    job = request.job
    shared_memory = (str(request.scratch / SHARED_MEMORY), "removed with the launch")
    defaults = {
        "pml": ("ob1", "MPI's own messages go over TCP and shared memory"),
        "btl": ("^openib", "it does not work on EFA"),
        "btl_tcp_if_include": (job.interface, "the job's network interface"),
        "btl_vader_single_copy_mechanism": ("none", "containers forbid ptrace"),
        "btl_vader_backing_directory": shared_memory,
        "osc_sm_backing_directory": shared_memory,
        "osc_rdma_backing_directory": shared_memory,
    }
    for name, (value, why) in defaults.items():
        if not _is_chosen(name, job, options):
            env.set(f"OMPI_MCA_{name}", value, why)


def _launch_parameters(job: Job, options: MpirunOptions, *, over_ssh: bool) -> dict[str, str]:
    """Return mpirun's own parameters as variables: OMPI_MCA_* for Open MPI 4, PRTE_MCA_* for 5."""
    parameters = {
        # This is set for one host too, where mpirun would otherwise fail if ssh is not installed.
        "plm_rsh_agent": f"/bin/sh {AGENT}",
        "plm_rsh_no_tree_spawn": "1",
        "orte_keep_fqdn_hostnames": "1",
    }
    if over_ssh and not _is_chosen("oob_tcp_if_include", job, options):
        parameters["oob_tcp_if_include"] = job.interface
    variables = {}
    for name, value in parameters.items():
        variables[f"OMPI_MCA_{name}"] = value
        variables[f"PRTE_MCA_{name.replace('_rsh_', '_ssh_').replace('orte_', 'prte_')}"] = value
    return variables


def _is_chosen(parameter: str, job: Job, options: MpirunOptions) -> bool:
    """True if the user has set this MCA parameter, in an option or a variable."""
    prefixes = ("OMPI_MCA_", "PRTE_MCA_")
    variables = (*job.environ, *options.variables)
    chosen = [name.partition("_MCA_")[2] for name in variables if name.startswith(prefixes)]
    for name in (*chosen, *options.mca):
        for theirs, ours in _PARAMETER_ALIASES:
            name = name.replace(theirs, ours)
        if name == parameter:
            return True
    return False


def _rename_host(env: Environment, job: Job, preload: str | None) -> dict[str, str]:
    """Make gethostname() give the job's name for this host, and return the launcher's variables.

    Open MPI and Horovod tell hosts apart by name.
    """
    if preload is None:
        env.warnings.append(
            f"gethostname() gives {job.machine.hostname}, not {job.host}, and sagemaker-training's "
            "gethostname library does not work here. Open MPI mixes up hosts that share a name. "
            'If these do, build that package again with LDFLAGS="-Wl,-z,lazy".'
        )
        return {}
    why = f"so that gethostname() gives {job.host}, not {job.machine.hostname}"
    if preload not in (loaded := env.inherited.get("LD_PRELOAD", "")):
        env.set("LD_PRELOAD", f"{preload} {loaded}".strip(), why)
    return {"LD_PRELOAD": preload}


def _model_parallel(env: Environment, job: Job) -> tuple[str, ...]:
    """Set up for version 1 of SageMaker's model parallel library, and return its launcher."""
    parameters = job.hyperparameters.get("mp_parameters")
    if not (parameters and isinstance(parameters, dict)):
        return ()
    why = "the model parallel library needs it"
    env.default("NCCL_PROTO", "simple", why)
    env.default("NCCL_ALGO", "ring", why)
    installed = shutil.which("smddpmprun", path=job.environ.get("PATH"))
    if installed and parameters.get("ddp_dist_backend", "auto") == "auto":
        return ("smddpmprun", "-i", job.instance_type, "--allow-bypass")
    return ()
