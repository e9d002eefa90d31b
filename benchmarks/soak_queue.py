"""`python -m benchmarks.soak_queue`: 20 commands compete for 8 simulated cards, and are killed at random.

Five are queues, whose schedulers are killed. The others are `gpujobs run` on `free` or `free:2`, which are
killed whole and then repeated. Each job locks a file for each of its cards, and so notices another job on it.
"""

import argparse
import json
import random
import time
from collections import Counter
from contextlib import suppress

import psutil

from benchmarks.simulated_machine import Machine, simulated_machine

CARDS, QUEUES, RUNS = 8, 5, 15
JOB = """
for card in ${CUDA_VISIBLE_DEVICES//,/ }; do
    exec {fd}>> "$card"
    flock -n $fd || echo "$card $1" >> twice
done
sleep 0.$((RANDOM % 3))$((RANDOM % 10))
echo "$1" >> ran
"""


def grid(name: str, jobs: int) -> list[str]:
    return ["--grid", "n=" + ",".join(map(str, range(jobs))), "--", "bash", "job.sh", f"{name}-{{n}}"]


def schedulers(machine: Machine) -> list[psutil.Process]:
    """Only those of this soak's own queues."""
    titles = ((each, each.info["cmdline"] or []) for each in psutil.process_iter(["cmdline"]))
    return [
        p
        for p, words in titles
        if words[:1] == ["gpujobs-queue"] and words[1].startswith(f"{machine.folder}/")
    ]


def soak(machine: Machine, jobs: int, rng: random.Random) -> str:
    (machine.folder / "job.sh").write_text(JOB)
    homes, kills = [f"queue{n}" for n in range(QUEUES)], Counter[str]()
    for home in homes:
        for gpus, count in ((1, jobs), (rng.choice([2, 4, CARDS]), jobs // 10)):
            machine.run("submit", "--gpus", gpus, *grid(f"{home}-{gpus}", count), home=home)

    def start(n: int):
        return machine.start("run", "-q", "--devices", "free" if n % 3 else "free:2", *grid(f"run{n}", jobs))

    runs = {n: start(n) for n in range(RUNS)}
    waits = [machine.start("wait", home=home) for home in homes]
    while runs or any(each.poll() is None for each in waits):
        time.sleep(rng.random() / 2)
        for n in [n for n, process in runs.items() if process.poll() is not None]:
            assert runs.pop(n).returncode == 0, f"run {n} failed"
        if runs and rng.random() < 0.3:
            runs[n := rng.choice(sorted(runs))].kill()
            runs[n].communicate()
            runs[n] = start(n)
            kills["runs"] += 1
        elif found := schedulers(machine):
            with suppress(psutil.Error):
                rng.choice(found).kill()
                kills["schedulers"] += 1
    ran = Counter((machine.folder / "ran").read_text().split())
    queued = [job for home in homes for job in json.loads(machine.run("queue", "--json", home=home))]
    twice = machine.folder / "twice"
    assert not twice.exists(), f"held twice:\n{twice.read_text()}"
    assert all(job["state"] == "done" and ran[job["arguments"][-1]] == 1 for job in queued)
    assert all(ran[f"run{n}-{job}"] for n in range(RUNS) for job in range(jobs))
    return (
        f"{len(queued):,} queued jobs ran once each and {RUNS * jobs:,} of runs finished, through "
        f"{kills['schedulers']} killed schedulers and {kills['runs']} killed runs; no card was held twice"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak_queue")
    parser.add_argument("--jobs", type=int, default=100, help="for each command")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with simulated_machine(CARDS) as machine:
        print(soak(machine, args.jobs, random.Random(args.seed)))


if __name__ == "__main__":
    main()
