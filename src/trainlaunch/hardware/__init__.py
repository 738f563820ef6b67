"""What a host has: the instance table, device probes and network settings."""
