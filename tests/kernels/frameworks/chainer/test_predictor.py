import numpy as np
import pytest

from gpujobs import InputError, Model, Tiles, infer, multi_inference
from gpujobs.devices import Device
from gpujobs.kernels import chainer
from gpujobs.kernels.ensemble import Ensemble
from gpujobs.kernels.sources.resolve import resolve
from tests.inference.models import CPUS, noise, patches_by_loop

F, L = chainer.functions, chainer.links


def classifier():
    class Net(chainer.Chain):
        def __init__(self):
            super().__init__()
            with self.init_scope():
                self.conv, self.norm, self.out = (
                    L.Convolution2D(None, 4, 3),
                    L.BatchNormalization(4),
                    L.Linear(2),
                )

        def forward(self, x):
            return self.out(F.dropout(F.relu(self.norm(self.conv(x)))))

    return Net()


def evaluate(link, batch):
    with chainer.using_config("train", False):
        return link(batch).array


@pytest.fixture
def trained():
    net = classifier()
    net(noise(8, 1, 9, 9) + 1)
    return net


def test_a_patch_classifier_equals_a_plain_loop_border_positions_included(trained):
    image = noise(40, 50)
    positions = np.array([[0, 0], [39, 49], [0, 49], *np.random.default_rng(0).integers(0, 40, (100, 2))])
    expected = [
        evaluate(trained, patch[None])[0] for patch in patches_by_loop(image[None], positions, (9, 9))
    ]
    predictions, returned = multi_inference(image, positions, trained, CPUS, patch=9)
    np.testing.assert_allclose(predictions, expected, atol=1e-5)
    assert np.array_equal(returned, positions)

    chainer.serializers.save_npz("net.model", L.Classifier(trained))
    from_file, _ = multi_inference(image, positions, Model(classifier(), weights="net.model"), CPUS, patch=9)
    assert np.array_equal(from_file, predictions)

    halved, _ = multi_inference(image, positions, Model(trained, precision="fp16"), ["cpu"], patch=9)
    assert 0 < abs(halved - predictions).max() < 0.05 and trained.conv.W.dtype == np.float32


@pytest.mark.parametrize("save", ["save_npz", "save_hdf5"])
def test_of_a_snapshot_with_two_models_the_user_chooses(trained, save):
    other, batch = classifier(), noise(2, 1, 9, 9)
    other(batch)
    optimizers = {"main": L.Classifier(trained), "average": other}
    optimizers = {name: chainer.optimizers.Adam().setup(link) for name, link in optimizers.items()}
    updater = chainer.training.StandardUpdater(chainer.iterators.SerialIterator([0], 1), optimizers)
    (trainer := chainer.training.Trainer(updater, lambda _: True)).run()
    getattr(chainer.serializers, save)("snapshot_iter_1", trainer)

    def run(key):
        model = Model(classifier(), weights="snapshot_iter_1", weights_key=key)
        return Ensemble(resolve(model), Device(), 1)(batch.copy())[None]

    with pytest.raises(InputError, match="'updater/model:average', 'updater/model:main/predictor'"):
        run(None)
    assert np.array_equal(run("model:main"), evaluate(trained, batch))
    assert np.array_equal(run("model:average"), evaluate(other, batch))


def test_a_float64_link_computes_in_float64():
    with chainer.using_config("dtype", np.float64):
        link = chainer.Sequential(
            *(L.Convolution2D(1, 1, 1, initialW=1, initial_bias=b) for b in (1e9, -1e9))
        )
    batch = noise(1, 1, 4, 4)
    np.testing.assert_allclose(Ensemble(resolve(link), Device(), 1)(batch.copy())[None], batch, atol=1e-6)


def test_a_3d_link_in_tiles_equals_one_pass():
    link, volume = L.Convolution3D(1, 2, 3, pad=2, dilate=2), noise(14, 15, 16)
    result = infer(volume, link, CPUS, tiling=Tiles(size=8))
    np.testing.assert_allclose(result, evaluate(link, volume[None, None])[0], atol=1e-5)


def test_a_link_without_values_is_refused():
    with pytest.raises(InputError, match="has no values yet"):
        multi_inference(noise(9, 9), [[1, 1]], classifier(), ["cpu"], patch=9)


def test_a_fingerprint_follows_the_weights(trained):
    first, same = (resolve(trained, fingerprint=True).fingerprint for _ in range(2))
    trained.out.b.array += 1
    assert first == same != resolve(trained, fingerprint=True).fingerprint
