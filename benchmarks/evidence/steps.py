"""What needs a real GPU, by feature and most important first."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
_MAY_HOLD_GPU_TESTS = re.compile(r"mark\.gpu|def test_\w+\([^)]*\b(cupy|gpus)\b")


@dataclass(frozen=True)
class Step:
    name: str
    feature: str
    limit: float
    """Seconds. They add up to more than a run has, since few steps come near theirs."""
    needs: tuple[str, ...] = ()
    """Names in `machine.OPTIONAL`, or SEVERAL."""
    tests: tuple[str, ...] | None = None
    """Each is a file under tests/, or `FILE::WORD` for those of its tests whose id has the word."""
    benchmark: str = ""
    rounds: int = 1
    simulated: bool = True
    """Whether a rehearsal runs it on the simulation, and not on CPU workers."""


SEVERAL = "a second GPU"


def _tests(name: str, feature: str, needs: str, *tests: str, simulated: bool = True) -> Step:
    return Step(name, feature, 120, ("pytest", *needs.split()), tests, simulated=simulated)


def _speed(name: str, feature: str, limit: float, benchmark: str, *needs: str, **options) -> Step:
    return Step(name, f"speed: {feature}", limit, ("torch", *needs), benchmark=benchmark, **options)


STEPS = (
    Step("check", "`gpujobs devices --check`", 135, simulated=False),  # it gives up a row after 120 s
    _tests(
        "inference",
        "inference with PyTorch, without CuPy: windows, tiles, points, CUDA graphs, stored forms",
        "torch",
        "gpu/test_inference.py::pytorch",
        "gpu/test_predictors.py",
    ),
    _tests("training", "training with PyTorch, without CuPy", "torch", "gpu/test_training.py"),
    _tests("jobs", "jobs with device arrays", "", "gpu/test_jobs.py", "scheduler/test_tensors.py"),
    _tests("functions", "`blobs`, `on_device` functions and backing off", "cupy", "gpu/test_inference.py"),
    _tests(
        "gradients",
        "gradients in buckets, and equal bits on any device list",
        "torch",
        "gpu/test_buckets.py",
        "training/test_exactness.py",
    ),
    _speed("fp32", "inference in fp32", 170, "gpu.fp32", rounds=3),
    _speed("step", "a training step", 110, "training.gpu", rounds=3),
    _speed("fp16", "inference in fp16", 60, "gpu.fp16"),
    _tests("augmentation", "augmentation on the GPU", "torch", "gpu/test_augmentation.py"),
    _tests(
        "transfers",
        "collectives, `copy` and prefetching",
        "cupy",
        "comm/test_transports.py",
        "comm/test_copy.py",
        "loaders/prefetch_pool/test_gpu_upload.py",
    ),
    _tests("compiled", "inference with `torch.compile`", "torch", "gpu/test_predictors.py::compiled"),
    _tests("onnx", "inference with ONNX Runtime", "onnxruntime torch", "gpu/test_predictors.py::onnx"),
    _tests(
        "chainer",
        "training with Chainer",
        "chainer cupy",
        "training/test_exactness.py::chainer",
        simulated=False,
    ),
    _tests("others", "the other GPU tests", ""),
    _speed("graphs", "`--cuda-graphs`", 45, "gpu.graphs"),
    _speed("compile", "`--compile`", 120, "gpu.compile", simulated=False),
    _speed("both", "`--compile` with `--cuda-graphs`", 120, "gpu.both", simulated=False),
    _speed("all", "inference on all GPUs", 45, "gpu.all", SEVERAL, simulated=False),
)


def owner(test_id: str) -> str:
    """The step that names a test most closely."""
    path, _, name = test_id.removeprefix("tests/").partition("::")
    entries = [(*entry.partition("::")[::2], step.name) for step in STEPS for entry in step.tests or ()]
    found = [(len(word), step) for file, word, step in entries if file == path and word in name]
    return max(found, default=(0, "others"))[1]


def files_of(step: Step) -> list[str]:
    """No other file is collected, since most import libraries that the machine may lack."""
    if step.tests:
        return [f"tests/{entry.partition('::')[0]}" for entry in step.tests]
    paths = (path for path in ROOT.glob("tests/**/test_*.py") if _MAY_HOLD_GPU_TESTS.search(path.read_text()))
    files = sorted(str(path.relative_to(ROOT)) for path in paths)
    return [file for file in files if owner(file) == step.name and "/real_cupy/" not in file]
