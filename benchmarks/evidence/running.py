"""Running steps within their limits, and reading their rows. Tests run side by side, and benchmarks alone."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from benchmarks.evidence.machine import OPTIONAL
from benchmarks.evidence.steps import ROOT, Step, files_of

GRACE = 5.0
"""Seconds for killed processes to end. One that is stuck in the driver never does."""
SHORTEST = 10.0
"""No step is begun with fewer seconds left."""
OUT_OF_TIME = "the run's time was up"
_CHECK_ROW = re.compile(r"^(\S.*?) +(ok|skipped|FAILED) +[\d.]+ s +(.*)$", re.MULTILINE)
_BENCHMARK_ROW = re.compile(r"^\| (.*) \| (.*) \| (.*) \| (.*) \| (met|MISSED|not judged) \|$", re.MULTILINE)
_NO_TESTS = 5


def command(step: Step, missing: dict[str, str], real: bool) -> list[str]:
    if step.benchmark:
        return [
            sys.executable,
            "-m",
            "benchmarks",
            step.benchmark,
            "--rounds",
            str(step.rounds if real else 1),
        ]
    if step.tests is None:
        return [sys.executable, "-m", "gpujobs", "devices", "--check"]
    options = ["-p", "benchmarks.evidence.pytest_rows", f"--evidence-step={step.name}", "-m", "gpu", "-v"]
    options += ["-p", "no:cacheprovider", "--tb=short", "--continue-on-collection-errors"]
    if "pytest_timeout" not in missing:  # a test that hangs then leaves time for the others
        options += ["-p", "pytest_timeout", f"--timeout={step.limit * 0.6:g}"]
    return [sys.executable, "-m", "pytest", *options, *files_of(step)]


def environment(step: Step, real: bool) -> dict[str, str]:
    path = [ROOT, *(Path(each).absolute() for each in os.getenv("PYTHONPATH", "").split(os.pathsep) if each)]
    settings = {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    settings |= {"GPUJOBS_REQUIRE_GPU": str(int(real)), "PYTEST_ADDOPTS": ""}
    if not real:
        settings |= {"GPUJOBS_REHEARSAL": "1", "CUDA_VISIBLE_DEVICES": ""}
        if step.simulated:
            settings |= {"SIMULATED_GPUS": "1", "CUDA_VISIBLE_DEVICES": "GPU-simulated-0"}
            path.insert(0, ROOT / "tests" / "cupy_on_host")
    return os.environ | settings | {"PYTHONPATH": os.pathsep.join(map(str, path))}


class Running:
    def __init__(self, step: Step, limit: float, missing: dict[str, str], real: bool) -> None:
        self.step, self.limit, self.missing, self.began = step, limit, missing, time.monotonic()
        self._scratch = tempfile.TemporaryDirectory(prefix="evidence-", ignore_cleanup_errors=True)
        self._log, self._rows = (Path(self._scratch.name, name) for name in ("log", "rows"))
        self._rows.touch()
        places = {"TMPDIR": self._scratch.name, "EVIDENCE_ROWS": str(self._rows)}
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.evidence.supervisor", *command(step, missing, real)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=ROOT,
                env=environment(step, real) | places,
                start_new_session=True,
            )

    def is_over(self) -> bool:
        return self._process.poll() is not None or time.monotonic() > self.began + self.limit

    def finish(self) -> dict:
        code, seconds = self._process.poll(), time.monotonic() - self.began
        self._process.stdin.close()
        while self._process.poll() is None and time.monotonic() < self.began + seconds + GRACE:
            time.sleep(0.02)
        with self._scratch:
            output = self._log.read_text(errors="replace")
            rows = self._read_rows(output)
        failed = any(row["verdict"] == "FAILED" for row in rows)
        explained = {0: bool(rows), 1: failed, _NO_TESTS: self.step.tests is not None}
        rows = [self._excused(row) for row in rows]
        if code is None and self.limit < self.step.limit:
            rows.append({"name": "the rest", "verdict": "skipped", "detail": OUT_OF_TIME})
        elif code is None:
            rows.append({"name": f"stopped after {seconds:.0f} s", "verdict": "unfinished", "detail": ""})
        elif not explained.get(code):
            rows.append({"name": f"ended with code {code}", "verdict": "FAILED", "detail": ""})
        return {"seconds": round(seconds, 1), "rows": rows, "output": output[-6000:]}

    def _read_rows(self, output: str) -> list[dict]:
        if self.step.benchmark:
            keys = ("name", "detail", "result", "target", "verdict")
            return [dict(zip(keys, row, strict=True)) for row in _BENCHMARK_ROW.findall(output)]
        if self.step.tests is None:
            keys = ("name", "verdict", "detail")
            return [dict(zip(keys, row, strict=True)) for row in _CHECK_ROW.findall(output)]
        return [json.loads(line) for line in self._rows.read_text().split("\n")[:-1]]

    def _excused(self, row: dict) -> dict:
        """The check fails a framework that is built without CUDA, which says nothing of gpujobs."""
        for name, title in OPTIONAL.items():
            if name in self.missing and row["name"].endswith(f", {title}"):
                return row | {"verdict": "skipped", "detail": self.missing[name]}
        return row


def run_steps(
    steps: Iterable[Step], deadline: float, lanes: int, missing: dict[str, str], real: bool
) -> Iterator[tuple[Step, dict]]:
    """Each step's result, as it ends. Those for which no time is left have none."""
    waiting, running = deque(steps), []
    try:
        while running or (waiting and deadline - time.monotonic() >= SHORTEST):
            left = deadline - time.monotonic()
            alone = any(step.benchmark for step in [*waiting][:1] + [each.step for each in running])
            if waiting and left >= SHORTEST and len(running) < (1 if alone else lanes):
                step = waiting.popleft()
                # A rehearsal has no card to be quick on.
                running.append(Running(step, min(step.limit, left) if real else left, missing, real))
            elif over := next(filter(Running.is_over, running), None):
                running.remove(over)
                yield over.step, over.finish()
            else:
                time.sleep(0.05)
    finally:
        for each in running:
            each.finish()
