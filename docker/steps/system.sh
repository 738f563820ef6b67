#!/bin/bash
# What every image has: Python in /opt/venv, Open MPI, ssh, and a compiler for torch.compile.
set -euo pipefail
export DEBIAN_FRONTEND=noninteractive

apt-get update
xargs apt-get install --yes --no-install-recommends < "$(dirname "$0")/packages.txt"
apt-get clean
# Installing sshd makes host keys, which all who have the image would share. A job makes its own.
rm -rf /etc/ssh/ssh_host_* /var/lib/apt/lists/*

python3 -m venv /opt/venv
