import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpujobs import InputError, copy, launch
from tests.gpus import need_gpus

VALUES = np.arange(24, dtype="f4").reshape(2, 3, 4)


def test_without_a_gpu_it_copies_on_the_host_and_says_so(capsys):
    result = copy(VALUES, 1)
    assert_array_equal(result, VALUES, strict=True)
    assert not np.shares_memory(result, VALUES)
    assert "no GPU is visible" in capsys.readouterr().err


def test_a_tensor_stays_a_tensor():
    tensor = pytest.importorskip("torch").ones(3, requires_grad=True)
    result = copy(tensor, "cpu")
    assert (result.tolist(), result.requires_grad) == ([1, 1, 1], False)
    assert result.data_ptr() != tensor.data_ptr()


@pytest.mark.parametrize("values", [VALUES, VALUES[:0], VALUES[0, 0, 0, ...], VALUES.astype(">i2")])
def test_to_a_gpu_and_back(cupy, values):
    on_gpu = copy(values, 0)
    assert isinstance(on_gpu, cupy.ndarray)
    assert_array_equal(copy(copy(on_gpu, 0), "cpu"), values.astype(on_gpu.dtype), strict=True)


def test_between_gpus_it_waits_for_the_work_on_its_source(cupy):
    need_gpus(2)
    with cupy.cuda.Stream(non_blocking=True):
        result = copy((copy(VALUES, 0) + 1).T[::2], "cuda:1")
    assert (result.device.id, cupy.cuda.Device().id) == (1, 0)
    assert_array_equal(result.get(), (VALUES + 1).T[::2])


def test_the_target_may_be_in_use_on_a_stream_of_the_caller_s(cupy):
    need_gpus(2)
    source = copy(VALUES, 0)
    with cupy.cuda.Device(1), cupy.cuda.Stream(non_blocking=True):
        cupy.ones(24, "f4").sum()  # whose block the copy may get
        result = copy(source, 1)
        assert_array_equal(result.get(), VALUES)


def test_a_worker_s_device_is_its_own_gpu(simulated_gpus):
    def gpu(comm):
        return copy(VALUES, comm.device).device.id

    assert launch(gpu, [3]) == [0]


@pytest.mark.parametrize(
    ("array", "device", "message"),
    [([1], 0, "not a list"), (VALUES, 4, "no GPU 4"), (VALUES, "0,1", "one device"), (VALUES, "x", "not a")],
)
def test_bad_input_is_refused(simulated_gpus, array, device, message):
    with pytest.raises(InputError, match=message):
        copy(array, device)
