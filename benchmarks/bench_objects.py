"""Labels and a table, file to file. The peers are in .venv-published, which goes on PYTHONPATH."""

import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from scipy import ndimage

from benchmarks.harness import Row, alternate, figures, speedup, usage_of

SIDE, SIGMA, THRESHOLD = 512, 2, 2.0
_START = f"import sys, numpy as np; source, out, table = sys.argv[1:]; threshold = {THRESHOLD}\n"
PEERS = {
    "SciPy": """
import pandas, scipy.ndimage, skimage.measure
np.save(out, labels := scipy.ndimage.label(np.load(source) > threshold)[0])
found = skimage.measure.regionprops_table(labels, properties=("label", "area", "centroid"))
pandas.DataFrame(found).to_csv(table)
""",
    "cc3d": """
import cc3d
np.save(out, labels := cc3d.connected_components(np.load(source) > threshold, connectivity=6))
found = cc3d.statistics(labels, no_slice_conversion=True)
np.savetxt(table, np.c_[found["voxel_counts"], found["centroids"]], delimiter=",")
""",
    "dask-image": """
import dask.array, dask_image.ndmeasure
chunked = dask.array.from_array(np.load(source, "r"), 128)
np.save(out, dask_image.ndmeasure.label(chunked > threshold)[0].compute())
""",
}


def write_noise(path: Path, depth: int, side: int = SIDE) -> None:
    """Smooth noise of unit spread. It wraps around, so a deeper volume repeats it without a step."""
    noise = np.random.default_rng(0).standard_normal((min(depth, side), side, side), np.float32)
    noise = ndimage.gaussian_filter(noise, SIGMA, mode="wrap")
    volume = np.lib.format.open_memmap(path, "w+", np.float32, (depth, side, side))
    noise /= noise.std()
    for start in range(0, depth, len(noise)):
        volume[start : start + len(noise)] = noise[: depth - start]


def ours(folder: str, *more: object) -> list[str]:
    words = ["objects", f"{folder}/v.npy", "--threshold", THRESHOLD, "-o", f"{folder}/ours.npy", *more]
    return [sys.executable, "-m", "gpujobs", *map(str, words), "--log-dir", folder, "--fresh", "-q"]


def labelling(rounds):
    if not find_spec("dask_image"):
        return
    with tempfile.TemporaryDirectory() as folder:
        write_noise(Path(folder, "v.npy"), SIDE)
        commands = {"gpujobs": ours(folder, "--table", f"{folder}/t.csv", "--devices", "cpu", "cpu")}
        for name, code in PEERS.items():
            files = [f"{folder}/{each}" for each in ("v.npy", f"{name}.npy", f"{name}.csv")]
            commands[name] = [sys.executable, "-c", _START + code, *files]
        contenders = {name: lambda words=words: usage_of(words).seconds for name, words in commands.items()}
        slow = contenders.pop("dask-image")
        seconds = alternate(contenders, rounds) | {"dask-image": slow()}
        labels = np.load(f"{folder}/ours.npy")
        assert np.array_equal(labels, np.load(f"{folder}/SciPy.npy"))
    title = f"{labels.max():,} objects in {SIDE}³"
    yield speedup(title, seconds, "dask-image", 20)
    yield speedup(title, seconds, "SciPy", 1.5)
    yield Row(title, figures(seconds), f"{seconds['cc3d'] / seconds['gpujobs']:.2f}× cc3d", "reported", None)


def memory(rounds, depth=256):
    usages, counts = [], []
    for factor in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            write_noise(Path(folder, "v.npy"), factor * depth)
            usages.append(usage_of(ours(folder, "--table", f"{folder}/t.csv", "--devices", "cpu", "cpu")))
            counts.append(len(Path(folder, "t.csv").read_bytes().splitlines()) - 1)
    ratio = (usages[1].memory - 200 * counts[1]) / usages[0].memory
    shown = ", ".join(
        f"{n:,} objects in {u.memory / 1e6:.0f} MB" for n, u in zip(counts, usages, strict=True)
    )
    yield Row("ten times the volume", shown, f"{ratio:.2f}× beyond 200 bytes each", "1.25×", ratio < 1.25)


def many(rounds, side=432):
    with tempfile.TemporaryDirectory() as folder:
        volume = np.zeros((side,) * 3, np.uint8)
        volume[::2, ::2, ::2] = 9
        np.save(f"{folder}/v.npy", volume)
        usage = usage_of(ours(folder, "--table", f"{folder}/t.parquet", "--devices", "cpu", "cpu"))
        count = int(np.load(f"{folder}/ours.npy", "r").max())
    shown = f"{usage.seconds:.1f} s, {usage.memory / 1e6:,.0f} MB"
    yield Row(
        "objects of one voxel, to Parquet", shown, f"{count:,}", "10,000,000", count == (side // 2) ** 3
    )


BENCHMARKS = {"labelling": labelling, "memory": memory, "many": many}
