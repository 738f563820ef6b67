"""Files for text that holds credentials, and so belongs in no argument and on no disk."""

import ctypes
import os

_MFD_CLOEXEC = 1


def in_memory(content: bytes) -> str:
    """Return a path that this user can read for as long as this process lives."""
    # conda's builds of Python have no os.memfd_create.
    descriptor = ctypes.CDLL(None).memfd_create(b"trainlaunch", _MFD_CLOEXEC)
    os.fchmod(descriptor, 0o600)
    os.write(descriptor, content)
    return f"/proc/{os.readlink('/proc/self')}/fd/{descriptor}"
