"""The control channel between the supervisors of a job's hosts."""
