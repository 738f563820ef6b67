"""A closed network: one namespace with a bridge, and one more for each host."""

import subprocess

from harness import needs


class Namespace:
    def __init__(self):
        needs.networks()
        # It lasts as long as `cat`, which ends with the test run however that ends.
        self._holder = subprocess.Popen(
            ["unshare", "--net", "cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )
        self._holder.stdin.write(b".")
        assert self._holder.stdout.read(1) == b"."
        self.pid = self._holder.pid
        self.enter = ["nsenter", f"--net=/proc/{self.pid}/ns/net"]

    def run(self, *argv, **options):
        needs.programs(argv[0])
        return subprocess.run([*self.enter, *argv], check=True, text=True, **options)

    def ip(self, *commands):
        self.run("ip", "-batch", "-", input="\n".join(commands))

    def close(self):
        if self._holder.poll() is None:
            self._holder.kill()
            self._holder.communicate()


class Network:
    def __init__(self):
        self.switch = Namespace()
        self.switch.ip("link add bridge type bridge", "link set bridge up")
        self.namespaces = {}
        self.addresses = {}

    def add(self, name):
        number = len(self.namespaces) + 1
        self.namespaces[name] = namespace = Namespace()
        self.addresses[name] = f"10.77.{number // 250}.{number % 250 + 1}"
        self.switch.ip(
            f"link add {self.port(name)} type veth peer name eth0 netns {namespace.pid}",
            f"link set {self.port(name)} master bridge up",
        )
        namespace.ip(
            "link set lo up", f"address add {self.addresses[name]}/16 dev eth0", "link set eth0 up"
        )
        return namespace

    def port(self, name):
        """The switch's end of a host's cable."""
        return f"port{list(self.namespaces).index(name)}"

    def cut(self, name):
        self.switch.ip(f"link set {self.port(name)} nomaster")

    def close(self):
        for namespace in (*self.namespaces.values(), self.switch):
            namespace.close()
