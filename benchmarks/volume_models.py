"""The models of the volume benchmarks, and the peers' whole commands.

`python -m benchmarks.volume_models monai|dask IN OUT` goes from one .npy file to another.
"""

import sys

import numpy as np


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


def monai(volume):
    import torch
    from monai.inferers import sliding_window_inference

    device = "cuda" if torch.cuda.is_available() else "cpu"
    with torch.inference_mode():
        values = torch.from_numpy(volume)[None, None].to(device)
        return sliding_window_inference(values, 64, 4, unet().to(device), 0.5, "gaussian")[0].cpu().numpy()


def dask(volume):
    import dask.array
    from scipy import ndimage

    def blobs(block):
        return np.max([-(s**2) * ndimage.gaussian_laplace(block, s) for s in (1, 2, 4)], axis=0)

    chunks = dask.array.from_array(volume, (128, -1, -1))  # the fewest halos that keep two cores busy
    return chunks.map_overlap(blobs, depth=16, boundary="none", meta=volume[:0, :0, :0]).compute()


if __name__ == "__main__":
    peer, source, out = sys.argv[1:]
    np.save(out, {"monai": monai, "dask": dask}[peer](np.load(source)))
