"""The package as users get it."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

from gpujobs.cli import COMMANDS
from tests.inference.models import blobs_by_scipy, noise
from tests.support import ROOT

HEAVY = ("torch", "chainer", "cupy", "onnxruntime", "distributed", "mpi4py", "scipy", "numpy")


def run(*words, **options):
    return subprocess.run(list(map(str, words)), check=True, capture_output=True, text=True, **options).stdout


def test_importing_it_or_asking_for_help_loads_no_framework():
    slow = (*HEAVY, "multiprocess")
    modules = ", ".join(f"gpujobs.cli.{name}" for name in COMMANDS)
    script = f"import sys, {modules}; print([n for n in {slow} if n in sys.modules])"
    assert run(sys.executable, "-c", script).strip() == "[]"


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_the_main_command_runs_from_an_installed_copy(way, tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "gpujobs", source / "gpujobs", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    if way == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", source)
        (origin,) = source.glob("dist/*.whl")
    else:
        for step in ("init", "add .", "-c user.name=test -c user.email=test@example.invalid commit -m test"):
            run("git", *step.split(), cwd=source)
        origin = f"git+file://{source}"
    # A new environment that borrows this one's dependencies, though not its link to the checkout.
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    (packages,) = Path("env").absolute().glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(
        "env/bin/python",
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--ignore-installed",
        origin,
    )
    shutil.rmtree(source)

    installed = {path.relative_to(packages) for path in (packages / "gpujobs").rglob("*.*")}
    assert {p.relative_to(ROOT) for p in (ROOT / "gpujobs").rglob("*.*") if p.suffix != ".pyc"} <= installed
    assert run("env/bin/python", "-c", "import gpujobs; print(gpujobs.__file__)").startswith(str(packages))
    np.save("volume.npy", volume := noise(20, 30, 40))
    result = run("env/bin/gpujobs", "infer", "volume.npy", "--devices", 1, 2, 3).splitlines()[-1]
    np.testing.assert_allclose(np.load(result), blobs_by_scipy(volume), atol=1e-5)
