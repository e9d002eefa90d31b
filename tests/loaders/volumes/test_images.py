"""PNG and JPEG, in and out, and 2-D files as the slices of a volume."""

from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from gpujobs import InputError
from gpujobs.loaders.volumes import ResultSpec, formats, open_volume, plan_result
from tests.loaders.volumes.samples import everything


def pixels(*shape, dtype="u1"):
    return np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape, dtype)


def as_read(path):
    return np.moveaxis(everything(open_volume(path)), 0, -1).squeeze()


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_a_png_keeps_every_bit_and_loses_only_an_alpha_that_says_nothing(dtype, channels, capfd):
    values = pixels(5, 7, channels, dtype=dtype)
    Path("a.png").write_bytes(imagecodecs.png_encode(values.squeeze()))
    np.testing.assert_array_equal(as_read("a.png"), values.squeeze(), strict=True)
    assert ("alpha" in capfd.readouterr().err) == (channels % 2 == 0)
    if channels % 2 == 0:
        values[..., -1] = np.iinfo(dtype).max
        Path("a.png").write_bytes(imagecodecs.png_encode(values))
        np.testing.assert_array_equal(as_read("a.png"), values[..., :-1].squeeze())


def test_one_bit_is_zero_or_one():
    Image.fromarray(pixels(5, 7) > 99).save("a.png")
    np.testing.assert_array_equal(as_read("a.png"), (pixels(5, 7) > 99).astype("u1"), strict=True)


@pytest.mark.parametrize(
    ("palette", "mode"), [([0, 0, 0, 200, 0, 0, 0, 9, 0], "RGB"), ([0] * 3 + [9] * 6, "L")]
)
def test_a_palette_gives_colours_to_a_model_and_indices_as_labels(palette, mode):
    image = Image.fromarray(indices := pixels(5, 7) % 3)
    image.putpalette(palette)
    image.save("a.png")
    np.testing.assert_array_equal(as_read("a.png"), image.convert(mode))
    np.testing.assert_array_equal(everything(open_volume("a.png").as_labels()), [indices])


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(("kind", "mode"), [("JPEG", "RGB"), ("JPEG", "CMYK"), ("PNG", "L")])
def test_an_image_is_read_upright_whatever_its_suffix(orientation, kind, mode):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(pixels(5, 7, 3)).convert(mode).save("a.JPG", kind, exif=exif)
    with Image.open("a.JPG") as image:
        upright = ImageOps.exif_transpose(image).convert(mode.replace("CMYK", "RGB"))
    np.testing.assert_array_equal(as_read("a.JPG"), upright)


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
@pytest.mark.parametrize("kept", [3, 30, -200])
def test_an_image_that_is_cut_short_is_named(name, kept):
    Image.fromarray(pixels(40, 40)).save(name)
    Path(name).write_bytes(Path(name).read_bytes()[:kept])
    with pytest.raises(InputError, match=f"{name} is damaged"):
        as_read(name)


@pytest.mark.parametrize(("channels", "dtype"), [(1, "u1"), (1, "u2"), (3, "u1")])
@pytest.mark.parametrize(("axes", "shape"), [("YX", (5, 7)), ("XYZ", (7, 5, 1))])
def test_a_png_result_is_exact_with_y_downwards(channels, dtype, axes, shape):
    values, like = pixels(channels, *shape, dtype=dtype), open_volume(np.zeros(shape), axes=axes)
    writer = plan_result(Path("o.png"), ResultSpec(shape, dtype, channels), like, "token")
    writer.create()
    writer.write((slice(None),) * len(shape), values)
    writer.finish()
    expected = np.moveaxis(values, 0, -1) if axes == "YX" else values.T
    np.testing.assert_array_equal(imagecodecs.png_decode(Path("o.png").read_bytes()), expected.squeeze())
    np.testing.assert_array_equal(writer.open_finished(), values)
    assert list(Path().iterdir()) == [Path("o.png")]


@pytest.mark.parametrize(
    ("name", "spec", "cause"),
    [
        ("o.png", ResultSpec((5, 7), "f4"), "can't hold float32"),
        ("o.png", ResultSpec((5, 7), "u2", 3), "can't hold uint16"),
        ("o.png", ResultSpec((5, 7), "u1", 4), "4 channels"),
        ("o.png", ResultSpec((2, 5, 7), "u1"), "one 2-D image"),
        ("o.jpg", ResultSpec((5, 7), "u1", whole=True), "labels"),
    ],
)
def test_a_result_that_would_change_is_refused(name, spec, cause):
    with pytest.raises(InputError, match=cause):
        plan_result(Path(name), spec, open_volume(np.zeros(spec.shape)), "token")


def test_pictures_count_only_in_a_folder_without_other_volumes(capfd):
    Path("preview.png").touch()
    assert formats.volumes_in(Path()) == [Path("preview.png")]
    Path("a.nii").touch()
    assert formats.volumes_in(Path()) == [Path("a.nii")]
    assert "no other volume: preview.png" in capfd.readouterr().err


def write_slices(values, name, numbers=None):
    Path("slices").mkdir(exist_ok=True)
    for number, plane in zip(numbers or range(len(values)), values, strict=True):
        path = f"slices/{name.format(number)}"
        tifffile.imwrite(path, plane) if name.endswith(".tif") else Image.fromarray(plane).save(path)


@pytest.mark.parametrize("name", ["slice{}.png", "z{:03}_c1.tif"])
@pytest.mark.parametrize("colours", [(), (3,)])
def test_slices_are_stacked_by_number(name, colours, capfd):
    write_slices(values := pixels(12, 5, 7, *colours), name)
    expected = np.moveaxis(values, -1, 0) if colours else values[None]
    volume = open_volume("slices", stack=True)
    for form in (volume, volume.staged(Path("staged")), open_volume([*Path("slices").iterdir()], stack=True)):
        np.testing.assert_array_equal(everything(form), expected)
        np.testing.assert_array_equal(form.read(np.s_[9:11, 1:, :3]), expected[:, 9:11, 1:, :3])
    assert not capfd.readouterr().err
    before = volume.fingerprint()
    write_slices(values[:1], name, [7])
    assert open_volume("slices", stack=True).fingerprint() != before


def test_the_case_of_a_slices_name_does_not_count(capfd):
    write_slices(values := pixels(3, 5, 7), "s{}.png")
    Path("slices/s2.png").rename("slices/S2.PNG")
    np.testing.assert_array_equal(everything(open_volume("slices", stack=True))[0], values)
    assert not capfd.readouterr().err


def test_doubts_about_a_stack_are_said(capfd):
    write_slices(pixels(3, 5, 7), "s{}.png", [1, 2, 4])
    np.save("slices/result.npy", 0)
    open_volume("slices", stack=True)
    said = capfd.readouterr().err
    assert "jump from s2.png to s4.png" in said and "result.npy" in said
    write_slices(pixels(1, 5, 7), "s{}_mask.png")
    open_volume("slices", stack=True)
    assert "more than one number" in capfd.readouterr().err
    write_slices(pixels(1, 6, 7), "s{}.png", [3])
    with pytest.raises(InputError, match=r"one shape.*s3\.png"):
        open_volume("slices", stack=True)
    with pytest.raises(InputError, match="--stack"):
        open_volume("slices")
