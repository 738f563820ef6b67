"""Before a restart in place, gives each host the checkpoint files that the others wrote."""
