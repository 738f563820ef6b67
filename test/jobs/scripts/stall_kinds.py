"""Ways to work slowly, to hang, and to tick in the background.

Run by itself, it is the server that they talk to. A line marked `# here` is the one to be named.
"""

import concurrent.futures
import contextlib
import ctypes
import hashlib
import logging
import multiprocessing
import os
import queue
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from subprocess import PIPE

ADDRESS = ("127.0.0.1", 27500)
WORKS, HANGS, SPINS, TICKERS = {}, {}, {}, {}
# Bytes in half a second: a few times what makes a rank busy.
PIECE = 100_000


def kind(table):
    return lambda function: table.setdefault(function.__name__, function)


def connect():
    return socket.create_connection(ADDRESS)


def fetch(link, size):
    link.sendall(b"%d\n" % size)
    while size:
        size -= len(link.recv(size))


def fetch_anew(size):
    with connect() as link:
        fetch(link, size)


def beats(seconds, pause=0.5):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        yield
        time.sleep(pause)


def start(target, *arguments):
    thread = threading.Thread(target=target, args=arguments, daemon=True)
    thread.start()
    return thread


def as_child(name, *arguments):
    code = f"import stall_kinds; stall_kinds.{name}(*{arguments!r})"
    return subprocess.Popen([sys.executable, "-c", code], cwd=Path(__file__).parent)


def scratch():
    return Path(tempfile.mkdtemp())


# Work that makes no progress, but keeps a rank busy.


def save(seconds):
    with tempfile.TemporaryFile(buffering=0) as file:
        for _ in beats(seconds):
            file.write(bytes(PIECE))


def read_a_large_file(seconds):
    with tempfile.TemporaryFile(buffering=0) as file:
        file.truncate(10**9)
        for _ in beats(seconds):
            file.read(PIECE)


def download(seconds):
    with connect() as link:
        for _ in beats(seconds):
            fetch(link, PIECE)


def download_small_objects(seconds):
    for _ in beats(seconds):
        fetch_anew(PIECE)


def hash_blocks(seconds):
    for _ in beats(seconds, 0.01):
        hashlib.pbkdf2_hmac("sha256", b"a", b"b", 100_000)


def beside_a_sleep(work, where):
    def sleep_and_wait(seconds):
        worker = start(work, seconds) if where == "thread" else as_child(work.__name__, seconds)
        time.sleep(seconds)
        worker.join() if where == "thread" else worker.wait()

    WORKS[f"{work.__name__}_in_a_{where}"] = sleep_and_wait


for work in (save, read_a_large_file, download, download_small_objects, hash_blocks):
    kind(WORKS)(work)
    beside_a_sleep(work, "thread")
for work in (save, download, hash_blocks):
    beside_a_sleep(work, "child")


@kind(WORKS)
def read_small_files(seconds):
    for _ in beats(seconds, 0.1):
        Path(os.__file__).read_bytes()


@kind(WORKS)
def compute(seconds):
    for _ in beats(seconds, 0):
        sum(range(50_000))


@kind(WORKS)
def await_a_pool(seconds):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.apply(hash_blocks, [seconds])


@kind(WORKS)
def poll_for_a_download(seconds):
    thread = start(download, seconds)
    while thread.is_alive():
        time.sleep(0.2)


# Hangs, which are ended.


@kind(HANGS)
def sleep():
    time.sleep(999)  # here


@kind(HANGS)
def idle():
    while True:
        time.sleep(0.1)  # here


@kind(HANGS)
def deadlock():
    lock = threading.Lock()
    lock.acquire(), lock.acquire()  # here


@kind(HANGS)
def empty_queue():
    queue.Queue().get()  # here


@kind(HANGS)
def lost_event():
    threading.Event().wait()  # here


@kind(HANGS)
def silent_server():
    connect().recv(1)  # here


@kind(HANGS)
def stuck_thread():
    start(sleep).join()  # here


@kind(HANGS)
def stuck_future():
    concurrent.futures.ThreadPoolExecutor().submit(time.sleep, 999).result()  # here


@kind(HANGS)
def stuck_pool():
    multiprocessing.get_context("fork").Pool(2).apply(sleep)  # here


@kind(HANGS)
def stuck_child():
    subprocess.run(["sleep", "999"], timeout=999)  # here


@kind(HANGS)
def held_gil():
    all(map(ctypes.PyDLL(None).sleep, [999] * 9))  # here


def poll_a_server(seconds):
    for _ in beats(seconds, 1):
        fetch_anew(10)


@kind(HANGS)
def poll_in_vain():
    while not fetch_anew(10):  # here
        time.sleep(0.3)  # here


@kind(HANGS)
def stale_lock_file():
    while not os.path.exists("/never"):  # here
        time.sleep(0.1)  # here


@kind(HANGS)
def wait_aloud():
    while True:
        print("Waiting for the data.", flush=True)  # here
        time.sleep(1)  # here


# Hangs that keep a rank busy, and so are named in a warning but not ended.


@kind(SPINS)
def spin():
    while True:  # here
        sum(range(1000))  # here


# Ticking, which goes on for ever.


def every(pause, tick):
    start(lambda: [tick() for _ in beats(9999, pause)])


@kind(TICKERS)
def keep_alive():
    link = connect()
    every(1, lambda: fetch(link, 60))


@kind(TICKERS)
def monitor():
    import psutil

    own = psutil.Process()
    every(0.5, lambda: (own.children(), [psutil.virtual_memory() for _ in range(15)]))


@kind(TICKERS)
def device_monitor():
    every(1, lambda: subprocess.run("sleep 0.2; cat /proc/meminfo", shell=True, stdout=PIPE))


@kind(TICKERS)
def metrics_file():
    path = scratch() / "metrics.json"
    every(1, lambda: path.write_text("m" * 200))


@kind(TICKERS)
def tracker():
    every(1, lambda: fetch_anew(300))


@kind(TICKERS)
def tracker_service():
    as_child("poll_a_server", 9999)


@kind(TICKERS)
def chatter():
    every(0.2, lambda: logging.warning("still waiting"))


@kind(TICKERS)
def timers():
    timer = threading.Timer(0.5, timers)
    timer.daemon = True
    timer.start()


class Sizes(socketserver.StreamRequestHandler):
    def handle(self):
        with contextlib.suppress(OSError):
            for line in self.rfile:
                self.wfile.write(bytes(int(line)))


if __name__ == "__main__":
    server = socketserver.ThreadingTCPServer(ADDRESS, Sizes)
    if not os.fork():  # It is listening by the time that its shell goes on.
        server.serve_forever()
