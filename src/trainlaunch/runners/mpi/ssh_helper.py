"""Two small programs for `ssh.py`. Under `python -I -S`, they have only the standard library."""

import os
import pwd
import socket
import sys


def agent(folder: str, *words: str) -> None:
    """Send mpirun's command through a host's open tunnel. mpirun calls this in place of ssh."""
    os.chdir(folder)  # A socket's path must be short.
    # If the image sets plm_rsh_args, those words come before the host's name.
    starts = [index for index, word in enumerate(words) if os.path.exists(f"to-{word}")]
    if not starts:
        sys.exit(f"mpirun asks for {words[0]}, which is not one of the job's other hosts.")
    host, *command = words[starts[0] :]
    with socket.socket(socket.AF_UNIX) as tunnel:
        tunnel.connect(f"to-{host}")
        tunnel.sendall(os.fsencode(" ".join(command)) + b"\0")
        if not tunnel.recv(1):
            sys.exit(f"The ssh tunnel to {host} is closed. Look in that host's log.")
        # Like ssh, this stays until the daemon ends or goes to the background.
        sys.exit(tunnel.makefile(errors="replace").read() or 0)


def run_as(name: str, *argv: str) -> None:
    user = pwd.getpwnam(name)
    os.setgroups([])
    os.setgid(user.pw_gid)
    os.setuid(user.pw_uid)
    os.execv(argv[0], argv)


if __name__ == "__main__":
    (agent if sys.argv[1] == "agent" else run_as)(*sys.argv[2:])
