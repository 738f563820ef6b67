"""One host's part in a job. It carries out the coordinator's orders. Begin with `loop.py`."""
