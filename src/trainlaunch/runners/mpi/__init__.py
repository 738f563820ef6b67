"""The mpi and smddp runners: their plans, and the chores that Open MPI needs, ssh included."""
