"""From object storage to object storage, with no folder that both the caller and the workers see."""

import subprocess
import sys

import numpy as np

from gpujobs import Model, Windows, infer
from tests.hosts.network import SCHEDULER

OPTIONS = {"endpoint_url": "http://10.77.0.1:9000", "key": "dummy", "secret": "dummy"}
SERVER = """
import sys
from moto.server import ThreadedMotoServer
ThreadedMotoServer("10.77.0.1", 9000, verbose=False).start()
print("up", flush=True)
sys.stdin.read()
"""
RUN = {"tiling": Windows(64), "threads": 1}


def test_a_volume_needs_no_shared_disk_and_passes_the_caller_by(network):
    """The caller reads the trial's sample, whose size is fixed. So its traffic must not follow the volume."""

    def upload(name, values):
        import s3fs
        import zarr

        s3fs.S3FileSystem(**OPTIONS).mkdir(name)
        zarr.create_array(f"s3://{name}/v.zarr", data=values, chunks=(32,) * 3, storage_options=OPTIONS)

    def run(name):
        places = {"out": f"s3://{name}/o.zarr", "storage_options": OPTIONS, "cluster": SCHEDULER}
        infer(f"s3://{name}/v.zarr", Model("blobs", normalize="zscore"), **places, **RUN)

    def download(name):
        import zarr

        return zarr.open_array(f"s3://{name}/o.zarr", mode="r", storage_options=OPTIONS)[...]

    def alone(values):
        return infer(values, Model("blobs", normalize="zscore"), ["cpu"], **RUN)

    def carried(name, values):
        network.caller.call(upload, name, values)
        before = sum(network.caller.traffic())
        network.caller.call(run, name, cwd="/tmp")
        after = sum(network.caller.traffic())
        np.testing.assert_array_equal(network.caller.call(download, name), network.caller.call(alone, values))
        return after - before

    large = np.random.default_rng(0).random((288, 160, 160), np.float32)
    small = large[:96]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with network.switch.start(sys.executable, "-c", SERVER, **pipes) as server:
        assert server.stdout.readline() == "up\n"
        less, more = carried("small", small), carried("large", large)
    assert more - less < (large.nbytes - small.nbytes) / 20
