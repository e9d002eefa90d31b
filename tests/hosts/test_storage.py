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
    def upload(values):
        import s3fs
        import zarr

        s3fs.S3FileSystem(**OPTIONS).mkdir("scans")
        zarr.create_array("s3://scans/v.zarr", data=values, chunks=(32,) * 3, storage_options=OPTIONS)

    def run():
        places = {"out": "s3://scans/o.zarr", "storage_options": OPTIONS, "cluster": SCHEDULER}
        infer("s3://scans/v.zarr", Model("blobs", normalize="zscore"), **places, **RUN)

    def download():
        import zarr

        return zarr.open_array("s3://scans/o.zarr", mode="r", storage_options=OPTIONS)[...]

    values = np.random.default_rng(0).random((160,) * 3, np.float32)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with network.switch.start(sys.executable, "-c", SERVER, **pipes) as server:
        assert server.stdout.readline() == "up\n"
        network.caller.call(upload, values)
        before = sum(network.caller.traffic())
        network.caller.call(run, cwd="/tmp")
        carried = sum(network.caller.traffic()) - before
        result = network.caller.call(download)
    expected = network.caller.call(lambda: infer(values, Model("blobs", normalize="zscore"), ["cpu"], **RUN))
    np.testing.assert_array_equal(result, expected)
    assert carried < values.nbytes / 4
