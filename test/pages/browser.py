"""Drives a headless Chromium through its DevTools pipe, which needs no library and no port."""

import base64
import contextlib
import json
import os
import subprocess
import tempfile

FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--hide-scrollbars"),
    # Whatever a page or Chromium itself asks for, it reaches no host.
    *("--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND"),
)


@contextlib.contextmanager
def chromium(stderr=None):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        flags = [*FLAGS, "--remote-debugging-pipe", f"--user-data-dir={profile}"]
        if os.geteuid() == 0:
            flags.append("--no-sandbox")  # It refuses to start as root otherwise.
        # It takes commands on descriptor 3, and answers on 4.
        command = ["sh", "-c", 'exec chromium "$@" 3<&0 4>&1 </dev/null >&2', "sh", *flags]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr}
        no_bus = {f"DBUS_{bus}_BUS_ADDRESS": "disabled:" for bus in ("SYSTEM", "SESSION")}
        with subprocess.Popen(command, env=os.environ | no_bus, **pipes) as process:
            try:
                yield Tab(process)
            finally:
                process.terminate()


class Tab:
    def __init__(self, process):
        self._process, self._unread, self._events, self._address = process, b"", [], {}
        target = self._call("Target.createTarget", url="about:blank")
        self._address = self._call("Target.attachToTarget", **target, flatten=True)
        self._call("Page.enable")
        self._call("Network.enable")

    def open(self, path, width, scheme="light"):
        size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        self._call("Emulation.setDeviceMetricsOverride", **size)
        wish = {"name": "prefers-color-scheme", "value": scheme}
        self._call("Emulation.setEmulatedMedia", features=[wish])
        self._events.clear()
        self._call("Page.navigate", url=path.resolve().as_uri())
        while not self._seen("Page.loadEventFired"):
            self._events.append(self._read())

    @property
    def requests(self):
        """Since the page was opened, and including those that were blocked."""
        return [event["request"]["url"] for event in self._seen("Network.requestWillBeSent")]

    def evaluate(self, expression):
        answer = self._call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def picture(self, height):
        """Of the page's top, as a PNG."""
        clip = {"x": 0, "y": 0, "width": self.evaluate("innerWidth"), "height": height, "scale": 1}
        answer = self._call("Page.captureScreenshot", clip=clip, captureBeyondViewport=True)
        return base64.b64decode(answer["data"])

    def _seen(self, method):
        return [event["params"] for event in self._events if event["method"] == method]

    def _call(self, method, **params):
        message = {"id": 1, "method": method, "params": params, **self._address}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        self._process.stdin.flush()
        while "id" not in (answer := self._read()):
            self._events.append(answer)
        assert "result" in answer, answer
        return answer["result"]

    def _read(self):
        while b"\0" not in self._unread:
            chunk = self._process.stdout.read1()
            assert chunk, "Chromium has ended"
            self._unread += chunk
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)
