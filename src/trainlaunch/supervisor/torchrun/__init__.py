"""`trainlaunch torchrun`, the second source of a Job.

The hosts are unknown until torchrun's rendezvous is over, so that comes first. `rendezvous.py`
starts `launcher.py`, which is the real torchrun. That returns a `RendezvousResult`, from which
`job.py` makes the Job and its plans. The supervisor then runs them like any others.
"""
