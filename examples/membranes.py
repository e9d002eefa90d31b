"""Tell membrane from cell in electron microscopy, with Chainer: `python membranes.py [STACK.npz]`.

The file holds two arrays of shape (Z, Y, X): `image`, and `labels`, where 0 is membrane. Without a file, a
small stack is generated. The last fifth of the slices is held out.
"""

import argparse

import numpy as np
from scipy import ndimage

import gpujobs
from gpujobs.kernels import chainer
from gpujobs.loaders import PatchLoader, RandomIntensity, RandomMirror, prefetch

F, L = chainer.functions, chainer.links
PATCH = (25, 25)  # two lengths on a stack: each patch lies in one slice
SCORED = 20_000


class Classifier(chainer.Chain):
    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.first = L.Convolution2D(1, 16, 5, stride=2)
            self.second = L.Convolution2D(16, 32, 3)
            self.third = L.Convolution2D(32, 32, 3, stride=2)
            self.hidden = L.Linear(32 * 4 * 4, 64)
            self.last = L.Linear(64, 2)

    def forward(self, x):
        for layer in (self.first, self.second, self.third, self.hidden):
            x = F.relu(layer(x))
        return self.last(x)


def generated_stack(rng):
    """Cells around random seeds, with dark lines where they meet, under noise."""
    seeds = rng.random((10, 64, 64)) < 0.002
    nearest = ndimage.distance_transform_edt(~seeds, sampling=(8, 1, 1), return_indices=True)[1]
    cells = 1 + np.ravel_multi_index(nearest, seeds.shape)
    membrane = ndimage.morphological_gradient(cells, size=(1, 3, 3)) > 0
    return rng.normal(np.where(membrane, 90, 160), 30), np.where(membrane, 0, cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stack", nargs="?")
    parser.add_argument("--devices", nargs="+")
    parser.add_argument("--epochs", type=int, default=20)
    args = parser.parse_args()

    rng = np.random.default_rng(0)
    image, labels = map(np.load(args.stack).get, ["image", "labels"]) if args.stack else generated_stack(rng)
    membrane, split = labels == 0, len(image) * 4 // 5

    # A shifted positive becomes a negative only where no listed positive is near, so list every voxel.
    positions = np.argwhere(np.ones_like(membrane[:split]))
    loader = PatchLoader(
        image[:split],
        positions,
        membrane[:split].ravel(),
        PATCH,
        minibatch=128,
        hard_negatives=0.1,
        shift=(5, 14),
        normalize="zscore",
        batches=50,
        augment=[RandomMirror(), RandomIntensity()],
    )
    np.random.seed(0)  # Chainer draws its initial weights from NumPy
    net = Classifier()
    optimizer = chainer.optimizers.Adam(0.003).setup(net)
    with prefetch(loader) as batches:
        gpujobs.train_multi(
            batches, args.devices, args.epochs, model=net, optimizer=optimizer, schedule="cosine"
        )

    held_out = np.argwhere(np.ones_like(membrane[split:]))
    held_out = rng.permutation(held_out)[:SCORED]
    model = gpujobs.Model(net, normalize="zscore", activation="softmax")
    pred, pos = gpujobs.multi_inference(image[split:], held_out, model, args.devices, patch=PATCH)
    truth = membrane[split:][tuple(pos.T)]
    right = pred.argmax(axis=1) == truth
    print(f"membrane: {right[truth].mean():.3f}, cell: {right[~truth].mean():.3f}")
    print(f"balanced accuracy: {(right[truth].mean() + right[~truth].mean()) / 2:.3f}")


if __name__ == "__main__":
    main()
