"""Makes the import of torch cheaper as marks.py does, for scripts and launchers that lack it."""

import gc

gc.set_threshold(1_000_000)
