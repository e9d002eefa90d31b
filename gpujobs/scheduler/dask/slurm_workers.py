"""Keeps a cluster's workers alive under Slurm: in jobs that we submit, or in the caller's allocation."""

import os
import re
import shlex
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gpujobs.devices import PLACEMENT_VARIABLES
from gpujobs.errors import GpujobsError, InputError
from gpujobs.log.files import run_afterwards
from gpujobs.scheduler.shell.execute import last_lines
from gpujobs.text import counted, note

MOST_FAILURES = 3
"""So many jobs in a row that end without ever having connected end the run."""
LOOK_SECONDS, LONGEST_PAUSE = 0.2, 15.0
"""Slurm is asked ever more rarely while nothing changes, since its controller is everybody's."""
ANSWER_SECONDS = 120.0
"""How long Slurm may take to answer, and may go on refusing jobs while a run has none left."""
_HIDES_JOBS = re.compile(r"(SQUEUE|SCANCEL)_.*|SBATCH_WAIT")
_OF_THE_CALLERS_JOB = re.compile(r"(SLURM|SRUN)_(?!CONF|JWT|CLUSTERS).*")


def _environment() -> dict[str, str]:
    """Without the caller's own cards, threads and tasks, which Slurm would pass on or take as options."""
    ours = PLACEMENT_VARIABLES if "GPUJOBS_CORES" in os.environ else ("CUDA_VISIBLE_DEVICES",)
    dropped = {*ours, *filter(_HIDES_JOBS.fullmatch, os.environ)}
    dropped.update(filter(_OF_THE_CALLERS_JOB.fullmatch, os.environ) if "SLURM_JOB_ID" in os.environ else ())
    return {name: value for name, value in os.environ.items() if name not in dropped}


def _ask(*words: str, script: str = "") -> subprocess.CompletedProcess[str]:
    """Out of the terminal's reach, so that Ctrl-C isn't taken for Slurm's answer."""
    options: dict[str, Any] = {"env": _environment(), "start_new_session": True, "errors": "surrogateescape"}
    try:
        return subprocess.run(words, input=script, capture_output=True, timeout=ANSWER_SECONDS, **options)
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(words, 1, "", f"{words[0]} gave no answer")


class Jobs:
    """They are known by their name, so that one whose submission went unanswered is cancelled too."""

    def __init__(
        self, script: str, workers: Callable[[], set[str]], count: int, name: str, logs: Path
    ) -> None:
        """`workers` gives the names of those that are connected, each of which begins with its job's id."""
        self._script, self._workers, self._count, self._name, self._logs = script, workers, count, name, logs
        self._own = [f"--name={name}", f"--user={os.geteuid()}"]
        self._alive: set[str] = set()
        self._connected: set[str] = set()
        self._failures, self._pause, self._next_question = 0, LOOK_SECONDS, 0.0
        self._had_jobs_at = time.monotonic()
        self._names: set[str] = set()
        self._told: set[str] = set()

    @contextmanager
    def running(self) -> Iterator[None]:
        unset = [f"--unset={name}" for name in filter(_HIDES_JOBS.fullmatch, os.environ)]
        with run_afterwards("env", *unset, "scancel", *self._own):
            if (refusal := self._submit()) and not self._alive:
                raise InputError(refusal)
            note(f"submitted {counted(len(self._alive), 'Slurm jobs')} called {self._name}")
            self._tell(refusal)  # a limit on a user's jobs may refuse only the later ones
            yield

    def _submit(self) -> str:
        """Make up the number of jobs. Returns Slurm's refusal, if there is one."""
        # As options, these prevail over the user's directives and SBATCH_ variables.
        log = f"{self._logs}/{self._name}".replace("%", "%%")
        options = [f"--job-name={self._name}", f"--output={log}-%j.out", f"--error={log}-%j.err"]
        options.append("--open-mode=append")  # a requeued job keeps its id
        while len(self._alive) < self._count:
            if (answer := _ask("sbatch", "--parsable", *options, script=self._script)).returncode:
                return f"Slurm refused a job: {' '.join(answer.stderr.split())}"
            self._alive.add(answer.stdout.strip().splitlines()[-1].partition(";")[0])
        return ""

    def look(self) -> None:
        if (names := self._workers()) != self._names:
            self._failures *= names <= self._names
            self._connected.update(name.partition("-")[0] for name in names)
            self._names, self._pause, self._next_question = names, LOOK_SECONDS, 0.0
        if time.monotonic() >= self._next_question:
            self._follow_queue()
            self._pause = min(LONGEST_PAUSE, 1.5 * self._pause)
            self._next_question = time.monotonic() + self._pause

    def _follow_queue(self) -> None:
        answer = _ask("squeue", *self._own, "--all", "--noheader", "--format=%i|%T|%r")
        if answer.returncode:  # a busy controller; the jobs are as they were
            self._tell("" if self._names else f"Slurm can't be asked: {' '.join(answer.stderr.split())}")
            return
        rows = [line.split("|", 2) for line in answer.stdout.splitlines() if line.count("|") >= 2]
        states = {id: (state, reason) for id, state, reason in rows}
        self._had_jobs_at = time.monotonic() if self._alive else self._had_jobs_at
        ended, self._alive = self._alive - states.keys(), set(states)
        for id in sorted(ended - self._connected):
            self._failures += 1
            if self._failures >= MOST_FAILURES and not self._names:
                raise GpujobsError(
                    f"Slurm's jobs end before their workers connect. Job {id} wrote:\n{self._log(id)}"
                )
        for state, reason in () if self._names else set(states.values()):
            if state == "PENDING" and reason != "None":
                self._tell(f"waiting for Slurm, whose reason is: {reason}")
        if (self._failures < MOST_FAILURES or not self._names) and (refusal := self._submit()):
            if not self._alive and time.monotonic() - self._had_jobs_at > ANSWER_SECONDS:
                raise GpujobsError(refusal)
            self._tell(refusal)

    def _log(self, id: str) -> str:
        tail = last_lines(f"{self._logs}/{self._name}-{id}.err")
        return tail or f"nothing in {self._logs}; do the nodes see it?"

    def _tell(self, text: str) -> None:
        if text and text not in self._told:
            self._told.add(text)
            note(text)


def cards_in(gres: str) -> int:
    """From a node's line in `scontrol show job --details`, as in `GRES=gpu:a100:2(IDX:0-1)`."""
    return sum(map(int, re.findall(r"\bgpu(?::[^:,(\s]+)?:(\d+)\(IDX", gres)))


class Allocation:
    """A step on each node, with all that the allocation has there.

    A single step for all the nodes would get only some of the cards, if asked for by task or by job.
    """

    def __init__(self, script: str, job: str, folder: Path) -> None:
        self._command = [*shlex.split(script.partition("\n")[0].removeprefix("#!")), "-c", script]
        self._job, self._log = job, folder / "srun.log"
        self._cards: dict[str, int] = {}
        self._steps: dict[str, subprocess.Popen[bytes]] = {}
        self._endings: Counter[str] = Counter()

    @contextmanager
    def running(self) -> Iterator[None]:
        answer = _ask("scontrol", "show", "job", "--details", self._job)
        for nodes, rest in re.findall(r"^\s+Nodes=(\S+) (CPU_IDs=.*)", answer.stdout, re.MULTILINE):
            names = _ask("scontrol", "show", "hostnames", nodes).stdout.split()
            self._cards |= dict.fromkeys(names, cards_in(rest))
        if not self._cards:
            raise InputError(
                f"SLURM_JOB_ID names job {self._job}, but Slurm shows no nodes for it "
                f"({answer.stderr.strip() or 'has it ended?'}); --slurm jobs=N submits jobs instead"
            )
        try:
            for node in self._cards:
                self._start(node)
            note(f"using the {counted(len(self._cards), 'nodes')} of this allocation")
            yield
        finally:
            for step in self._steps.values():
                step.terminate()
            for step in self._steps.values():
                step.wait()

    def _start(self, node: str) -> None:
        place = [f"--jobid={os.environ['SLURM_JOB_ID']}", f"--nodelist={node}", "--nodes=1", "--ntasks=1"]
        cards = [f"--gpus={self._cards[node]}"] if self._cards[node] else []
        words = [
            "srun",
            *place,
            *cards,
            "--whole",
            "--overlap",
            "--cpu-bind=none",
            "--mpi=none",
            *self._command,
        ]
        with open(self._log, "ab") as log:
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self._steps[node] = subprocess.Popen(words, env=_environment(), start_new_session=True, **streams)

    def look(self) -> None:
        for node in [node for node, step in self._steps.items() if step.poll() is not None]:
            self._endings[node] += 1
            if self._endings[node] < MOST_FAILURES:
                self._start(node)
                continue
            del self._steps[node]
            if not self._steps:
                raise GpujobsError(
                    f"the workers in this allocation have ended:\n{last_lines(str(self._log))}"
                )
            note(f"the workers on {node} have ended {MOST_FAILURES} times; going on without it")
