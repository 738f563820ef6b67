"""What a restart needs: imports ahead of time, shared checkpoints and compile caches."""
