import subprocess
import sys

import numpy as np

from gpujobs.kernels import chainer


def test_the_functions_that_used_removed_numpy_names_have_right_gradients():
    x = chainer.Variable(np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4))
    chainer.functions.sum(chainer.functions.resize_images(x, (7, 7))).backward()
    np.testing.assert_allclose(x.grad.sum(), 49, rtol=1e-6)

    v = chainer.Variable(np.arange(4, dtype=np.float32))
    chainer.functions.sum(chainer.functions.as_strided(v, (3, 2), (1, 1), 0)).backward()
    assert v.grad.tolist() == [1, 2, 2, 1]


def test_numpy_is_left_as_it_was():
    assert chainer.__version__ == "7.8.1"
    assert not {"sctypes", "float"} & set(vars(np))


def test_a_chain_defined_in_main_reaches_a_worker():
    script = """
from gpujobs.kernels import chainer
from gpujobs.devices import place
from gpujobs.scheduler.workers.process import Worker
class Net(chainer.Chain):
    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.layer = chainer.links.Linear(3, 2)
print(Worker(place(["cpu"])[0], lambda channel, net: channel.send(net.count_params()), (Net(),)).recv())
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("8\n", "")
