"""The part of a Plan that only Open MPI needs."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

# Both are in the scratch folder, which is mpirun's working folder.
AGENT = "ssh/agent"
SHARED_MEMORY = "shm"
# In the survey: the library that makes gethostname() give the job's name for this host.
HOSTNAME_LIBRARY = "hostname library"
_OWN_PREFIXES = ("OMPI_", "OPAL_", "ORTE_", "PMIX_", "PRTE_")


@dataclass(frozen=True)
class MpiLaunch:
    # The hosts that mpirun reaches over ssh, and the server that they run.
    remote_hosts: tuple[str, ...]
    sshd: str
    # In a local run Open MPI sees one machine, and this host's ranks begin here.
    first_rank: int | None = None

    def rank_variables(self, keeper: Mapping[str, str], hidden: Collection[str]) -> dict[str, str]:
        """What a rank takes from its keeper's environment. Only Open MPI's own beat `hidden`."""
        taken = {
            name: value
            for name, value in keeper.items()
            if name not in hidden or name.startswith(_OWN_PREFIXES)
        }
        rank = keeper["OMPI_COMM_WORLD_RANK"]
        if self.first_rank is not None:
            taken["OMPI_COMM_WORLD_LOCAL_RANK"] = str(int(rank) - self.first_rank)
        return taken | {"RANK": rank, "LOCAL_RANK": taken["OMPI_COMM_WORLD_LOCAL_RANK"]}
