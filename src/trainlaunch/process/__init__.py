"""Child processes: starting and signalling them, relaying their output, and waiting for them."""
