"""A machine with simulated cards, and a queue and reservations of its own."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

GPUJOBS = [sys.executable, "-m", "gpujobs"]
ROOT = Path(__file__).parent.parent
STAND_INS = ROOT / "tests" / "cupy_on_host"


class Machine:
    def __init__(self, folder: Path, cards: int) -> None:
        self.folder = folder
        self.environment = {**os.environ, "GPUJOBS_LOCKS": f"{folder}/locks", "SIMULATED_GPUS": str(cards)}
        self.environment.pop("CUDA_VISIBLE_DEVICES", None)
        self.environment["PYTHONPATH"] = f"{STAND_INS}{os.pathsep}{ROOT}"

    def start(self, *words: object, home: str = "home", **options: object) -> subprocess.Popen:
        environment = {**self.environment, "GPUJOBS_HOME": f"{self.folder}/{home}"}
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True, **options}
        return subprocess.Popen([*GPUJOBS, *map(str, words)], cwd=self.folder, env=environment, **options)

    def run(self, *words: object, home: str = "home", check: bool = True) -> str:
        output, _ = (process := self.start(*words, home=home)).communicate()
        assert not (check and process.returncode), words
        return output


@contextmanager
def simulated_machine(cards: int) -> Iterator[Machine]:
    with tempfile.TemporaryDirectory() as folder:
        yield Machine(Path(folder), cards)
