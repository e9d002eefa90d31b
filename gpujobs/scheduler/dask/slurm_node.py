"""What a Slurm job runs: a Dask worker for each card that it was granted. It ends when any of them does."""

import os
import signal
import socket
import subprocess
import sys

from gpujobs.devices.limits import usable_cores

GROUP = "--gpus-per-worker"
_NO_LOCKS = {"DASK_DISTRIBUTED__WORKER__USE_FILE_LOCKING": "False"}
"""The workers' own folders lie on a shared file system, which may have no locks."""


def card_groups(granted: str, size: int) -> list[str]:
    """Without a grant no card is ours, though nothing may keep us off them."""
    cards = [card for card in granted.split(",") if card and card != "NoDevFiles"]
    return [",".join(cards[start : start + size]) for start in range(0, max(1, len(cards) - size + 1), size)]


def main(arguments: list[str]) -> int:
    """The arguments are those of `dask worker`, where a later one overrides an earlier."""
    place = arguments.index(GROUP)
    size, arguments = int(arguments[place + 1]), arguments[:place] + arguments[place + 2 :]
    groups = card_groups(os.environ.get("CUDA_VISIBLE_DEVICES", ""), size)
    cores = min(usable_cores(), int(os.environ.get("SLURM_CPUS_ON_NODE") or usable_cores()))
    workers = []
    for number, cards in enumerate(groups):
        # A job that was requeued has its old id, under which the scheduler may still know a dead worker.
        name = f"{os.environ['SLURM_JOB_ID']}-{socket.gethostname()}-{os.getpid()}-{number}"
        own = [
            "--name",
            name,
            "--nthreads",
            str(max(1, cores // len(groups))),
            "--memory-limit",
            "0",
            "--no-nanny",
        ]
        words = [sys.executable, "-m", "distributed.cli.dask_worker", *arguments, *own, "--no-dashboard"]
        environment = {**os.environ, **_NO_LOCKS, "CUDA_VISIBLE_DEVICES": cards}
        workers.append(subprocess.Popen([*words, "--dashboard-address", "127.0.0.1:0"], env=environment))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        return os.waitstatus_to_exitcode(os.wait()[1])
    finally:
        for worker in workers:
            worker.kill()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
