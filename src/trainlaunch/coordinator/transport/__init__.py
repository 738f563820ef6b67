"""The control channel, which carries the coordinators' messages over TCP."""
