"""A normalisation's steps on a whole array, in plain NumPy and float64."""

import numpy as np
from scipy import ndimage

from gpujobs.loaders.volumes import intensity
from gpujobs.loaders.volumes.intensity_text import checked_normalization

CASES = [
    "percentiles 1 99.8",
    "percentiles 5 80 clipped nonzero per slice",
    "zscore nonzero",
    "zscore body, linear 2 1",
    "clip -10 40, zscore",
    "clip percentiles 10 90 joint, minmax per slice",
    "zscore per slice joint epsilon 0.5, threshold 0.1",
    "range 0 50; clip 5 none, zscore 3 2, minmax body",
    "none; clip percentiles 0 75 per slice, zscore",
]


def head(shape=(9, 14, 19), dtype=np.int16, channels=2, seed=0):
    """Zero around it, in a hole, and at scattered voxels of each channel."""
    rng = np.random.default_rng(seed)
    values = rng.normal(30, 20, (channels, *shape)) * (rng.random((channels, *shape)) < 0.8)
    inner = np.pad(np.ones([length - 2 for length in shape], bool), 1)
    inner[tuple(slice(length // 2 - 1, length // 2 + 1) for length in shape)] = False
    return (abs(values) * inner if np.dtype(dtype).kind == "u" else values * inner).astype(dtype)


def by_hand(array, text, depth_axis=0, resample=lambda values: values):
    channels = checked_normalization(text).for_channels(len(array), "the array")
    body = ndimage.binary_fill_holes((array != 0).any(axis=0)) if array.ndim == 4 else (array != 0).any(0)
    values, resampled = array.astype(float), False
    for place in range(max(map(len, channels))):
        steps = [each[place] if each[place:] else None for each in channels]
        if isinstance(steps[0], intensity.Resample):
            values, resampled = resample(values), True
            continue
        values = np.stack(
            [_step(step, values, n, body, depth_axis) if step else values[n] for n, step in enumerate(steps)]
        )
    return values if resampled else resample(values)


def _step(step, values, channel, body, depth_axis):
    over, result = step.measured or intensity.Over(), values[channel].copy()
    masks = values != 0 if over.voxels == "nonzero" else np.ones(values.shape, bool)
    masks = masks & body if over.voxels == "body" else masks
    counted, group = masks & np.isfinite(values), slice(None) if over.joint else channel
    slices = [(*[slice(None)] * depth_axis, n) for n in range(result.shape[depth_axis])]
    for part in slices if over.slices and result.ndim == 3 else [(...,)]:
        if (sample := values[group, *part][counted[group, *part]]).size:
            result[part] = np.where(masks[channel][part], _formula(step, result[part], sample), result[part])
    return result


def _formula(step, x, sample):
    match step:
        case intensity.ZScore(epsilon=epsilon):
            return (x - sample.mean()) / (sample.std() + epsilon or 1)
        case intensity.MinMax():
            return (x - sample.min()) / (np.ptp(sample) or 1)
        case intensity.Percentiles(lower, upper, clip=clip, epsilon=epsilon):
            low, high = np.percentile(sample, [lower, upper])
            return np.clip((x - low) / (high - low + epsilon or 1), *(0, 1) if clip else (-np.inf, np.inf))
        case intensity.ClipPercentiles(lower, upper):
            return np.clip(x, *np.percentile(sample, [lower, upper]))
        case intensity.Range(low, high):
            return np.clip((x - low) / (high - low), 0, 1)
        case intensity.FixedZScore(mean, std):
            return (x - mean) / std
        case intensity.Linear(gain, offset):
            return x * gain + offset
        case intensity.Clip(low, high):
            return np.clip(x, low, high)
    return np.where(np.isnan(x), x, x > step.value)
