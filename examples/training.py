"""Train a PyTorch network on all devices: `python training.py`. If stopped, it continues when run again."""

import numpy as np
import torch
from torch import nn

import gpujobs
from gpujobs.loaders import ArrayLoader, BalancedLoader


def accuracy(output, target):
    return (output.argmax(1) == target).float().mean()


# Points within a ring are the rare class, so batches are balanced.
X = np.random.default_rng(0).uniform(-2, 2, (5000, 2)).astype(np.float32)
y = (abs(np.hypot(*X.T) - 1) < 0.2).astype(np.int64)

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
history = gpujobs.train_multi(
    BalancedLoader(X[:4000], y[:4000], minibatch=128),
    num_epoch=8,
    model=net,
    optimizer=torch.optim.Adam(net.parameters(), lr=0.02),
    schedule="cosine",
    validate=ArrayLoader(X[4000:], y[4000:], minibatch=500),
    metrics={"accuracy": accuracy},
    microbatch=32,  # the same weights, to the bit, on any number of devices
    run_dir="log/ring",
)
print(f"held-out accuracy: {history['val_accuracy'][-1]:.3f}")
