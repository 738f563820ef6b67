"""Holds one figure that the probe shares with the report, which must also load without Linux."""

# The step number that a rank says it began from is final after this many steps. The very first step
# may be no part of the training, as torch's checkpointing makes one of its own before it loads.
SETTLED_AFTER = 3
