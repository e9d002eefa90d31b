import shutil
import subprocess
import sys

import pytest

from gpujobs.errors import InputError
from gpujobs.kernels.sources.packages import Package


@pytest.fixture(params=["folder", "zip", "wrapped"])
def path(request, tmp_path):
    folder = tmp_path / "model"
    (folder / "scripts").mkdir(parents=True)
    (folder / "about.txt").write_text("a model")
    (folder / "scripts" / "network.py").write_text("WIDTH = 3")
    (tmp_path / "beside.txt").write_text("not the model's")
    if request.param == "folder":
        return folder
    shutil.make_archive(folder, "zip", *((folder, ".") if request.param == "zip" else (tmp_path, "model")))
    shutil.rmtree(folder)
    return tmp_path / "model.zip"


def test_a_folder_and_its_zip_are_read_alike(path):
    assert Package.holding(path, "other.txt") is None
    package = Package.holding(path, "other.txt", "about.txt")
    assert package.read("about.txt") == package.read("./scripts/../about.txt") == b"a model"
    assert package.read("scripts\\network.py") == b"WIDTH = 3"
    assert list(package.stamps("about.txt")) == [path / "about.txt" if path.is_dir() else path]
    with pytest.raises(InputError, match=r"lacks its file other\.txt"):
        package.read("other.txt")


@pytest.mark.parametrize(
    "name", ["../beside.txt", "a/../../beside.txt", "{}/beside.txt", "file://{}/beside.txt"]
)
def test_a_name_outside_the_package_is_refused(path, name):
    with pytest.raises(InputError, match="outside it"):
        Package.holding(path, "about.txt").read(name.format(path.parent))


def test_importing_from_a_package_writes_nothing(path, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    before = set(path.parent.rglob("*"))
    script = (
        "import pathlib, sys; from gpujobs.kernels.sources.packages import Package; "
        "Package.holding(pathlib.Path(sys.argv[1]), 'about.txt').allow_imports(); "
        "import scripts.network; print(scripts.network.WIDTH)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, path]) == b"3\n"
    assert set(path.parent.rglob("*")) == before


def test_a_zip_that_is_cut_short_is_called_so(tmp_path):
    (tmp_path / "model.zip").write_bytes(b"PK\x03\x04")
    with pytest.raises(InputError, match="cut short"):
        Package.holding(tmp_path / "model.zip", "about.txt")
