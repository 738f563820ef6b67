"""The mpi and smddp runners: their plans, and what must be set up for Open MPI on each host."""
