"""Shell commands and the queue, beside task-spooler (Debian's `task-spooler`)."""

import os
import shutil
import statistics
import subprocess
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from benchmarks.harness import Row, alternate, speedup, timed
from benchmarks.simulated_machine import GPUJOBS, simulated_machine

COMMANDS = 500
SPOOLER = f"tsp -S 2; for n in $(seq {COMMANDS}); do tsp true $n; done; tsp -w; tsp -K"


def commands(rounds):
    """Each side starts from nothing, and keeps a log for every command."""
    if not shutil.which("tsp"):
        raise SystemExit("this needs task-spooler")

    def race(script):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "jobs.txt").write_text("".join(f"true {n}\n" for n in range(COMMANDS)))
            own = {"TS_SOCKET": f"{folder}/socket", "TMPDIR": folder, "CUDA_VISIBLE_DEVICES": ""}
            own |= {"GPUJOBS_HOME": folder, "GPUJOBS_LOCKS": f"{folder}/locks"}
            options = {"cwd": folder, "env": os.environ | own, "stdout": subprocess.DEVNULL, "check": True}
            return timed(lambda: subprocess.run(["bash", "-ec", script], **options))()

    ours, values = " ".join(GPUJOBS), ",".join(map(str, range(COMMANDS)))
    scripts = {
        "gpujobs": f"{ours} run jobs.txt --devices cpu cpu -q",
        "task-spooler": SPOOLER,
        "submit --grid": f"{ours} submit --devices cpu cpu --grid n={values} -- true {{n}}; {ours} wait",
    }
    seconds = alternate(
        {name: lambda script=script: race(script) for name, script in scripts.items()}, rounds
    )
    yield speedup(f"{COMMANDS} × `true`, two slots", seconds, "task-spooler", 1)


def handover(rounds, jobs=20):
    """From a job's last command to the next job's first, on one card."""
    script = "date +%s.%N >> times; sleep 0.3; date +%s.%N >> times; : {n}"
    grid = ["--grid", "n=" + ",".join(map(str, range(jobs))), "--", "sh", "-c", script]
    for title, homes in (("within a queue", ["a"]), ("between two users' queues", ["a", "b"])):
        with simulated_machine(1) as machine:
            for home in homes:
                machine.run("submit", *grid, home=home)
            for home in homes:
                machine.run("wait", home=home)
            times = [*map(float, (machine.folder / "times").read_text().split())]
        gaps = [start - end for end, start in pairwise(times)][1::2]
        figures = f"median {statistics.median(gaps) * 1000:.0f} ms of {len(gaps)}"
        yield Row(
            f"a freed card's next job, {title}",
            figures,
            f"{max(gaps):.3f} s at most",
            "0.2 s",
            max(gaps) <= 0.2,
        )


def listing(rounds, jobs=10_000):
    with simulated_machine(1) as machine:
        machine.run("submit", "--", "sleep", "1000")
        machine.run("submit", "--grid", "n=" + ",".join(map(str, range(jobs))), "--", "echo", "--seed", "{n}")
        time.sleep(0.5)
        forms = {f"queue {flag}".strip(): flag.split() for flag in ("", "--all", "--json")}
        seconds = alternate(
            {n: timed(lambda f=f: machine.run("queue", *f)) for n, f in forms.items()}, rounds
        )
        machine.run("cancel", "--all")
    for name, taken in seconds.items():
        yield Row(f"`{name}` with {jobs:,} jobs", "", f"{taken:.2f} s", "1 s", taken < 1)


BENCHMARKS = {"commands": commands, "handover": handover, "listing": listing}
