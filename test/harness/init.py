"""The sandbox's PID 1. It reaps orphans, and ends with the command that it is given.

A shell would do, but `trainlaunch doctor` rightly objects to one.
"""

import os
import signal
import sys

# Python and some versions of unshare ignore these, and a child would inherit that.
restored = (signal.SIGINT, signal.SIGTERM, signal.SIGPIPE, signal.SIGXFSZ)
child = os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ, setsigdef=restored)
signal.signal(signal.SIGINT, signal.SIG_IGN)
while (ended := os.wait())[0] != child:
    pass
code = os.waitstatus_to_exitcode(ended[1])
sys.exit(code if code >= 0 else 128 - code)
