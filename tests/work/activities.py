"""Things that a rank may do for a long time: honest work, and ways of being parked that resemble it.

Each is a function of the moment at which to end. A line that ends with a comment "here" is the one to be shown.
"""

import asyncio
import concurrent.futures
import fcntl
import gzip
import json
import mmap
import multiprocessing
import os
import queue
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import filelock
import torch
from torch.utils.file_baton import FileBaton

WORKING, PARKED = {}, {}


def working(function):
    WORKING[function.__name__] = function
    return function


def parked(cause="", says=()):
    """`cause` is that of every setting, where it is more exact than "parked"."""

    def add(function):
        function.cause, function.says = cause, says
        PARKED[function.__name__] = function
        return function

    return add


def until(end, pause=0.0):
    while time.time() < end:
        yield
        time.sleep(pause) if pause else None


def python(code, *arguments):
    return [sys.executable, "-S", "-c", "import fcntl, os, socket, sys, time\n" + code, *map(str, arguments)]


def outside(code, *arguments):
    """Starts a process that is no descendant, and returns once it has printed a line."""
    command = python("os.fork() and os._exit(0)\n" + code, *arguments)
    process = subprocess.Popen(command, stdout=subprocess.PIPE, env={})
    process.wait()
    Path("holder").write_bytes(process.stdout.readline().strip())


def serve(size, pause, end):
    """Returns the port of a web server outside the job, which sends `size` bytes at a time."""
    outside(
        "server = socket.create_server(('127.0.0.1', 0)); print(server.getsockname()[1], flush=True)\n"
        "client = server.accept()[0]; client.recv(999); client.sendall(b'HTTP/1.0 200 OK\\r\\n\\r\\n')\n"
        f"while time.time() < {end}: client.sendall(bytes({size})); time.sleep({pause})"
    )
    return int(Path("holder").read_text())


def fetch(port):
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
        while connection.recv(1 << 16):  # here
            pass


def in_background(function, pause):
    def repeat():
        while True:
            function()
            time.sleep(pause)

    threading.Thread(target=repeat, daemon=True).start()


def spin(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(2000))


def spin_until(end):
    for _ in until(end, 0.03):
        spin(0.01)


def append_until(end, size, pause):
    with open("shard.bin", "ab", buffering=0) as file:
        for _ in until(end, pause):
            file.write(bytes(size))


@working
def evaluation(end):
    model = torch.nn.Linear(8, 8)
    for _ in until(end, 0.03):
        for _ in range(100):
            json.dumps(model(torch.randn(4, 8)).tolist())


@working
def checkpoint_on_a_slow_disk(end):
    with open("checkpoint.pt", "wb") as file:
        for _ in until(end, 0.7):
            file.write(bytes(1 << 16))
            file.flush()
            os.fsync(file.fileno())


@working
def many_small_files(end):
    for number, _ in enumerate(until(end, 0.2)):
        torch.save(torch.ones(300), f"part-{number}.pt")


@working
def slow_read(end):
    Path("weights").write_bytes(bytes(1 << 20))
    with open("weights", "rb", buffering=0) as file:
        for _ in until(end, 0.5):
            file.read(4096)


@working
def slow_read_through_a_mapping(end):
    with open("weights", "wb+") as file:
        file.truncate(1 << 30)
        mapped, tensors = mmap.mmap(file.fileno(), 0), []
        for number, _ in enumerate(until(end, 0.3)):
            tensors.append(mapped[number << 20 : (number + 1) << 20])


@working
def unpacking(end):
    packed = gzip.compress(os.urandom(1000) * 8000)
    for _ in until(end, 0.1):
        gzip.decompress(packed)


@working
def slow_download(end):
    fetch(serve(1024, 0.2, end))


@working
def download_on_a_pool_of_threads(end):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(fetch, serve(1024, 0.2, end)).result()


@working
def download_by_curl(end):
    url = f"http://127.0.0.1:{serve(1024, 0.2, end)}/"
    subprocess.run(["curl", "--silent", "--noproxy", "*", "--output", "weights", url], check=True)


@working
def download_with_asyncio(end):
    async def download(port):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"GET / HTTP/1.0\r\n\r\n")
        while await reader.read(1 << 16):
            pass

    asyncio.run(download(serve(2048, 0.2, end)))


@working
def compiler_in_a_grandchild(end):
    code = f"while time.time() < {end}: sum(range(10**6)); time.sleep(0.03)"
    subprocess.run(["sh", "-c", '"$@"; true', "sh", *python(code)], check=True)


@working
def many_short_compilers(end):
    Path("kernel.c").write_text('#include <stdio.h>\nint main(void) { return puts(""); }\n')
    for _ in until(end, 0.2):
        subprocess.run(["cc", "-O2", "-c", "kernel.c"], check=True)


@working
def child_that_writes_slowly(end):
    code = (
        f"file = open('shard', 'wb', 0)\nwhile time.time() < {end}: file.write(bytes(1024)); time.sleep(0.2)"
    )
    subprocess.run(python(code), check=True)


@working
def pool_of_processes(end):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        pool.map(spin_until, [end])


@working
def checkpoint_on_a_thread(end):
    thread = threading.Thread(target=append_until, args=(end, 4096, 0.3))
    thread.start()
    thread.join()


@working
def polls_for_a_child_that_works(end):
    child = subprocess.Popen(python(f"while time.time() < {end}: sum(range(10**6)); time.sleep(0.03)"))
    while child.poll() is None:
        time.sleep(0.1)


@working
def work_in_bursts(end):
    for _ in until(end, 2.0):
        spin(0.2)


@working
def behind_a_lock_whose_holder_works(end):
    outside(
        "fcntl.flock(file := open('model.lock', 'w'), fcntl.LOCK_EX); print(os.getpid(), flush=True)\n"
        f"while time.time() < {end}: sum(range(10**6)); time.sleep(0.03)"
    )
    filelock.FileLock("model.lock").acquire()


@working
def behind_a_lock_whose_holder_downloads_slowly(end):
    outside(
        "fcntl.flock(file := open('model.lock', 'w'), fcntl.LOCK_EX); print(os.getpid(), flush=True)\n"
        f"part = open('part', 'wb', 0)\nwhile time.time() < {end}: part.write(bytes(2048)); time.sleep(0.2)"
    )
    filelock.FileLock("model.lock").acquire()


@working
def behind_a_build_on_another_host(end):
    """Nobody here has the lock open, and only the files beside it show the build."""
    os.makedirs("build/objects")
    Path("build/lock").touch()
    outside(
        "print(os.getpid(), flush=True)\n"
        f"while time.time() < {end}: open('build/objects/kernel.o', 'a').write('x'); time.sleep(0.5)\n"
        "os.remove('build/lock')"
    )
    FileBaton("build/lock").wait()


@parked()
def sleep(_):
    time.sleep(999)  # here


@parked()
def polls_for_a_file(_):
    while not os.path.exists("ready"): time.sleep(0.001)  # here  # fmt: skip  # noqa: E701


@parked()
def polls_and_logs(_):
    Path("status.json").write_text('{"ready": false}')
    while not json.loads(Path("status.json").read_text())["ready"]:
        print(time.ctime(), "still waiting for the data set", flush=True)
        time.sleep(0.1)  # here


@parked()
def retries_a_connection(_):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        while socket.socket().connect_ex(closed.getsockname()):
            time.sleep(0.05)  # here


@parked()
def download_that_has_stalled(_):
    fetch(serve(1 << 16, 999, time.time() + 999))


@parked()
def child_that_hangs(_):
    subprocess.run(python("time.sleep(999)"), check=True)  # here


@parked()
def pipe_that_nobody_writes(_):
    os.mkfifo("weights")
    Path("weights").read_bytes()  # here


@parked()
def queue_beside_a_monitor(_):
    def report():
        with open("metrics.jsonl", "a") as file:
            print(json.dumps(Path("/proc/meminfo").read_text()), file=file)
        spin(0.005)

    in_background(report, 0.5)
    queue.Queue().get()  # here


@parked()
def hung_thread_beside_a_monitor(_):
    in_background(lambda: Path("/proc/meminfo").read_text(), 0.5)
    thread = threading.Thread(target=time.sleep, args=(999,))
    thread.start()
    thread.join()  # here


def hold(name, how="flock"):
    outside(
        f"fcntl.{how}(file := open({name!r}, 'w'), fcntl.LOCK_EX); print(os.getpid(), flush=True); time.sleep(999)"
    )


@parked("file_lock", says=("/cache.db", "pid HOLDER"))
def flock_held_outside(_):
    hold("cache.db")
    with open("cache.db") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # here


@parked("file_lock", says=("/cache.db", "pid HOLDER"))
def fcntl_held_outside(_):
    hold("cache.db", "lockf")
    with open("cache.db", "w") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)  # here


@parked("file_lock", says=("/model.lock", "pid HOLDER"))
def filelock_held_outside(_):
    hold("model.lock")
    filelock.FileLock("model.lock").acquire()  # here


@parked("file_lock", says=("/model.lock", "pid HOLDER"))
def filelock_on_a_pool_of_threads(_):
    """As the Hugging Face Hub's downloads do."""
    hold("model.lock")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(filelock.FileLock("model.lock").acquire).result()  # here


@parked("file_lock", says=("/cache.db", "pid HOLDER"))
def child_behind_a_lock(_):
    hold("cache.db")
    subprocess.run(python("fcntl.flock(file := open('cache.db'), fcntl.LOCK_EX)"), check=True)  # here


@parked("stale_lock", says=("/model.lock",))
def stale_soft_filelock(_):
    Path("model.lock").write_text("4194000\nanother-host\n")  # some releases break an empty one
    filelock.SoftFileLock("model.lock").acquire()  # here


@parked("stale_lock", says=("/build/lock",))
def stale_lock_of_an_extension(_):
    from torch.utils import cpp_extension

    os.mkdir("build")
    Path("build/lock").touch()
    cpp_extension.load_inline("kernel", "", build_directory="build")  # here


@parked("stale_lock", says=("/kernel.lock",))
def left_over_from_a_crash(_):
    """A lock of the program's own making, beside the job's log."""
    path = os.path.abspath("kernel.lock")
    Path(path).touch()
    while True:
        try:
            return os.open(path, os.O_CREAT | os.O_EXCL)
        except FileExistsError:
            print("waiting for the build", flush=True)
            time.sleep(0.1)  # here
