# What tox environments need from the system, and how root gets it.

# `run --image` takes Compose 2 or later.
has_compose() {
    { docker compose version --short || docker-compose version --short; } 2> /dev/null | grep -v '^1\.' > /dev/null
}

# lacking ENV...: print those packages, by Debian's names.
lacking() {
    local PATH=$PATH:/usr/sbin:/sbin python=${PYTHON:-python3} name
    want() { command -v "$1" > /dev/null || echo "${2:-$1}"; }
    "$python" -c 'import ensurepip' 2> /dev/null || echo python3-venv
    for name in "$@"; do
        case $name in lint | type) continue ;; esac
        # sagemaker-training comes as C source.
        want gcc "gcc libc6-dev"
        "$python" -c 'import os, sysconfig as s; os.stat(s.get_path("include") + "/Python.h")' \
            2> /dev/null || echo python3-dev
        [ "$name" != quick ] || continue
        want ip iproute2
        case $name in
            docker)
                want apt-ftparchive apt-utils
                want debootstrap
                want dockerd docker.io
                want iptables
                [ -e /usr/share/keyrings/debian-archive-keyring.gpg ] || echo debian-archive-keyring
                has_compose || echo docker-compose
                ;;
            libraries | gpu) want g++ ;;
            xla) ;;
            slurm)
                want munged munge
                want sbatch slurm-client
                want slurmctld
                want slurmd
                ;;
            *)
                want g++
                want aws awscli
                want curl
                want git
                want nft nftables
                want ps procps
                want ssh openssh-client
                want sshd openssh-server
                [[ $name = mpi5 || $name = warm ]] || want chromium
                [ "$name" = mpi5 ] || want mpirun.openmpi openmpi-bin
                ;;
        esac
    done
}

# obstacle ENV: print what keeps it from even starting. Single tests say what else they lack.
obstacle() {
    case $1 in
        lint | type) lacking "$1" ;;
        docker)
            if [ "$EUID" != 0 ]; then
                echo root
            elif ! python3.11 -V > /dev/null 2>&1; then
                echo python3.11
            else
                lacking quick
            fi
            ;;
        slurm) if [ "$EUID" != 0 ]; then echo root; else lacking slurm; fi ;;
        *) lacking quick ;;
    esac | xargs
}

# prepare_gpu ARGUMENTS...: fail if NCCL cannot run here, and else lend tox this Python's torch.
prepare_gpu() {
    export TEST_PYTHON TEST_TORCH_FOLDER TEST_TORCH=torch
    TEST_PYTHON=$("${PYTHON:-python3}" -c 'import sys; print(sys.executable)')
    TEST_TORCH_FOLDER=$("$TEST_PYTHON" -c 'import importlib.util as u, pathlib as p
if torch := u.find_spec("torch"): print(p.Path(torch.origin).parents[1])')
    [ -n "$TEST_TORCH_FOLDER" ] || TEST_TORCH=$(grep '^torch=' test/requirements/constraints.txt)
    if [[ " $* " =~ \ --backend[=\ ]gloo\  ]]; then
        return
    elif ! nvidia-smi --list-gpus 2> /dev/null | grep '^GPU ' > /dev/null; then
        echo "scripts/test gpu needs an NVIDIA GPU, and nvidia-smi finds none or is missing." >&2
        echo "In a container, start it with --gpus all." >&2
        exit 1
    elif [ -n "$TEST_TORCH_FOLDER" ]; then
        "$TEST_PYTHON" test/harness/hardware.py
    else
        echo "$TEST_PYTHON has no torch, so $TEST_TORCH is installed in .tox (several GB)." >&2
    fi
}

enabled_units() {
    systemctl --root=/ list-unit-files --state=enabled --no-legend 2> /dev/null | cut -d' ' -f1 || true
}

# Debian starts each daemon that it installs, and enables it for the next boot. We want neither.
install_without_daemons() (
    policy=/usr/sbin/policy-rc.d
    before=$(enabled_units)
    put_back() {
        rm "$policy"
        [ ! -e "$policy.aside" ] || mv "$policy.aside" "$policy"
        enabled_units | { grep -vxF "$before" || true; } | xargs -r systemctl --root=/ --quiet disable
    }
    # Ours answers only for this install, so it does no harm if a SIGKILL leaves it there.
    if [ -e "$policy" ] && ! grep -q START_NO_DAEMON "$policy"; then
        mv "$policy" "$policy.aside"
    fi
    trap put_back EXIT
    printf '%s\n' '#!/bin/sh' '[ -z "$START_NO_DAEMON" ] || exit 101' \
        "[ ! -x $policy.aside ] || exec $policy.aside \"\$@\"" > "$policy"
    chmod 755 "$policy"
    export START_NO_DAEMON=1 NEEDRESTART_SUSPEND=1 DEBIAN_FRONTEND=noninteractive
    apt-get update -qq
    apt-get install -qq --no-install-recommends -o DPkg::Lock::Timeout=300 "$@"
)

# provide ENV...: without root or apt it does nothing, and the tests say what they lack.
provide() {
    [ "$EUID" = 0 ] && command -v apt-get > /dev/null || return 0
    local packages
    # Debian 12's Compose is version 1, which is too old.
    if [[ $(lacking "$@") == *docker-compose* ]] && command -v micromamba > /dev/null; then
        micromamba create --yes --quiet --prefix /opt/docker-compose -c conda-forge docker-compose
        ln -sf /opt/docker-compose/bin/docker-compose /usr/local/bin/
    fi
    packages=$(lacking "$@" | sort -u | xargs)
    if [ -n "$packages" ]; then
        echo "Installing $packages. This happens once." >&2
        install_without_daemons $packages >&2
    fi
}
