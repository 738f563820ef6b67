#!/bin/bash
# Usage: efa.sh VERSION. Installs AWS's libfabric, Open MPI and NCCL plugin in /opt/amazon.
set -euo pipefail
export DEBIAN_FRONTEND=noninteractive
[ "$1" != none ] || exit 0

apt-get update
apt-get install --yes --no-install-recommends curl
folder=$(mktemp -d)
curl --fail --silent --show-error --location --retry 3 \
    "https://efa-installer.amazonaws.com/aws-efa-installer-$1.tar.gz" |
    tar --extract --gzip --strip-components 1 --directory "$folder"
# The driver and the limits are the host's, and a build has no device to test.
(cd "$folder" && ./efa_installer.sh --yes --skip-kmod --skip-limit-conf --no-verify)
apt-get clean
rm -rf "$folder" /var/lib/apt/lists/*
ldconfig
