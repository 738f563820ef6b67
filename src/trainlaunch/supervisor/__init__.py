"""One host's part in a job: it carries out the coordinator's orders. Start with `agent.py`."""
