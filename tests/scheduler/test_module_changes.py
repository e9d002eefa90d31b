"""What a script changes in imported modules reaches its jobs, as it would in a plain loop."""

import subprocess
import sys
from pathlib import Path

import pytest

MODULES = {
    "conf": """
import argparse, dataclasses, json, os, types
import numpy as np

@dataclasses.dataclass
class Options:
    rate: float = 0.1

class Flags:
    DEPTH = 1
    @staticmethod
    def name(): return "old"

class Scaler:
    def fit(self, values): self.mean = np.mean(values)

options, scaler, args = Options(), Scaler(), argparse.Namespace(n=1)
state = types.SimpleNamespace(gain=1)
loaded = json.loads('{"a": {"b": 1}}')
LIMIT = int(os.getenv("NO_SUCH_LIMIT", 1))
PID, MEAN, TABLE, KINDS = os.getpid(), None, np.zeros(2), {}

def configure(gain): state.gain = gain
def load():
    global MEAN
    MEAN = np.arange(2)
def register(f): KINDS[f.__name__] = f
def score(x): return x
""",
    "work": """
import os, statistics
import conf, numpy as np
from conf import LIMIT, loaded, options, score
from statistics import median

def look():
    assert conf.PID == os.getpid()
    return repr([
        options, conf.Flags.DEPTH, conf.Flags.name(), vars(conf.scaler), conf.args, conf.state, loaded,
        LIMIT, conf.LIMIT, conf.MEAN, conf.TABLE, score(1), conf.score(1), np.ptp([1, 3]), np.sqrt(4),
        statistics.median([1]), median([1]), list(conf.KINDS),
    ])
""",
    "fixes": """
import numpy as np
def install(original=np.ptp):
    shift = 100
    np.ptp = lambda x: original(x) + shift
install()
""",
}
START = """
import functools, statistics
from unittest import mock
import gpujobs, numpy as np
import conf, work
from work import options
from conf import Flags as F
"""
CHANGES = [
    "options.rate = 0.5",
    "F.DEPTH += 1",
    "F.name = staticmethod(lambda: 'new')",
    "conf.scaler.fit([1, 2])",
    "for key in ['n']: setattr(conf.args, key, 2)",
    "conf.configure(3)",
    "conf.loaded['a']['b'] = 2",
    "conf.load()",
    "@conf.register\ndef kind(): pass",
    "conf.LIMIT, conf.TABLE = 7, np.ones(2)",
    "conf.MEAN[0] = 4",
    "old = conf.score; conf.score = functools.wraps(old)(lambda x: old(x) + 1)",
    "conf.score = functools.wraps(old)(lambda x: old(x) + 2)",
    "root = np.sqrt; np.sqrt = lambda x: -root(x)",
    "np.sqrt = root",
    "mock.patch('statistics.median', lambda x: 9).start()",
    "import fixes",
]


def run(script):
    Path("script.py").write_text(script)
    done = subprocess.run([sys.executable, "-B", "script.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.fixture(autouse=True)
def modules():
    for name, source in MODULES.items():
        Path(f"{name}.py").write_text(source)


def test_each_change_reaches_a_warm_worker_and_a_new_one():
    check = """
assert work.look() != before
assert pool.submit(work.look).result() == work.look(), (pool.submit(work.look).result(), work.look())
assert gpujobs.task_parallel(work.look, [()], ["cpu"]) == [work.look()]
"""
    steps = "".join(f"before = work.look()\n{change}{check}" for change in CHANGES)
    assert run(f"{START}pool = gpujobs.DevicePool(['cpu'])\n{steps}") == ""


def test_a_change_that_cannot_travel_is_named_once():
    call = "gpujobs.task_parallel(work.look, [()], ['cpu'])\n"
    said = run(f"{START}import threading\nconf.LOCK = threading.Lock()\n{call * 2}")
    assert said.count("\n") == 1 and "conf.LOCK" in said and "setup" in said


def test_a_kept_result_is_not_reused_after_a_change():
    for change in ("", "options.rate = 2", "np.ptp = lambda x: 5", "np.ptp = lambda x: 6"):
        check = "assert gpujobs.task_parallel(work.look, [()], ['cpu'], run_dir='run') == [work.look()]"
        assert ["reusing" in run(f"{START}{change}\n{check}") for _ in range(2)] == [False, True]


def test_globals_that_setup_assigns_or_edits_reach_the_scripts_functions():
    script = """
import gpujobs, types
GAIN, MODELS, state, OFFSET = 1, {}, types.SimpleNamespace(ready=False), 0
def setup(device):
    global GAIN, NEW
    GAIN, NEW, MODELS["net"], state.ready = 2 + OFFSET, 3, 4, True
def job(): return GAIN, NEW, MODELS, state.ready, OFFSET
for seed in (None, 1):
    OFFSET = 0
    with gpujobs.DevicePool(["cpu"], setup=setup, seed=seed) as pool:
        OFFSET = 5
        assert pool.submit(job).result() == (2, 3, {"net": 4}, True, 5)
"""
    assert run(script) == ""


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("lambda _: rng.random(), [1, 2]", "copies of one random generator"),
        ("lambda r: r.normal(), [rng, rng]", "copies of one random generator"),
        ("lambda r: r.normal(), rng.spawn(2)", ""),
        ("lambda _: np.random.rand(), [1]", "pass seed="),
        ("lambda _: np.random.rand(), [1], seed=0", ""),
        ("lambda n: np.random.default_rng(n).random(), [1]", ""),
    ],
)
def test_draws_that_differ_from_a_loops_get_a_note(call, words):
    start = "import gpujobs, numpy as np\nnp.random.seed(0)\nrng = np.random.default_rng(0)\n"
    said = run(f"{start}gpujobs.task_parallel({call}, device_list=['cpu'])")
    assert words in said and said.count("\n") == bool(words)
