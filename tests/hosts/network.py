"""Hosts that share one folder and nothing else: each has its own network, processes, /tmp and /dev/shm.

The scheduler's host has the bridge that joins them, so no interface of the machine itself is touched.
"""

import itertools
import os
import pickle
import secrets
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import cloudpickle
import psutil

from tests.support import GPUJOBS, ROOT, wait_until

UNSHARE = ["unshare", "--net", "--mount", "--ipc", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
SCHEDULER = "tcp://10.77.0.1:8786"
# The folders that stay are opened first, since they may lie in /tmp. All ends when stdin is closed.
_BOOT = """
import os, socket, subprocess, sys
socket.sethostname(sys.argv[1])
kept = {path: os.open(path, os.O_RDONLY) for path in sys.argv[2:]}
for folder in ("/tmp", "/dev/shm"):
    subprocess.run(["mount", "-t", "tmpfs", "own", folder], check=True)
for path, fd in kept.items():
    os.makedirs(path, exist_ok=True)
    subprocess.run(["mount", "--no-canonicalize", "--bind", f"/proc/1/fd/{fd}", path], check=True)
import signal
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
print("up", flush=True)
sys.stdin.read()
"""
_CALL = """
import pickle, sys
from pathlib import Path
file = Path(sys.argv[1])
function, args = pickle.loads(file.read_bytes())
file.write_bytes(pickle.dumps(function(*args)))
"""


class Host:
    def __init__(self, name, shared):
        self.name, self._shared, self._children = name, shared, []
        words = [*UNSHARE, sys.executable, "-c", _BOOT, name, ROOT, os.path.realpath(sys.prefix), shared]
        self._holder = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline() == b"up\n"
        self.pid = psutil.Process(self._holder.pid).children()[0].pid
        self.run("ip", "link", "set", "lo", "up")

    def start(self, *words, cwd=None, env=None, **options):
        enter = ["nsenter", f"--target={self.pid}", "--net", "--mount", "--ipc", "--uts", "--pid"]
        variables = {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")])),
            "AWS_EC2_METADATA_DISABLED": "true",
            "CUDA_VISIBLE_DEVICES": "",
            "PATH": os.environ["PATH"],
            "HOME": "/tmp",
            "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
        }
        words = [*enter, "env", f"--chdir={cwd or '/'}", *map(str, words)]
        self._children.append(subprocess.Popen(words, env=variables | (env or {}), text=True, **options))
        return self._children[-1]

    def run(self, *words):
        assert self.start(*words).wait() == 0

    def gpujobs(self, *words, cwd=None):
        """The exit code and stderr of a command on the cluster."""
        words = [*GPUJOBS, words[0], "--cluster", SCHEDULER, *words[1:]]
        process = self.start(*words, cwd=cwd or Path.cwd(), stderr=subprocess.PIPE)
        said = process.communicate()[1]
        return process.returncode, said

    def begin(self, function, *args, cwd=None):
        """Start a call in a process of this host. The process has `.result()`."""
        (file := self._shared / f"call-{secrets.token_hex(4)}").write_bytes(
            cloudpickle.dumps((function, args))
        )
        process = self.start(sys.executable, "-c", _CALL, file, cwd=cwd or Path.cwd())

        def result():
            assert process.wait() == 0
            return pickle.loads(file.read_bytes())

        process.result = result
        return process

    def call(self, function, *args, cwd=None):
        return self.begin(function, *args, cwd=cwd).result()

    def path(self, path):
        """How the test reaches one of this host's own files."""
        return Path(f"/proc/{self.pid}/root{path}")

    def traffic(self):
        """The bytes that its link has received and sent."""
        lines = Path(f"/proc/{self.pid}/net/dev").read_text().splitlines()
        counts = next(line for line in lines if "eth0:" in line).partition(":")[2].split()
        return int(counts[0]), int(counts[8])

    def power_off(self):
        self._holder.stdin.close()
        for process in (*self._children, self._holder):
            process.wait()


class Network(ExitStack):
    """Has `.caller`, and `.hosts`, which have two workers each."""

    def __init__(self, shared):
        super().__init__()
        self.shared, self._numbers = shared, itertools.count(2)

    def open(self):
        self.switch = self._boot("switch")
        self.switch.run("ip", "link", "add", "name", "lan", "type", "bridge")
        self.switch.run("ip", "address", "add", "10.77.0.1/24", "dev", "lan")
        self.switch.run("ip", "link", "set", "lan", "up")
        # The scheduler has no gpujobs.
        self.switch.path("/tmp/gpujobs.py").write_text("raise ImportError")
        self._dask(self.switch, "scheduler", "--host", "10.77.0.1", "--port", "8786", PYTHONPATH="/tmp")
        self.caller = self.add_host("caller", 0)
        self.hosts = [self.add_host(name, 2) for name in ("north", "south")]

    def add_host(self, name, workers, **variables):
        host, address = self._boot(name), f"10.77.0.{next(self._numbers)}"
        # Outside the switch's own processes, where the host's has a number.
        pair = ["ip", "link", "add", "name", name, "type", "veth", "peer", "name", "eth0", "netns", host.pid]
        subprocess.run(["nsenter", f"--target={self.switch.pid}", "--net", *map(str, pair)], check=True)
        self.switch.run("ip", "link", "set", name, "master", "lan", "up")
        host.run("ip", "address", "add", f"{address}/24", "dev", "eth0")
        host.run("ip", "link", "set", "eth0", "up")
        options = ["--host", address, "--no-nanny", "--nthreads", "1", "--memory-limit", "0"]
        started = [self._dask(host, "worker", SCHEDULER, *options, **variables) for _ in range(workers)]
        for process in started:
            wait_until(lambda: self.log(host).count("Registered to") >= workers, process)
        return host

    def unplug(self, host):
        """Its packets go nowhere, and nobody is told."""
        self.switch.run("ip", "link", "set", host.name, "down")

    def remove(self, host):
        """Return once the scheduler has dropped its workers."""
        host.power_off()
        for line in self.log(host).splitlines():
            if address := line.partition("Start worker at:")[2].strip():
                wait_until(lambda gone=f"Remove worker addr: {address}": gone in self.log(self.switch))

    def log(self, host):
        return (self.shared / f"{host.name}.log").read_text()

    def _boot(self, name):
        self.callback((host := Host(name, self.shared)).power_off)
        return host

    def _dask(self, host, kind, *options, **variables):
        words = [sys.executable, "-m", f"distributed.cli.dask_{kind}", *options]
        with open(self.shared / f"{host.name}.log", "a") as log:
            quiet = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
            return host.start(*words, *quiet, env=variables, stdout=log, stderr=log)
