"""The models of the volume benchmarks, and the peers' whole commands.

`python -m benchmarks.volume_models PEER IN OUT` goes from one .npy file to another. `loop OUT` prints
the seconds that its loop took.
"""

import os
import sys
import time

import numpy as np

WAIT = 0.02


def unet():
    import torch
    from monai.networks.nets import UNet

    torch.manual_seed(0)
    return UNet(3, 1, 4, (16, 32, 64), (2, 2), num_res_units=2, norm="batch").eval()


def patch_classifier():
    import torch
    from torch import nn

    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 16, 5, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU(), nn.Conv2d(32, 64, 3, 2)]
    return nn.Sequential(*layers, nn.ReLU(), nn.Flatten(), nn.Linear(64 * 6 * 6, 2)).eval()


def many_classes():
    factors = np.linspace(-1, 1, 32, dtype=np.float32).reshape(32, 1, 1, 1)
    return lambda x: x * factors


def waiting():
    """Stands for a fast GPU. Its scores are zeros, since MONAI multiplies them by its weights in place."""
    scores = np.full((1, int(os.environ["CLASSES"]), 128, 128, 128), 0, np.float32)

    def model(batch):
        time.sleep(WAIT * len(batch))
        return np.broadcast_to(scores, (len(batch), *scores.shape[1:])) if len(batch) > 1 else scores

    return model


def monai_waiting(volume):
    import torch
    from monai.inferers import sliding_window_inference

    model, values = waiting(), torch.from_numpy(volume)[None, None]
    with torch.inference_mode():
        scores = sliding_window_inference(
            values, 128, 1, lambda x: torch.from_numpy(model(x)), 0.5, "gaussian"
        )
        return scores[0].max(0).indices.to(torch.uint8).numpy()  # several times quicker than argmax


def monai(volume):
    import torch
    from monai.inferers import sliding_window_inference

    with torch.inference_mode():
        values = torch.from_numpy(volume)[None, None]
        return sliding_window_inference(values, 64, 4, unet(), 0.5, "gaussian")[0].numpy()


def dask(volume):
    import dask.array
    from scipy import ndimage

    def blobs(block):
        return np.max([-(s**2) * ndimage.gaussian_laplace(block, s) for s in (1, 2, 4)], axis=0)

    chunks = dask.array.from_array(volume, (128, -1, -1))  # the fewest halos that keep two cores busy
    return chunks.map_overlap(blobs, depth=16, boundary="none", meta=volume[:0, :0, :0]).compute()


def patch_inputs():
    random = np.random.default_rng(0)
    return random.standard_normal((2048, 2048), np.float32), random.integers(0, 2048, (100_000, 2))


def loop():
    import torch

    net, (image, positions), began = patch_classifier(), patch_inputs(), time.perf_counter()
    padded, rows = np.pad(image, 30), []
    with torch.inference_mode():
        for start in range(0, len(positions), 256):
            patches = np.stack([padded[y : y + 61, x : x + 61] for y, x in positions[start : start + 256]])
            rows.append(net(torch.from_numpy(patches)[:, None]).numpy())
    print(time.perf_counter() - began)
    return np.concatenate(rows)


if __name__ == "__main__":
    peer, *sources, out = sys.argv[1:]
    np.save(out, globals()[peer](*map(np.load, sources)))
