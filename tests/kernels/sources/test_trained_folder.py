import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from gpujobs import InputError, Model
from gpujobs.devices import Device
from gpujobs.kernels.ensemble import Ensemble
from gpujobs.kernels.sources.resolve import resolve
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


@pytest.mark.parametrize("kept_in", ["model.json", "training.json"])
@pytest.mark.parametrize("axes", [(), (1,), (0, 2), (0, 1, 2)])
def test_tta_mirrors_only_as_training_did(axes, kept_in, capsys):
    def resolved(**options):
        return resolve(Model(".", **options), fingerprint=True)

    Path("last.npz").touch()
    write_description(Path(), described())
    plain, mirrored = resolved().fingerprint, resolved(tta=True).fingerprint
    assert "doesn't say along which axes" in capsys.readouterr().err
    if kept_in == "model.json":
        write_description(Path(), replace(described(), mirror_axes=axes))
    else:
        Path(kept_in).write_text(json.dumps({"feeding": {"mirror_axes": axes}}))
    model = resolved(tta=True)
    assert ("without mirroring" in capsys.readouterr().err) == (not axes)
    assert resolved().fingerprint == plain and (model.fingerprint == mirrored) == (len(axes) == 3)
    assert resolved(tta=True, mirror_axes=[1]).options.mirror_axes == (1,)

    places = np.indices((2, 2, 2), np.float32)[None]
    result = Ensemble(replace(model, members=resolve(lambda x: places).members), Device(), 1)(places)[None]
    assert [axis for axis in range(3) if np.ptp(result[0, axis]) == 0] == list(axes)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stored: stored | {"format": 3}, "newer gpujobs"),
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
