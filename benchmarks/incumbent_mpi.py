"""Lets sagemaker-pytorch-training run an MPI job on the test harness's hosts."""

import pwd
import subprocess
from pathlib import Path

from harness import mounts

LAYERS = "lowerdir=/tmp,upperdir=/run/upper,workdir=/run/work"


def bake_in_ssh(job):
    """Give a prepared job's hosts what AWS's images have: root's shared key, and sshd's files.

    All of it is mounted inside each host's namespace, so this machine stays as it is.
    """
    image = job.root / "image"
    keys, config = image / "home/.ssh", image / "ssh"
    for folder in (keys, config):
        folder.mkdir(parents=True)
    for key in (keys / "id_rsa", config / "ssh_host_rsa_key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "rsa", "-N", "", "-f", key], check=True)
    (keys / "authorized_keys").write_text((keys / "id_rsa.pub").read_text())
    (config / "ssh_config").write_text("StrictHostKeyChecking no\n")
    (config / "sshd_config").write_text("StrictModes no\nPidFile none\n")
    passwd = Path("/etc/passwd").read_text()
    home = pwd.getpwuid(0).pw_dir
    (image / "passwd").write_text(passwd.replace(f":{home}:", ":/run/home:", 1))
    for host in job.hosts:
        host.env["HOME"] = "/run/home"
        host.setup += [
            "mount -t tmpfs -o mode=755 tmpfs /run",
            "mkdir /run/sshd /run/upper /run/work",
            f"cp -a {image}/home /run/home",
            f"mount --bind {config} /etc/ssh",
            f"mount --bind {image}/passwd /etc/passwd",
            # It appends to /etc/environment, and hosts tell each other of the end through /tmp.
            "touch /run/environment",
            "mount --bind /run/environment /etc/environment",
            mounts.cover("/tmp", "-t", "overlay", "-o", LAYERS, "overlay"),
        ]
    return job
