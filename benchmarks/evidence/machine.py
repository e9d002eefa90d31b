"""What this Python and this machine have, found at once: no framework is imported."""

import hashlib
import runpy
import shutil
import subprocess
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from benchmarks.evidence.steps import ROOT, SEVERAL

REQUIRED = {
    name: name for name in ("cloudpickle", "multiprocess", "dill", "numpy", "psutil", "rich", "scipy")
}
REQUIRED |= {"threadpoolctl": "threadpoolctl", "pynvml": "nvidia-ml-py"}
"""The packages of gpujobs's dependencies, by module. multiprocess needs dill."""
OPTIONAL = {
    "torch": "PyTorch",
    "cupy": "CuPy",
    "chainer": "Chainer",
    "onnxruntime": "ONNX Runtime",
    "monai": "MONAI",
    "pytest": "pytest",
    "pytest_timeout": "pytest-timeout",
}


def lacking() -> list[str]:
    return [package for module, package in REQUIRED.items() if not find_spec(module)]


def missing(gpus: int) -> dict[str, str]:
    """What steps may need and can't have, with the reason. A rehearsal has 0 GPUs."""
    found = {name: f"{title} is not installed" for name, title in OPTIONAL.items() if not find_spec(name)}
    if not gpus:
        found.pop("cupy", None)  # the simulation has its own
        return found
    if "torch" not in found and not runpy.run_path(str(_folder("torch") / "version.py"))["cuda"]:
        found["torch"] = "PyTorch is built without CUDA"
    if "onnxruntime" not in found and not any(_folder("onnxruntime").glob("capi/*providers_cuda*")):
        found["onnxruntime"] = "ONNX Runtime is built without CUDA"
    return found | ({SEVERAL: "there is only one GPU"} if gpus == 1 else {})


def _folder(module: str) -> Path:
    return Path(find_spec(module).origin).parent


def describe(real: bool) -> dict:
    from gpujobs.checkup.versions import versions
    from gpujobs.devices.gpus import gpu_states
    from gpujobs.devices.limits import usable_cores

    system, libraries = versions()
    peers = [f"monai {each.version}" for each in metadata.distributions(name="monai")]
    return {
        "real": real,
        "gpus": [f"{state.name} with {(state.total or 0) / 2**30:.0f} GiB" for state in gpu_states() if real],
        "cores": usable_cores(),
        "system": system,
        "libraries": ", ".join([libraries, *peers[:1]]),
        "commit": _commit(),
        "source": _digest(),
    }


def _commit() -> str:
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        return "unknown"
    asked = subprocess.run(["git", "rev-parse", "--short", "HEAD"], cwd=ROOT, capture_output=True, text=True)
    return asked.stdout.strip() or "unknown"


def _digest() -> str:
    """It tells which code ran where that was changed since the commit, or travelled without git."""
    files = sorted(ROOT.glob("gpujobs/**/*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:8]
