"""`trainlaunch torchrun`: the real torchrun reads the options, and the hosts meet in it."""
