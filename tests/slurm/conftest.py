"""A real Slurm on 127.0.0.1: two nodes with two pretend GPUs each. Only `make test-slurm` collects these."""

import os
import secrets
import socket
import stat
import subprocess
import tempfile
import time
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support import wait_until

collect_ignore_glob = [] if find_spec("dask_jobqueue") else ["*"]


def slurm(*words):
    return subprocess.run(words, capture_output=True, text=True).stdout


def is_empty():
    time.sleep(0.1)  # it is polled, and the jobs need the cores
    return not slurm("squeue", "-h")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def write_configuration(folder):
    settings = {
        "ClusterName": "gpujobs",
        "SlurmctldHost": "localhost(127.0.0.1)",
        "SlurmctldPort": free_port(),
        "CommunicationParameters": "NoInAddrAny,NoCtldInAddrAny",
        "SlurmUser": "root",
        "AuthInfo": f"socket={folder}/munge,cred_expire=5",  # which is also how long a requeued job waits
        "StateSaveLocation": f"{folder}/state",
        "SlurmdSpoolDir": f"{folder}/spool-%n",
        "SlurmctldPidFile": f"{folder}/controller.pid",
        "SlurmdPidFile": f"{folder}/%n.pid",
        "ProctrackType": "proctrack/linuxproc",
        "SelectType": "select/cons_tres",
        "SlurmdParameters": "config_overrides",
        "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
        "GresTypes": "gpu",
        "KillWait": 30,
        "PreemptType": "preempt/partition_prio",
        "PreemptMode": "REQUEUE",
    }
    lines, cards = [f"{key}={value}" for key, value in settings.items()], []
    for n, node in enumerate("ab"):
        place = f"NodeHostname=localhost NodeAddr=127.0.0.1 Port={free_port()}"
        lines.append(f"NodeName={node} {place} CPUs=4 RealMemory=4000 Gres=gpu:2")
        cards.append(f"NodeName={node} Name=gpu File={folder}/card[{2 * n}-{2 * n + 1}]")
    lines += ["PartitionName=main Nodes=a,b Default=YES", "PartitionName=closed Nodes=a,b State=DOWN"]
    lines.append("PartitionName=urgent Nodes=a,b PriorityTier=2")
    (folder / "slurm.conf").write_text("\n".join(lines) + "\n")
    (folder / "gres.conf").write_text("\n".join(cards) + "\n")
    for card in range(4):
        os.mknod(folder / f"card{card}", stat.S_IFCHR | 0o666, os.makedev(1, 3))


@pytest.fixture(scope="session")
def slurm_configuration():
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:

        def start(*words):
            log = stack.enter_context(open(folder / f"{words[0]}.log", "ab"))
            process = stack.enter_context(subprocess.Popen(words, stdout=log, stderr=log))
            stack.callback(process.terminate)
            return process

        (folder := Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))).chmod(0o755)
        write_configuration(folder)
        # Without it, Slurm's commands would look for a controller in DNS.
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        (folder / "key").touch(0o600)
        (folder / "key").write_bytes(secrets.token_bytes(64))
        files = [f"--{name}-file={folder}/munge.{name}" for name in ("pid", "seed", "log")]
        munge = start(
            "munged",
            "--foreground",
            "--force",
            f"--socket={folder}/munge",
            f"--key-file={folder}/key",
            *files,
        )
        wait_until((folder / "munge").exists, munge)
        controller = start("slurmctld", "-D")
        for node in "ab":
            start("slurmd", "-D", "-N", node)
        wait_until(
            lambda: slurm("sinfo", "-h", "-N", "-p", "main", "-o", "%T").split() == ["idle"] * 2, controller
        )
        yield str(folder / "slurm.conf")


@pytest.fixture(autouse=True)
def own_slurm(slurm_configuration, simulated_gpus, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", slurm_configuration)
    yield
    slurm("scancel", "--user=root")
    wait_until(is_empty)
