"""A batch that is finished elsewhere is the loader's own batch."""

import numpy as np
import pytest

from gpujobs.loaders import ArrayLoader, CropLoader, RandomAffine, RandomIntensity, RandomMirror, prefetch
from gpujobs.loaders.prefetching import leaving_augmentation
from gpujobs.loaders.unfinished import Unfinished, finish

STEPS = [RandomAffine(20, 0.2, p=0.7), RandomMirror(), RandomIntensity(0.25, 0.2, 0.15, gamma=0.5, blur=0.8)]


def crops(size=(41, 57, 59), augment=STEPS, kind=CropLoader):
    image = np.random.default_rng(0).normal(size=(2, *np.add(size, 4)))
    labels, axes = (image[0] > 0) * 7, "CZYX" if len(size) == 3 else "CYX"
    return kind(image, labels, size, 3, axes=axes, batches=3, augment=augment)


@pytest.mark.parametrize("workers", [None, 0, 2])
def test_finishing_on_the_host_gives_the_same_bytes_and_the_loader_stays_as_it_was(workers):
    plain = crops()
    with prefetch(plain, workers or 0) as ahead:
        loader = plain if workers is None else ahead
        for found, expected in zip(leaving_augmentation(loader).get(1, 1), plain.get(1, 1), strict=True):
            batch = finish(*found.batch, found.changes)
            assert all(map(np.array_equal, batch, expected))
        assert all(map(np.array_equal, next(iter(loader.get(2))), plain.batch(2, 0)))


@pytest.mark.parametrize("size", [(41, 57, 59), (365, 367)], ids=str)
def test_finishing_tensors_differs_only_by_rounding(size):
    torch, loader = pytest.importorskip("torch"), crops(size)
    for found, (x, y) in zip(leaving_augmentation(loader).get(), loader.get(), strict=True):
        tensors = finish(*map(torch.tensor, found.batch), found.changes)
        np.testing.assert_allclose(tensors[0], x, atol=1e-4)
        assert np.array_equal(tensors[1], y)


def test_a_class_for_each_sample_stays():
    torch = pytest.importorskip("torch")
    loader = ArrayLoader(np.ones((3, 1, 512, 512), "f4"), np.arange(3), 3, shuffle=False, augment=STEPS)
    (found,) = leaving_augmentation(loader).get()
    tensors = finish(*map(torch.tensor, found.batch), found.changes)
    assert tensors[1].tolist() == [0, 1, 2]


class OwnBatch(CropLoader):
    def batch(self, epoch, index):
        x, y = super().batch(epoch, index)
        return x, y + 1


class OwnGet(CropLoader):
    def get(self, epoch=0, start=0):
        return [(x, y + 1) for x, y in super().get(epoch, start)]


class OwnStep(RandomMirror):
    def apply(self, x, y, rng):
        return x + 1, y


@pytest.mark.parametrize(
    "options",
    [
        {"kind": OwnBatch},
        {"kind": OwnGet},
        {"augment": [OwnStep()]},
        {"augment": [*STEPS, lambda x, y: (x + 1, y)]},
        {"size": (9, 9)},
    ],
)
def test_a_user_s_own_code_and_small_samples_are_left_to_the_host(options):
    loader = crops(**options)
    found = next(iter(leaving_augmentation(loader).get()))
    assert not isinstance(found, Unfinished)
    assert all(map(np.array_equal, found, next(iter(loader.get()))))
