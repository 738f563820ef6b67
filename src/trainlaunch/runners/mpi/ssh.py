"""Lets mpirun start its daemon on the other hosts, over ssh with keys made for this launch.

Nobody logs in. ssh carries a tunnel from the leader to a private socket on each host, and that
host's supervisor starts the daemon. So the daemon has the container's environment and a keeper,
and the user needs no shell, home or unlocked account.
"""

import asyncio
import os
import pwd
import shlex
import shutil
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import mkdtemp

from trainlaunch.background import all_of, pauses
from trainlaunch.diagnose.failure import ending
from trainlaunch.errors import JobError
from trainlaunch.process.keepers import LINE_LIMIT, Process
from trainlaunch.process.scratch import require_scratch
from trainlaunch.runners.plan import AGENT, KEEPER, Hook, MpiLaunch, Site

_HELPER = (*KEEPER[:3], str(Path(__file__).with_name("ssh_helper.py")))
_AT_ONCE = 32
_OUTPUT_WAIT = 1.0


async def _make_key(site: Site) -> dict[str, str]:
    """Make this host's key, and return its public half for the other hosts."""
    if not (_leads(site) or site.job.host in _launch(site).remote_hosts):
        return {}
    folder = _key_folder(site)
    try:
        pwd.getpwuid(os.getuid())
    except KeyError:
        raise JobError(
            f"MPI on several hosts needs ssh, which refuses the user id {os.getuid()}: the image "
            "does not know it. Add it with useradd, or run as a user in the image's /etc/passwd."
        ) from None
    require_scratch(site.scratch, "MPI on several hosts")
    folder.mkdir(mode=0o700)
    site.leftovers.callback(shutil.rmtree, folder, ignore_errors=True)
    # Unlike Ed25519, ECDSA also works in FIPS mode.
    argv = ("ssh-keygen", "-q", "-t", "ecdsa", "-N", "", "-C", "", "-f", "key")
    await _run(site, argv, folder, "Could not make an ssh key")
    return {"key": (folder / "key.pub").read_text().strip()}


async def _open_tunnels(site: Site) -> None:
    """On the leader, open a tunnel to each other host, and write the script that mpirun calls."""
    if not _leads(site):
        return
    folder = _key_folder(site)
    hosts = {host: site.facts[host] for host in _launch(site).remote_hosts}
    known = "".join(f"{host} {facts['key']}\n" for host, facts in hosts.items())
    (folder / "known_hosts").write_text(known)
    agent = shlex.join((*_HELPER, "agent", str(folder)))
    (site.scratch / AGENT).write_text(f'exec {agent} "$@"\n')
    slots = asyncio.Semaphore(_AT_ONCE)

    async def open_tunnel(host: str, facts: Mapping[str, str]) -> None:
        log = folder / f"log-{host}"
        options = {
            "BatchMode": "yes",
            "ConnectTimeout": max(1, round(site.job.settings.host_timeout)),
            "ExitOnForwardFailure": "yes",
            "GlobalKnownHostsFile": os.devnull,
            "HostKeyAlias": host,
            "IdentitiesOnly": "yes",
            "IdentityAgent": "none",
            "LogLevel": "ERROR",
            "StrictHostKeyChecking": "yes",
            "UserKnownHostsFile": "known_hosts",
        }
        argv = (
            *("ssh", "-F", os.devnull, "-i", "key", "-f", "-N", "-E", str(log), *_flags(options)),
            *("-L", f"./to-{host}:{facts['socket']}", "-p", facts["port"], "-l", facts["user"]),
            *("--", facts["address"]),
        )
        advice = "Check that the job's security group lets its hosts reach each other on all ports."
        async with slots:
            await _run(site, argv, folder, f"Could not reach {host} over ssh", advice, log)

    await asyncio.gather(*(open_tunnel(host, facts) for host, facts in hosts.items()))


async def _start_sshd(site: Site) -> dict[str, str]:
    """On each other host, start sshd and the socket behind it. Return how to reach them."""
    job, plan = site.job, site.plan
    if job.host not in _launch(site).remote_hosts:
        return {}
    leader_key = site.facts[plan.hosts[0]]["key"]
    user = _server_account()
    folder = _server_folder()
    site.leftovers.callback(shutil.rmtree, folder, ignore_errors=True)
    shutil.copy(_key_folder(site) / "key", folder / "key")
    (folder / "authorized").write_text(f"restrict,port-forwarding {leader_key}\n")

    async def start_daemon(reader: asyncio.StreamReader, link: asyncio.StreamWriter) -> None:
        server.close()
        env = plan.launcher_environment(job.environ)
        try:
            # mpirun writes this command for a shell.
            argv = ("/bin/sh", "-c", os.fsdecode((await reader.readuntil(b"\0"))[:-1]))
            link.write(b".")
            what = f"Open MPI's daemon failed on {job.host}"
            await _run(site, argv, site.scratch, what, env=env)
        except (JobError, OSError, EOFError) as error:
            link.write(os.fsencode(str(error)))
        link.close()

    server = await asyncio.start_unix_server(start_daemon, folder / "socket", limit=LINE_LIMIT)
    site.leftovers.callback(server.close)
    _hand_over(folder, user)
    address = job.machine.interfaces[job.interface]
    with socket.socket() as holder:
        # While this socket is bound, the kernel gives its port to nobody else as a free one. sshd
        # can still bind it, since this socket does not listen.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((address, 0))
        port = holder.getsockname()[1]
        options = {
            "AllowTcpForwarding": "local",
            "AuthenticationMethods": "publickey",
            "AuthorizedKeysFile": folder / "authorized",
            "ListenAddress": f"{address}:{port}",
            "LogLevel": "ERROR",
            "MaxSessions": 0,
            "PidFile": "none",
            "StrictModes": "no",
        }
        files = ("-f", os.devnull, "-h", str(folder / "key"), "-E", str(folder / "log"))
        argv = (_launch(site).sshd, "-D", *files, *_flags(options))
        if user.pw_uid != os.getuid():
            argv = (*_HELPER, "run-as", user.pw_name, *argv)
        process = await site.keepers.start(argv, job.environ, folder)
        if not await _listens(process, address, port):
            raise await _failure(process, "Could not start sshd", log=folder / "log")
    facts = {"address": address, "port": port, "user": user.pw_name, "socket": folder / "socket"}
    return {name: str(value) for name, value in facts.items()}


HOOKS: dict[str, Hook] = {
    "make ssh keys": _make_key,
    "start sshd": _start_sshd,
    "open ssh tunnels": _open_tunnels,
}


def _leads(site: Site) -> bool:
    return site.job.host == site.plan.hosts[0]


def _launch(site: Site) -> MpiLaunch:
    assert site.plan.mpi
    return site.plan.mpi


def _key_folder(site: Site) -> Path:
    return (site.scratch / AGENT).parent


def _server_account() -> pwd.struct_passwd:
    """Choose the account that sshd runs as, which is not root if that can be helped.

    As root, sshd would need /run/sshd, the right to chroot, and root's account to be unlocked.
    """
    for name in ("sshd", "nobody") if os.getuid() == 0 else ():
        with suppress(KeyError):
            return pwd.getpwnam(name)
    return pwd.getpwuid(os.getuid())


def _server_folder() -> Path:
    """Make sshd's folder, outside the scratch folder.

    sshd's account must be able to reach it, by a path that is short enough for a socket.
    """
    for parent in ("/dev/shm", "/tmp"):
        with suppress(OSError):
            return Path(mkdtemp(prefix="trainlaunch-", dir=parent))
    raise JobError("MPI on several hosts needs to write in /dev/shm or /tmp. Make one writable.")


def _hand_over(folder: Path, user: pwd.struct_passwd) -> None:
    try:
        for path in (*folder.iterdir(), folder):
            os.chown(path, user.pw_uid, -1)
    except OSError as error:
        raise JobError(
            f"Could not give sshd's files to the user {user.pw_name}: {error.strerror}. Leave the "
            "container its default capabilities, or run it as a user other than root."
        ) from None


async def _listens(sshd: Process, address: str, port: int) -> bool:
    waits = pauses()
    while not await all_of(sshd.exited, timeout=next(waits)):
        with socket.socket() as caller:
            if caller.connect_ex((address, port)) == 0:
                return True
    return False


async def _run(
    site: Site,
    argv: Sequence[str],
    cwd: Path,
    what: str,
    advice: str = "",
    log: Path | None = None,
    env: Mapping[str, str] | None = None,
) -> None:
    process = await site.keepers.start(argv, env or site.job.environ, cwd)
    await process.exited.wait()
    if process.status:
        raise await _failure(process, what, advice, log)


async def _failure(
    process: Process, what: str, advice: str = "", log: Path | None = None
) -> JobError:
    """Build the error from a program's output and its `log`.

    ssh and sshd log to a file, because both complain whenever a launch ends.
    """
    await process.drain(_OUTPUT_WAIT)
    logged = log.read_text(errors="replace") if log and log.exists() else ""
    said = " ".join(f"{process.output()} {logged}".split()) or f"it {ending(process.status or 0)}"
    return JobError(f"{what}: {said.rstrip('.')}. {advice}".strip())


def _flags(options: Mapping[str, object]) -> list[str]:
    return [f"-o{name}={value}" for name, value in options.items()]
