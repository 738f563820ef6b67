"""The mpi and smddp runners: their plans, and the hooks that Open MPI needs, ssh included."""
