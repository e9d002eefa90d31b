"""`tests/stored/store-1` is a bucket after `run`, whose piece at row 16 and column 8 was refused."""

import numpy as np

from gpujobs import Model, Tiles, infer
from tests.storage.test_results import pieces_written
from tests.stored.samples import IMAGE
from tests.support import ROOT

SAMPLE = ROOT / "tests" / "stored" / "store-1"


def run(out):
    return infer(IMAGE, Model("blobs", normalize="zscore"), ["cpu"], tiling=Tiles(size=8), threads=1, out=out)


def test_an_unfinished_run_is_continued(store):
    store.bucket = "sample"
    for path in SAMPLE.rglob("*"):
        if path.is_file():
            store.client.put_object(
                Bucket="sample", Key=str(path.relative_to(SAMPLE)), Body=path.read_bytes()
            )
    store.requests.clear()
    np.testing.assert_allclose(run(store.url("o.zarr"))[...], run(None), atol=1e-5)
    assert len(pieces_written(store)) == 2
