"""Workers compute and report as the script's own process would."""

import decimal
import importlib
import logging
import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import gpujobs
from gpujobs import DevicePool, task_parallel
from gpujobs.scheduler.workers.settings import read_settings


@pytest.fixture(scope="module")
def pool():
    with DevicePool(["cpu"]) as pool:
        yield pool


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(text):
        Path("study.py").write_text(text)
        importlib.invalidate_caches()

    yield write
    sys.modules.pop("study", None)


def test_every_setting_of_the_frameworks_arrives_and_goes_back():
    pytest.importorskip("torch")
    pytest.importorskip("chainer")
    script = """
import csv, decimal, locale, logging, sys, warnings
import gpujobs, chainer, numpy, torch
from gpujobs.scheduler.workers.settings import SETTINGS, read_settings, write_settings
first = read_settings()
assert list(first) == [("warnings", "filters")], first
for library, rows in SETTINGS.items():
    for row in rows.values() if library in sys.modules else ():
        row.read(sys.modules[library])

def look():
    import chainer, torch  # only now, in the first job
    torch.backends.cudnn.enabled
    return {key: value for key, value in read_settings().items() if key[0] != "warnings"}

with gpujobs.DevicePool(["cpu"]) as pool:
    for change in '''
torch.set_default_dtype(torch.float64); chainer.global_config.dtype = numpy.dtype("f8")
torch.backends.cudnn.allow_tf32 = False
torch.set_float32_matmul_precision("medium")
torch.backends.cuda.matmul.fp32_precision = "ieee"; torch.backends.cudnn.conv.fp32_precision = "tf32"
torch.backends.fp32_precision = "tf32"
torch.backends.cudnn.benchmark = True; torch.backends.mkldnn.enabled = False
torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
torch.backends.cuda.enable_flash_sdp(False); torch.backends.mha.set_fastpath_enabled(False)
torch.set_deterministic_debug_mode(1); torch.autograd.set_detect_anomaly(True)
torch.set_grad_enabled(False); torch.autocast("cpu").__enter__(); torch.set_default_device("meta")
torch.set_printoptions(precision=2); numpy.set_printoptions(precision=3); numpy.seterr(all="raise")
chainer.config.train = False
decimal.getcontext().prec = 5; sys.setrecursionlimit(5000); csv.field_size_limit(10**6)
del chainer.config.train; write_settings(read_settings(), first)
'''.strip().splitlines():
        before = look()
        exec(change)
        assert pool.submit(look).result() == look() != before, change
assert not look(), look()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_model_and_a_rank_see_the_settings_and_may_name_a_module_proxy():
    torch = pytest.importorskip("torch")

    class Reports(torch.nn.Conv2d):
        def forward(self, x):
            return super().forward(x) * 0 + float(torch.backends.cudnn.allow_tf32)

    def rank(comm):
        return torch.backends.cudnn.allow_tf32, torch.is_grad_enabled()

    with torch.backends.cudnn.flags(allow_tf32=False), torch.no_grad():
        assert not gpujobs.infer(np.zeros((8, 8)), Reports(1, 1, 1), ["cpu"]).any()
        assert gpujobs.launch(rank, ["cpu"]) == [(False, False)]


def test_a_warm_pool_follows_each_change_and_its_undoing(pool, monkeypatch):
    class Doubt(UserWarning):
        pass

    def job():
        warnings.warn("hm", Doubt, stacklevel=1)
        return np.float64(1) / 0

    with np.errstate(divide="raise"), warnings.catch_warnings(action="ignore"):
        assert isinstance(pool.submit(job).exception(), FloatingPointError)
        warnings.simplefilter("error", Doubt)
        assert isinstance(pool.submit(job).exception(), Doubt)
    with warnings.catch_warnings(action="ignore"):
        assert pool.submit(job).result() == np.inf
    with decimal.localcontext(prec=3):
        assert pool.submit(lambda: str(decimal.Decimal(1) / 3)).result() == "0.333"
    monkeypatch.setenv("WORD", "new")
    assert pool.submit(lambda: (os.getenv("WORD"), os.getcwd())).result() == ("new", os.getcwd())
    monkeypatch.delenv("WORD")
    assert pool.submit(os.getenv, "WORD").result() is None


def test_what_setup_has_set_stays():
    with DevicePool(["cpu"], setup=lambda _: np.seterr(over="ignore")) as pool, decimal.localcontext(prec=3):
        assert pool.submit(np.geterr).result()["over"] == "ignore"


def test_an_import_in_the_worker_neither_undoes_a_setting_nor_warns_again(write_module):
    write_module(
        """
import numpy, warnings
numpy.seterr(over="ignore")
warnings.warn("old")
def job(): return numpy.geterr()
"""
    )
    with np.errstate(), warnings.catch_warnings(action="ignore"):
        job = importlib.import_module("study").job
        np.seterr(over="warn")
        warnings.simplefilter("error")
        assert task_parallel(job, [()], ["cpu"]) == [np.geterr()]


def chatter(n):
    log = logging.getLogger("study.part")
    log.debug("hidden")
    log.info("case %d", n, extra={"stream": sys.stdin})
    try:
        return 1 / n
    except ZeroDivisionError:
        log.exception("failed")


@pytest.mark.parametrize("where", ["here", "cluster"])
def test_log_records_reach_the_callers_handlers_once_with_its_levels(caplog, request, where):
    caplog.set_level(logging.INFO, "study")
    options = (
        {"cluster": request.getfixturevalue("dask_cluster").scheduler_file}
        if where == "cluster"
        else {"device_list": ["cpu"]}
    )
    with decimal.localcontext(prec=3):
        results = task_parallel(
            lambda n: (chatter(n), read_settings()["decimal", "prec"]), range(2), **options
        )
    assert results == [(None, 3), (1, 3)]
    said = [each.getMessage() for each in caplog.records if each.name == "study.part"]
    assert sorted(said) == ["case 0", "case 1", "failed"] and "ZeroDivisionError" in caplog.text


def test_a_handler_that_a_module_adds_on_import_writes_each_line_once(write_module):
    write_module("""
import logging
log = logging.getLogger("study.file")
log.addHandler(logging.FileHandler("lines"))
def job(n): log.warning("case %d", n)
""")
    study = importlib.import_module("study")
    task_parallel(study.job, range(300), ["cpu"])
    study.log.handlers.pop().close()
    assert Path("lines").read_text().splitlines() == [f"case {n}" for n in range(300)]


def test_a_pool_runs_the_code_that_the_script_has_imported(write_module):
    write_module("def job(): return 1")
    study = importlib.import_module("study")
    with DevicePool(["cpu"], setup=lambda _: study.job()) as pool:
        write_module("def job(): return 22")
        assert pool.submit(lambda state: (state, study.job())).result() == (1, 1)
        importlib.reload(study)
        assert list(pool.imap(lambda _, state: (state, study.job()), range(9))) == [(22, 22)] * 9


def test_a_module_that_was_edited_before_any_pool_saw_it_is_named(write_module, capsys):
    write_module("def job(): return 1")
    study = importlib.import_module("study")
    write_module("def job(): return 22")
    task_parallel(study.job, [()], ["cpu"])
    assert "study.py was edited after its import" in capsys.readouterr().err


def test_constants_that_the_script_sets_in_a_module_arrive_but_not_that_modules_own_state(write_module):
    write_module("""
import os
RATE, PID = None, os.getpid()
GAIN = 1
OPTIONS = {"depth": 2}
LOADED = False
def load():
    global LOADED
    LOADED = True
def job(): return GAIN, OPTIONS, LOADED, PID == os.getpid()
""")
    study = importlib.import_module("study")
    study.GAIN = 10
    study.load()
    with DevicePool(["cpu"]) as pool:
        assert pool.submit(study.job).result() == (10, {"depth": 2}, False, True)
        study.OPTIONS["depth"] = 3
        assert pool.submit(study.job).result() == (10, {"depth": 3}, False, True)


@pytest.mark.parametrize(
    ("library", "change", "look"),
    [
        ("pandas", "it.option_context('display.precision', 2)", "repr(it.Series([1 / 3]))"),
        ("sklearn", "it.config_context(assume_finite=True)", "it.get_config()"),
        ("matplotlib", "it.rc_context({'savefig.dpi': 7})", "it.rcParams['savefig.dpi']"),
    ],
)
def test_a_librarys_options_arrive_and_go_back(pool, library, change, look):
    def job():
        return eval(look, {"it": importlib.import_module(library)})

    with eval(change, {"it": pytest.importorskip(library)}):
        assert pool.submit(job).result() == (changed := job())
    assert pool.submit(job).result() == job() != changed


def test_a_module_that_picks_a_gpu_on_import_leaves_a_worker_its_own(write_module):
    write_module("""
import os
os.environ["CUDA_VISIBLE_DEVICES"] = "3"
def job(): return os.environ["CUDA_VISIBLE_DEVICES"]
""")
    assert task_parallel(importlib.import_module("study").job, [()], ["cpu"]) == [""]
