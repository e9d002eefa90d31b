import gc
import logging
import os
import sys
import weakref
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from gpujobs import launch, task_parallel
from gpujobs.devices import Device, Placement
from gpujobs.loaders import ArrayLoader, prefetch
from gpujobs.scheduler.workers.preload import frameworks_imported_by, frameworks_in, preload_for

torch = pytest.importorskip("torch")
LOG = logging.getLogger(__name__)


def uses_torch(*_):
    return torch.__name__ and os.getppid()


def server(f=lambda _: os.getppid()):
    return task_parallel(f, [0], ["cpu"])[0]


def test_a_framework_is_found_wherever_the_code_or_its_data_refers_to_it():
    class Net(torch.nn.Linear):
        pass

    held = torch.ones(1)
    loader = ArrayLoader(np.ones(4), np.ones(4), 2, augment=uses_torch)
    for value in (uses_torch, partial(uses_torch, 1), lambda: uses_torch(), lambda: held, Net(1, 1), loader):
        assert frameworks_in(value) == ["torch"], value
    for value in (abs, None, lambda: LOG.info(np.ones(1)), ArrayLoader(np.ones(4), np.ones(4), 2), Path()):
        assert frameworks_in(value) == [], value


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def build():\n    from torch import nn", ["torch"]),
        ("import chainer.links as L\nimport torchlike  # not import torch", ["chainer"]),
        ("import os\nos.environ['CHAINER_DTYPE'] = 'float64'\nimport chainer", []),
    ],
)
def test_a_factorys_framework_is_read_from_its_source(source, expected):
    Path("nets").mkdir()
    (file := Path("nets/own.py").absolute()).write_text(source)
    assert frameworks_imported_by(str(file)) == frameworks_imported_by("nets.own") == expected
    assert frameworks_imported_by("nets.missing") == []


def test_a_variable_that_setup_sets_is_read_when_the_framework_is_imported():
    chainer = pytest.importorskip("chainer")

    def setup(_):
        os.environ["CHAINER_DTYPE"] = "float64"

    assert task_parallel(lambda _: chainer.get_dtype(), [0], ["cpu"], setup=setup) == [np.float64]


def test_what_may_start_cuda_is_never_imported_where_gpu_workers_are_forked():
    cpu, gpu = Placement(0, Device(), "", 1), Placement(1, Device(0, is_gpu=True), "0", 1)
    wanted = ["chainer", *frameworks_in(torch.ones(1), training=True)]
    on_cpu, on_gpu = preload_for([cpu], wanted), preload_for([cpu, gpu], wanted)
    assert set(on_cpu.modules) - set(on_gpu.modules) == {"chainer", "torch._dynamo"}
    assert preload_for([cpu], ["torch"]).on_gpu != preload_for([gpu], ["torch"]).on_gpu


def test_jobs_ranks_and_loaders_of_one_framework_share_a_server():
    with prefetch(ArrayLoader(np.ones(1), np.ones(1), 1, augment=lambda x, y: (uses_torch(), y))) as loader:
        (((of_loader,), _),) = loader.get(0)
    assert server(uses_torch) == launch(uses_torch, ["cpu"])[0] == of_loader != server()


def test_a_worker_s_own_finalizers_run_at_its_exit_and_pytorch_s_do_not():
    def job(_):
        weakref.finalize(torch, Path("finalized").touch)
        return {
            each.atexit
            for each in weakref.finalize._registry
            if type(each.peek()[0]) is torch.library.Library
        }

    assert server(job) == {False} and Path("finalized").exists()


def test_a_running_server_imports_what_a_later_call_needs():
    server()
    launch(repr, ["cpu"])
    assert server(lambda _: "gpujobs.comm.launching" in sys.modules and gc.isenabled())


def test_only_a_variable_that_the_server_has_read_needs_another_server(monkeypatch):
    first, with_torch = server(), server(uses_torch)
    torch.optim.SGD([torch.ones(1)])  # which may set TORCHINDUCTOR_CACHE_DIR
    monkeypatch.setenv("KMP_DUPLICATE_LIB_OK", "True")  # as importing threadpoolctl does
    monkeypatch.setenv("CHAINER_DTYPE", "float64")
    assert (server(), server(uses_torch)) == (first, with_torch)
    with monkeypatch.context() as changed:
        changed.setenv("PYTHONHASHSEED", "0")
        assert server(lambda _: sys.flags.hash_randomization) == 0
    assert server() == first
