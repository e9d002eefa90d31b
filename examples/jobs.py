"""Try a grid of settings on all devices, each job on whichever is free: `python jobs.py`."""

import numpy as np

import gpujobs


def make_data(device):
    """Runs once in each worker, so the data reaches each GPU once."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 150))
    y = X @ rng.normal(size=150) + 10 * rng.normal(size=400)
    return device.xp.asarray(X), device.xp.asarray(y)


def ridge_error(penalty, state, device):
    """Fit on one half and score on the other, in CuPy on a GPU and in NumPy on a CPU."""
    xp, (X, y) = device.xp, state
    fit, test = slice(200), slice(200, None)
    weights = xp.linalg.solve(X[fit].T @ X[fit] + penalty * xp.eye(X.shape[1]), X[fit].T @ y[fit])
    return float(xp.mean((X[test] @ weights - y[test]) ** 2))


penalties = [10.0**power for power in range(-2, 6)]
errors = gpujobs.task_parallel(ridge_error, penalties, setup=make_data)
for penalty, error in zip(penalties, errors, strict=True):
    print(f"penalty {penalty:g}: error {error:.1f}")
print(f"best penalty: {penalties[np.argmin(errors)]:g}")
