"""Where code and packages come from in tests: archives, wheels and servers on loopback."""

import base64
import contextlib
import ctypes
import hashlib
import io
import json
import os
import subprocess
import sys
import tarfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

NO_AWS = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_DEFAULT_REGION": "us-east-1",
    # Should an installer lose its settings and ask PyPI, it gets no further than a closed port.
    **dict.fromkeys(("HTTPS_PROXY", "https_proxy"), "http://127.0.0.1:9"),
    **dict.fromkeys(("HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"), ""),
    **dict.fromkeys(("NO_PROXY", "no_proxy"), "127.0.0.1,localhost"),
}
ASCII_LOCALE = {"LC_ALL": "C", "LANG": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
RUNNERS = ["process", "torchrun", "mpi"]
REPOSITORY_ARN = "arn:aws:codeartifact:us-east-1:111122223333:repository/team/packages"
TOKEN = "eyJ2ZXIiOjF9.s3cret-t0ken_for.tests"


def tar_gz(files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, content in files.items():
            data = content if isinstance(content, bytes) else content.encode()
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return packed.getvalue()


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def make_wheel(folder, name, version, files=None, requires=()):
    info = f"{name}-{version}.dist-info"
    needs = "".join(f"Requires-Dist: {requirement}\n" for requirement in requires)
    members = {
        **(files or {f"{name}.py": f"VERSION = {version!r}\n"}),
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    members[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in [*members, f"{info}/RECORD"])
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for path, content in members.items():
            member = zipfile.ZipInfo(path)
            member.external_attr = (0o100755 if ".data/scripts/" in path else 0o100644) << 16
            wheel.writestr(member, content)


def offline_pip(wheels, target):
    """Variables that keep pip off every index, and out of the tests' own environment."""
    return {
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": str(wheels),
        "PIP_CONSTRAINT": "",
        "PIP_EXTRA_INDEX_URL": "",
        "PIP_TARGET": str(target),
        "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this as the value of build_isolation.
    }


@contextlib.contextmanager
def serve(answer, address="127.0.0.1"):
    """Serve ``answer(request) -> (status, body, headers)`` and yield the URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, body, headers = answer(self)
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

        def do_HEAD(self):
            self.send_error(405)  # uv then does without range requests.

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((address, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://{address}:{server.server_port}"
        finally:
            server.shutdown()


def inside(host, call):
    """Run ``call`` in a host's network. The sockets and threads that it makes stay there."""

    def enter_and_call():
        with open(f"/proc/{host.namespace.pid}/ns/net") as network:
            assert ctypes.CDLL(None).setns(network.fileno(), 0) == 0
        return call()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(enter_and_call).result()


def refusal(job):
    """The reason of a job that failed with one message of ours, and no traceback."""
    host = job.wait()[0]
    assert host.code, job.logs()
    assert "Traceback" not in host.log + host.failure, job.logs()
    assert host.log.count(host.reason.splitlines()[0]) == 1, job.logs()
    return host.reason


def command_line(*words, cwd, python=sys.executable, **variables):
    return subprocess.run(
        [python, "-m", "trainlaunch", *map(str, words)],
        cwd=cwd,
        env={**os.environ, **NO_AWS, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )


def codeartifact(wheels):
    """A stand-in, as moto has none: the two API calls, and an index that wants the token."""
    login = "Basic " + base64.b64encode(f"aws:{TOKEN}".encode()).decode()

    def answer(request):
        path, _, query = request.path.partition("?")
        if path.startswith("/v1/") and "domain=team&domain-owner=111122223333" not in query:
            return 403, b'{"message": "denied"}', {"x-amzn-ErrorType": "AccessDeniedException"}
        if path == "/v1/authorization-token":
            return 200, json.dumps({"authorizationToken": TOKEN}).encode(), {}
        if path == "/v1/repository/endpoint":
            endpoint = f"http://{request.headers['Host']}/pypi/packages/"
            return 200, json.dumps({"repositoryEndpoint": endpoint}).encode(), {}
        if request.headers["Authorization"] != login:
            return 401, b"", {}
        if path.startswith("/pypi/packages/simple/"):
            names = (file.name for file in wheels.glob(f"{path.split('/')[-2]}-*"))
            links = "".join(f'<a href="/{name}">{name}</a>' for name in names)
            return 200, f"<!DOCTYPE html>{links}".encode(), {"Content-Type": "text/html"}
        return 200, (wheels / path[1:]).read_bytes(), {"Cache-Control": "max-age=3600"}

    return answer


def index(wheels, login=None, asked=None):
    """A package index with hashes, for `serve`. It notes in `asked` what it has answered."""
    basic = login and "Basic " + base64.b64encode(login.encode()).decode()

    def answer(request):
        if basic and request.headers["Authorization"] != basic:
            return 401, b"", {}
        if asked is not None:
            asked.append(request.path)
        name = request.path.rstrip("/").rpartition("/")[2]
        if (wheels / name).is_file():
            return 200, (wheels / name).read_bytes(), {"Cache-Control": "max-age=3600"}
        links = "".join(
            f'<a href="/{path.name}#sha256={hashlib.sha256(path.read_bytes()).hexdigest()}">x</a>'
            for path in wheels.glob(f"{name}-*")
        )
        return (
            200 if links else 404,
            f"<!DOCTYPE html>{links}".encode(),
            {"Content-Type": "text/html"},
        )

    return answer
