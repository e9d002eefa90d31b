import json
from pathlib import Path

import pytest

from gpujobs import InputError
from gpujobs.kernels.sources.trained_folder import (
    Architecture,
    Description,
    read_description,
    write_description,
)


def described(name="unet", rank=3):
    strides = ((1,) * rank, (1, 2, 2)[-rank:], (2,) * rank)
    shape = Architecture(name, 2, 5, (4, 8, 8), ((3,) * rank,) * 3, strides)
    return Description(shape, (-100.0, 200.0), "argmax", window=(8,) * rank, labels=(0, 1, 2, 3, 255))


@pytest.mark.parametrize("size", [(8, 8), (5, 11), (1, 7, 10)])
def test_the_networks_take_any_size(size):
    torch = pytest.importorskip("torch")
    x = torch.rand(3, 2, *size)
    assert described("unet", len(size)).build()(x).shape == (3, 5, *size)
    assert described("classifier", len(size)).build()(x).shape == (3, 5)


def test_a_description_comes_back_as_it_was_written():
    assert read_description(Path()) is None
    write_description(Path(), described())
    assert read_description(Path()) == described()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stored: stored | {"format": 2}, "newer gpujobs"),
        (
            lambda stored: stored | {"architecture": stored["architecture"] | {"name": "os:system"}},
            "built in",
        ),
        (lambda stored: {"modelTopology": {}}, "not written by gpujobs"),
        (lambda stored: [], "damaged"),
    ],
)
def test_a_foreign_description_is_refused(change, message):
    write_description(Path(), described())
    file = Path("model.json")
    file.write_text(json.dumps(change(json.loads(file.read_text()))))
    with pytest.raises(InputError, match=message):
        read_description(Path())
