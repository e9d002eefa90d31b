"""bioimage.io packages against their networks run by hand. tests/published compares with bioimageio.core."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch

from gpujobs import InputError, Model, Tiles, infer
from gpujobs.cli import main
from tests.bioimageio_packages import CODE, edit_rdf, network, operation, write_package
from tests.support import DATA, needs_data

ZSCORE, SIGMOID = operation("zero_mean_unit_variance", axes=["y", "x"]), operation("sigmoid")


def image(*shape):
    return np.random.default_rng(0).gamma(9, 10, shape).astype("f4")


def by_hand(values, pad=0, **keywords):
    """For `(Y, X)`, z-scored."""
    values = np.pad((values - values.mean()) / values.std(), pad, "symmetric")
    net = network(rank=2, channels=1, leak=1e-6, **keywords)
    return net(torch.from_numpy(values)[None, None])[0].detach().numpy()


def close(found, expected):
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("weights", ["torchscript", "onnx", "pytorch_state_dict"])
def test_a_zip_is_padded_by_its_halo_and_leaves_no_file(weights, tmp_path):
    shutil.make_archive("model", "zip", write_package(before=[ZSCORE], after=[SIGMOID], weights=weights))
    shutil.rmtree("package")
    values = image(30, 44)
    found = infer(values, Model("model.zip", trust_code=weights == "pytorch_state_dict"), ["cpu"])
    close(found, 1 / (1 + np.exp(-by_hand(values, 4)[:, 4:-4, 4:-4])))
    assert [path.name for path in tmp_path.iterdir()] == ["model.zip"]


@pytest.mark.parametrize(("axes", "old"), [("bcyx", False), ("byxc", True), ("bczyx", False)])
def test_its_test_tensors_match(axes, old):
    package = write_package(axes=axes, channels=3, old=old)
    assert (
        main(
            [
                "infer",
                "package/test_input.npy",
                "--model",
                "package/rdf.yaml",
                "-o",
                "out.npy",
                "--devices",
                "cpu",
            ]
        )
        == 0
    )
    expected = np.moveaxis(np.load(package / "test_output.npy"), axes.index("c"), 1)
    np.testing.assert_allclose(np.load("out.npy"), expected, 1e-4, 1e-3)


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("crop", [0, 2])
def test_tiles_of_any_image_equal_one_pass_on_any_devices(old, crop):
    before = [operation(ZSCORE["id"], axes="yx", mode="per_sample") if old else ZSCORE]
    package, values = write_package(before=before, old=old, crop=crop, size=(16, 4)), image(70, 54)
    one, three = (infer(values, package, ["cpu"] * n, tiling=Tiles(size=20), threads=1) for n in (1, 3))
    assert np.array_equal(one, three)
    close(one[:, 6:-6, 6:-6], by_hand(values, crop, crop=crop)[:, 6:-6, 6:-6])


@pytest.mark.parametrize("size", [(16, 8), (32, 0)])
@pytest.mark.parametrize("shape", [(5, 7), (33, 90)])
def test_an_image_that_breaks_the_size_rules_is_padded(size, shape):
    found = infer(image(*shape), write_package(before=[ZSCORE], size=size, weights="onnx"), ["cpu"])
    assert found.shape == (2, *shape) and np.isfinite(found).all() and found.all()


def test_named_axes_are_given_in_its_order_and_each_slice_is_a_sample():
    values = image(3, 20, 30) * np.float32([1, 2, 5])[:, None, None]
    tifffile.imwrite("stack.tif", values, imagej=True, metadata={"axes": "ZYX"})
    found = infer("stack.tif", write_package(axes="bcxy", before=[ZSCORE], halo=0), ["cpu"])
    close(found, np.stack([by_hand(plane.T.copy()).swapaxes(1, 2) for plane in values], 1))


def test_an_activation_replaces_its_postprocessing():
    package, values = write_package(before=[ZSCORE], after=[operation("scale_range")], halo=0), image(20, 30)
    with pytest.raises(InputError, match="postprocessing scale_range isn't supported; --activation none"):
        infer(values, package, ["cpu"])
    close(infer(values, Model(package, activation="none"), ["cpu"]), by_hand(values))


def test_a_finished_run_is_not_reused_without_its_postprocessing():
    package = write_package(before=[ZSCORE], after=[SIGMOID], halo=0)
    np.save("image.npy", values := image(20, 30))
    command = ["infer", "image.npy", "--model", str(package), "-o", "out.npy", "--devices", "cpu"]
    assert main(command) == main([*command, "--activation", "none"]) == 0
    close(np.load("out.npy"), by_hand(values))


def test_the_types_that_format_04_states_round_nothing_without_operations():
    stated = {"data_type": "uint8"}
    package, values = write_package(old=True, halo=0, given=stated, output=stated), image(20, 30)
    close(infer((values - values.mean()) / values.std(), package, ["cpu"]), by_hand(values))


def test_code_runs_only_if_it_is_trusted_and_needed():
    package = write_package(weights="pytorch_state_dict")
    (package / "net.py").write_text(f"open({str(Path('ran').absolute())!r}, 'w').close()\n{CODE}")
    with pytest.raises(InputError, match=r"net\.py.*--trust-code"):
        infer(image(20, 20), package, ["cpu"])
    shutil.copy(write_package("other") / "weights.pt", package / "traced.pt")
    edit_rdf(package, lambda rdf: rdf["weights"].update(torchscript={"source": "traced.pt"}))
    infer(image(20, 20), package, ["cpu"])
    assert not Path("ran").exists()


def weights(**entries):
    return lambda rdf: rdf["weights"]["torchscript"].update(entries)


def output_axes(**entries):
    return lambda rdf: [axis.update(entries) for axis in rdf["outputs"][0]["axes"][2:]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (weights(source="https://example.org/other.pt"), "nothing is fetched"),
        (weights(source="../weights.pt"), "outside it"),
        (weights(source="gone.pt"), "lacks its file gone.pt"),
        (weights(sha256="0" * 64), "fails its checksum"),
        (lambda rdf: rdf.update(weights={"keras_hdf5": {"source": "a.h5"}}), "weights are keras_hdf5"),
        (lambda rdf: rdf.update(type="dataset"), "type dataset"),
        (lambda rdf: rdf.update(format_version="0.6.0"), "format 0.6.0"),
        (lambda rdf: rdf.pop("inputs"), "'inputs' is missing"),
        (lambda rdf: rdf["inputs"].append({"id": "prompts"}), "second input, prompts"),
        (lambda rdf: rdf["inputs"][0].update(preprocessing=[SIGMOID]), "preprocessing sigmoid"),
        (
            lambda rdf: rdf["inputs"][0].update(preprocessing=[operation("scale_range", axes=["x"])]),
            "only the axes x",
        ),
        (lambda rdf: rdf["outputs"][0].update(postprocessing=[operation("custom")]), "postprocessing custom"),
        (
            lambda rdf: rdf["outputs"][0].update(postprocessing=[operation("softmax", axis="x")]),
            "along the axis x",
        ),
        (output_axes(scale=2), "--downscale 2"),
        (output_axes(scale=0.5), "larger than its input"),
    ],
)
def test_what_cant_be_honoured_is_named(change, message):
    edit_rdf(package := write_package(), change)
    with pytest.raises(InputError, match=message):
        infer(image(20, 20), package, ["cpu"])


@needs_data
def test_a_published_network_gives_its_makers_test_output():
    before = [operation("zero_mean_unit_variance", axes=["y", "x"])]
    package = write_package(before=before, after=[SIGMOID], halo=32, size=(512, 0), weights="onnx")
    shutil.copytree(DATA / "models" / "nuclei", package, dirs_exist_ok=True, copy_function=shutil.copyfile)
    package.chmod(0o755)
    edit_rdf(package, lambda rdf: rdf["outputs"][0]["axes"][1].update(channel_names=["nuclei"]))
    found = infer(np.load(package / "test_input.npy")[0, 0], package, ["cpu"])
    close(found, np.load(package / "test_output.npy")[0, 0])
