"""NRRD, MetaImage, MGH and MRC, against the libraries that users read them with."""

import bz2
import gzip
import io
import os
import tracemalloc
import zlib
from pathlib import Path

import mrcfile
import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK

import gpujobs
from gpujobs.cli import main
from gpujobs.errors import InputError
from gpujobs.loaders.volumes import ResultSpec, boxes, open_volume
from gpujobs.loaders.volumes.formats import volumes_in
from tests.loaders.volumes.placed_files import FLIP, load_itk
from tests.loaders.volumes.samples import everything, noise
from tests.loaders.volumes.test_writers import finished, plan, store
from tests.support import DATA

SAMPLES = DATA / "libraries"
needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="the libraries' sample files are absent")
OUTS = ["o.nrrd", "o.seg.nrrd", "o.nhdr", "o.mha", "o.mhd", "o.mgh", "o.mgz", "o.mrc", "o.map.gz"]
VALUES = noise((4, 5, 6), "i2")
LITTLE, BIG = (VALUES.astype(order).tobytes("F") for order in ("<i2", ">i2"))
NRRD = "NRRD0004\ntype: short\ndimension: 3\nsizes: 4 5 6\n"
DIRECTIONS = "space directions: (0,2,0) (-1,0,0) (0,0,3)\nspace origin: (7,8,9)\n"
META = "ObjectType = Image\nNDims = 3\nDimSize = 4 5 6\nElementType = MET_SHORT\n"


def write(name, header, data, apart=None):
    Path(name).write_bytes(header.encode() + (b"" if apart else data))
    if apart:
        Path(apart).write_bytes(data)
    return name


def assert_as_itk_reads(name):
    volume, expected = open_volume(name), load_itk(str(name))
    values = everything(volume)
    np.testing.assert_array_equal(values, expected.values[0].reshape(values.shape))
    columns = [*range(len(volume.shape)), 3]
    np.testing.assert_allclose(volume.affine[:, columns], (FLIP @ expected.frame)[:, columns], atol=1e-9)
    return volume


@pytest.mark.parametrize(
    ("fields", "data"),
    [
        ("endian: big\nencoding: raw", BIG),
        ("endian: little\nencoding: raw\nline skip: 2\nbyte skip: 3", b"one\ntwo\nabc" + LITTLE),
        ("endian: little\nencoding: raw\nbyteskip: -1", b"a header" + LITTLE),
        ("endian: big\nencoding: gz\nline skip: 1\nbyte skip: 2", b"one\n" + gzip.compress(b"ab" + BIG)),
        ("endian: big\nencoding: gzip\nbyte skip: -1", gzip.compress(b"abc" + BIG)),
        ("endian: little\nencoding: bzip2", bz2.compress(LITTLE)),
        ("encoding: ASCII", " ".join(map(str, VALUES.ravel("F"))).encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("apart", [None, "välues 1.bin"])
def test_an_nrrd_may_store_its_values_in_many_ways(fields, data, apart, tmp_path):
    last = f"data file: {apart}\n" if apart else "\n"
    volume = open_volume(write("v.nhdr" if apart else "v.nrrd", f"{NRRD}{fields}\n{last}", data, apart))
    assert (volume.axes, volume.affine, volume.source.direct) == ("XYZ", None, "raw" in fields)
    np.testing.assert_array_equal(everything(volume.staged(tmp_path))[0], VALUES)


@pytest.mark.parametrize(
    "fields",
    [
        f"space: left-posterior-superior\n{DIRECTIONS}",
        f"space: RAS\n{DIRECTIONS}kinds: space space space\n",
        f"space: left-anterior-superior\n{DIRECTIONS}sizes:=a key, and no field\n",
        f"space: scanner-xyz\n{DIRECTIONS.replace(',', ', ')}# a comment: here\n",
        f"space dimension: 3\n{DIRECTIONS}".replace("\n", "\r\n"),
        "spacings: 1 2 3\n",
        "spacings: 1 2 3\naxis mins: 5 6 7\n",
        "spacings: 1 2 3\naxis mins: 5 6 7\ncenters: node node node\n",
        "space: RAS\nspace directions: none (0,2,0) (0,0,3)\nkinds: vector domain domain\n",
    ],
)
def test_an_nrrd_lies_where_itk_puts_it(fields):
    name = write("v.nrrd", f"{NRRD}endian: little\nencoding: raw\n{fields}\n", LITTLE)
    if "none" in fields:  # ITK can't read a slice that stands in a world of three dimensions
        assert open_volume(name).affine[:3, :2].T.tolist() == [[0, 2, 0], [0, 0, 3]]
    else:
        assert_as_itk_reads(name)


@pytest.mark.parametrize("unit", ["µm", "um", "microns"])
def test_an_nrrds_unit_counts(unit):
    fields = f'space: RAS\n{DIRECTIONS}space units: "{unit}" "{unit}" "mm"\nendian: little\nencoding: raw\n\n'
    volume = open_volume(write("v.nrrd", NRRD + fields, LITTLE))
    assert (volume.spacing, volume.header.unit) == (pytest.approx((2, 1, 3000)), "micrometer")
    np.testing.assert_allclose(volume.affine[:3, 3], [0.007, 0.008, 9])


@pytest.mark.parametrize(
    ("header", "axes"),
    [
        ({}, "XYZC"),
        ({"kinds": ["domain", "domain", "list", "domain"]}, "XYCZ"),
        ({"kinds": ["RGB-color", "space", "space", "time"]}, "CXYT"),
        ({"spacings": [np.nan, 1, 2, 3]}, "CXYZ"),
        ({"space": "RAS", "space directions": [*np.eye(3), [np.nan] * 3]}, "XYZC"),
        ({"space": "RAST", "space directions": np.eye(4)}, "XYZT"),
    ],
)
def test_an_nrrds_channels_may_be_any_axis(header, axes):
    nrrd.write("v.nrrd", noise((3, 4, 5, 6)), header)
    assert open_volume("v.nrrd").axes == axes


@pytest.mark.parametrize(
    ("fields", "data"),
    [
        ("ElementByteOrderMSB = True\nElementSize = 1 2 3", BIG),
        ("BinaryDataByteOrderMSB = True\nPosition = 7 8 9\nOrientation = 0 1 0 0 0 -1 1 0 0", BIG),
        ("HeaderSize = 5\nElementSpacing = 1 2 3\nAnatomicalOrientation = RPI", b"12345" + LITTLE),
        ("HeaderSize = -1\nOrigin = 1 2 3", b"123" + LITTLE),
        ("CompressedData = True\nOffset = 1 2 3", zlib.compress(LITTLE)),
        ("CompressedData = True\nOffset = 1 2 3", gzip.compress(LITTLE)),
        ("BinaryData = False\nOffset = 1 2 3", " ".join(map(str, VALUES.ravel("F"))).encode() + b" "),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_metaimage_is_read_as_itk_does(fields, data):
    header = f"{META}{fields}\nElementDataFile = my values.img\n".replace("\n", "\r\n")
    volume = assert_as_itk_reads(write("v.mhd", header, data, "my values.img"))
    np.testing.assert_array_equal(everything(volume)[0], VALUES)


@pytest.mark.parametrize("name", ["v.nrrd", "v.mha"])
@pytest.mark.parametrize("out", ["o.nrrd", "o.mhd", "o.nii"])
def test_a_turned_colour_image_stays_two_dimensional(name, out):
    image = SimpleITK.GetImageFromArray(noise((5, 6, 3), "u1"), isVector=True)
    image.SetSpacing((0.5, 2)), image.SetOrigin((7, 8)), image.SetDirection((0.6, -0.8, 0.8, 0.6))
    SimpleITK.WriteImage(image, name)
    volume = assert_as_itk_reads(name)
    assert (volume.axes, volume.shape) == ("CXY", (6, 5))
    np.testing.assert_array_equal(open_volume(image).affine, volume.affine)
    store(out, noise((1, 1, 3, 2)), volume, origin=(1, 2))
    result = SimpleITK.ReadImage(out)
    assert result.GetSize() == (3, 2)
    assert result.TransformIndexToPhysicalPoint((1, 1)) == pytest.approx(
        image.TransformIndexToPhysicalPoint((2, 3))
    )


@pytest.mark.parametrize("out", ["o.nrrd", "o.mha", "o.mgz"])
def test_an_upright_slice_gets_a_third_axis_to_keep_its_place(out):
    affine = np.array([[0, 0, 1, 4], [2, 0, 0, 5], [0, 3, 0, 6], [0, 0, 0, 1.0]])
    nibabel.Nifti1Image(VALUES[0], affine).to_filename("v.nii")
    assert store(out, VALUES[None, :1], open_volume("v.nii")).shape == (5, 6)
    np.testing.assert_allclose(open_volume(out).affine, affine)


@pytest.mark.parametrize("out", OUTS)
@pytest.mark.parametrize(
    ("times", "channels", "shape", "dtype"),
    [
        (None, None, (5, 9, 3), "u1"),
        (None, 3, (4, 9, 7), "f4"),
        (2, None, (9, 7), "i4"),
        (None, 4, (9, 7), "i1"),
    ],
)
def test_a_bare_array_comes_back_as_it_was_written(out, times, channels, shape, dtype):
    values = noise((times or 1, channels or 1, *shape), dtype)
    result = store(out, values, times=times, channels=channels)
    np.testing.assert_array_equal(result, values[slice(None) if times else 0, slice(None) if channels else 0])
    assert sorted(os.listdir()) == [out, "o.raw"][: 1 + out.endswith(("hdr", "mhd"))]
    again = open_volume(out)  # which takes time for channels where the format doesn't tell them apart
    frames = [everything(again, time) for time in range(again.times or 1)]
    np.testing.assert_array_equal(np.squeeze(frames), values.squeeze())
    if out.endswith((".mrc", ".gz")):
        assert mrcfile.validate(out, io.StringIO())


@pytest.mark.parametrize("out", OUTS)
def test_an_older_result_stays_whole_while_a_plan_continues(out):
    old, new, spec = noise((1, 1, 5, 9, 7)), noise((1, 1, 5, 9, 7), seed=1), ResultSpec((5, 9, 7), "u2")
    store(out, old)
    first, before = plan(out, spec), {path: path.read_bytes() for path in Path().iterdir()}
    assert not first.exists()
    first.create()
    first.write((slice(0, 2), slice(None), slice(None)), new[0, :, :2])
    assert all(path.read_bytes() == content for path, content in before.items())
    second = plan(out, spec)
    assert second.exists()
    second.write((slice(2, 5), slice(None), slice(None)), new[0, :, 2:])
    for writer in (second, first):
        np.testing.assert_array_equal(finished(writer), new[0, 0])
    np.testing.assert_array_equal(everything(open_volume(out)), new[0])
    store(out, old)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize("out", ["o.nrrd", "o.mha", "o.mgz"])
def test_an_empty_sform_leaves_the_voxel_sizes(out):
    image = nibabel.Nifti1Image(VALUES, None)
    image.header["sform_code"], image.header["pixdim"][1:4] = 1, (1, 2, 3)
    image.to_filename("v.nii")
    store(out, VALUES[None, None], open_volume("v.nii"))
    assert open_volume(out).spacing == (1, 2, 3)


def test_a_segmentation_lists_its_labels_for_slicer():
    labels = np.zeros((1, 2, 4, 5, 6), "u1")
    labels[0, 0, 1], labels[0, 0, 2], labels[0, 1, 2] = 3, 7, 1
    store("o.seg.nrrd", labels, channels=2)
    values, header = nrrd.read("o.seg.nrrd")
    np.testing.assert_array_equal(values, labels[0])
    found = [(header[f"Segment{n}_Layer"], header[f"Segment{n}_LabelValue"]) for n in range(3)]
    assert found == [("0", "3"), ("0", "7"), ("1", "1")] and "Segment3_ID" not in header


def save_mrc(values, imod=None, **fields):
    with mrcfile.new("v.mrc", values, overwrite=True) as file:
        file.voxel_size = 1, 2, 3
        for name, value in fields.items():
            file.header[name] = value
    if imod is not None:
        with open("v.mrc", "r+b") as file:
            file.seek(152)
            file.write(np.array([1146047817, imod], "<i4").tobytes())
    return open_volume("v.mrc")


@pytest.mark.parametrize(
    ("fields", "axes", "spacing", "offset"),
    [
        ({"origin": (10, 20, 30), "nxstart": 5}, "ZYX", (3, 2, 1), (30, 20, 10)),
        ({"nxstart": -5, "nzstart": 2}, "ZYX", (3, 2, 1), (6, 0, -5)),
        ({}, "ZYX", (3, 2, 1), (0, 0, 0)),
        ({"mapc": 3, "mapr": 1, "maps": 2, "nxstart": 4}, "YXZ", (2, 1, 3), (0, 0, 12)),
        ({"mapc": 3, "mapr": 1, "maps": 2, "origin": (10, 20, 30)}, "YXZ", (2, 1, 3), (20, 10, 30)),
        ({"origin": (10, 20, 30), "imod": 1}, "ZYX", (3, 2, 1), (-30, -20, -10)),
        ({"origin": (10, 20, 30), "imod": 5}, "ZYX", (3, 2, 1), (30, 20, 10)),
        ({"origin": (10, 20, 30), "map": b"", "machst": 0}, "ZYX", (3, 2, 1), (0, 0, 0)),
    ],
)
@pytest.mark.parametrize("order", "<>")
def test_an_mrcs_axes_and_origin_are_kept_and_move_with_a_roi(fields, axes, spacing, offset, order):
    volume = save_mrc(VALUES.astype(("<" if "imod" in fields else order) + "i2"), **fields)
    assert (volume.axes, volume.spacing, volume.offset) == (axes, spacing, offset)
    np.testing.assert_array_equal(everything(volume)[0], VALUES)
    moved = np.add(offset, np.multiply(spacing, (1, 2, 3)))
    for channels in (None, 2):
        store("o.mrc", noise((1, channels or 1, 2, 2, 2)), volume, channels=channels, origin=(1, 2, 3))
        result = open_volume("o.mrc")
        assert (result.spatial_axes, result.shape, result.spacing) == (axes, (2, 2, 2), spacing)
        assert result.offset == pytest.approx(moved)
    store("o.nii", noise((1, 1, 2, 2, 2)), volume, origin=(1, 2, 3))
    np.testing.assert_allclose(
        nibabel.load("o.nii").affine[:3, 3], [moved[axes.index(a)] * 1e-7 for a in "XYZ"], rtol=1e-6
    )


@pytest.mark.parametrize(("imod", "value"), [(None, -56), (1, -56), (0, 200)])
def test_imod_says_whether_bytes_have_a_sign(imod, value):
    assert (everything(save_mrc(np.full((2, 3, 4), -56, "i1"), imod)) == value).all()


def test_an_mrc_without_a_cell_has_no_spacing_and_one_of_colours_has_channels():
    assert save_mrc(VALUES, cella=(0, 0, 0)).spacing is None
    colours = noise((1, 4, 15), "i1")
    volume = save_mrc(colours, mode=16, nx=5)
    np.testing.assert_array_equal(everything(volume)[1], colours.view("u1")[..., 1::3])


@pytest.mark.parametrize(
    "name", ["v.nrrd", "v.nhdr", "v.mha", "v.mhd", "v.mgz", "v.mgh", "v.mrc", "v.mrc.gz"]
)
@pytest.mark.parametrize("packed", [False, True])
def test_a_damaged_file_is_refused_by_name(name, packed, tmp_path):
    if name.startswith(("v.n", "v.mh")):
        SimpleITK.WriteImage(SimpleITK.GetImageFromArray(VALUES), name, packed)
    else:
        store(name, noise((1, 1, 9, 9, 9)))
    holder = open_volume(name).source.path
    for content in (
        holder.read_bytes()[:-30],
        bytes(100),
        b"Some text.\n" * (1 if holder.name != name else 200),
    ):
        holder.write_bytes(content)
        with pytest.raises(InputError, match=holder.name):
            open_volume(name).staged(tmp_path)


@pytest.mark.parametrize(
    ("name", "header", "message"),
    [
        ("v.nhdr", f"{NRRD}encoding: raw\ndata file: gone.raw\n", "gone.raw, which doesn't exist"),
        ("v.nhdr", f"{NRRD}encoding: raw\ndata file: LIST\na.raw\n", "a file for each slice"),
        ("v.mhd", f"{META}ElementDataFile = s%03d.raw 1 6 1\n", "a file for each slice"),
        ("v.mha", f"{META}ElementSpacing = 0,5 1 1\nElementDataFile = LOCAL\n", "write 0.5 1 1"),
        ("v.nrrd", f"{NRRD}encoding: hex\n\n00", "the encoding hex"),
        ("v.nrrd", f"{NRRD}encoding: raw\n\n00", "endian"),
        ("v.nrrd", f"{NRRD}endian: big\nencoding: gzip\n\n".replace("4 5", "4000 5000"), "can't hold"),
        ("v.mha", f"{META}ElementDataFile = LOCAL\n".replace("SHORT", "STRING"), "unknown type MET_STRING"),
    ],
)
def test_what_is_not_read_is_named(name, header, message):
    with pytest.raises(InputError, match=message):
        open_volume(write(name, header, b""))


@pytest.mark.parametrize("name", ["v.nrrd", "v.mha"])
def test_a_compressed_scan_is_converted_in_bounded_memory(name, tmp_path, monkeypatch):
    monkeypatch.setattr(boxes, "BLOCK_BYTES", 1 << 18)
    SimpleITK.WriteImage(SimpleITK.Image((256, 256, 256), SimpleITK.sitkUInt8) + 7, name, True)
    volume = open_volume(name)
    tracemalloc.start()
    staged, peak = volume.staged(tmp_path), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < volume.source.nbytes / 4 and (everything(staged) == 7).all()


def detached(name):
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(VALUES.T), name)
    return name


@pytest.mark.parametrize("name", ["v.nhdr", "v.mhd"])
def test_the_values_and_the_header_are_both_in_the_fingerprint(name):
    prints = {open_volume(detached(name)).fingerprint(), open_volume(name).fingerprint()}
    Path("v.raw").write_bytes(BIG)
    prints.add(open_volume(name).fingerprint())
    Path(name).write_text(Path(name).read_text().replace("0,0,0", "0,0,1").replace("= 0 0 0", "= 0 0 1"))
    assert len(prints | {open_volume(name).fingerprint()}) == 3


def test_a_data_file_is_neither_skipped_nor_a_volume_of_its_own(capfd):
    detached("a.mhd")
    np.save("b.npy", np.asfortranarray(VALUES))
    write("b.nhdr", f"{NRRD}endian: little\nencoding: raw\nbyte skip: -1\ndata file: ./b.npy\n", b"")
    assert volumes_in(Path()) == [Path("a.mhd"), Path("b.nhdr")] and not capfd.readouterr().err
    with pytest.raises(InputError, match="would overwrite an input"):
        plan("b.npy", ResultSpec(VALUES.shape, "f4"), open_volume("b.nhdr"))


@pytest.mark.parametrize("arguments", ["a.mhd -o o.mhd", "b.mhd --mask a.mhd -o o.nhdr"])
def test_no_result_takes_the_name_of_a_data_file_in_use(arguments, capfd):
    os.rename(detached("o.mhd"), "a.mhd")
    detached("b.mhd")
    assert main(["infer", *arguments.split(), "--devices", "cpu"]) == 2
    assert "would overwrite" in capfd.readouterr().err
    assert Path("o.raw").read_bytes() == Path("b.raw").read_bytes() == LITTLE


def test_two_headers_of_one_name_have_a_data_file_each():
    store("v.nhdr", -VALUES[None, None], open_volume(detached("v.mhd")))
    np.testing.assert_array_equal(everything(open_volume("v.mhd"))[0], -nrrd.read("v.nhdr")[0])


def test_a_detached_result_is_made_again_if_its_values_are_gone(capfd):
    def run():
        gpujobs.infer("v.mhd", np.negative, ["cpu"], out="o.nhdr", run_dir="run", roi=np.s_[1:, :, 2:])
        np.testing.assert_array_equal(nrrd.read("o.nhdr")[0], -VALUES[1:, :, 2:])
        return "finished already" in capfd.readouterr().err

    detached("v.mhd")
    assert (run(), run(), os.remove("o.raw"), run()) == (False, True, None, False)
    assert SimpleITK.ReadImage("o.nhdr").GetOrigin() == (1, 0, 2)


def test_nibabels_own_mgz_is_read_as_nibabel_does():
    path = Path(nibabel.__file__).parent / "tests" / "data" / "test.mgz"
    if not path.exists():
        pytest.skip("this nibabel has no sample files")
    volume, image = open_volume(path, axes="XYZT"), nibabel.load(path)
    np.testing.assert_array_equal(everything(volume, 1)[0], image.dataobj[..., 1])
    np.testing.assert_allclose(volume.affine, image.affine)
    store("o.mgz", noise((2, 1, *volume.shape), "f4"), volume, times=2)
    np.testing.assert_allclose(nibabel.load("o.mgz").affine, image.affine, atol=1e-5)
    assert nibabel.load("o.mgz").header["tr"] == image.header["tr"] == 2


@needs_samples
@pytest.mark.parametrize(
    "name", ["CTChest4.nrrd", "Segmentation.seg.nrrd", "SegmentationOverlapping.seg.nrrd"]
)
def test_slicers_files_are_read_as_itk_does_and_keep_their_grid(name):
    volume = assert_as_itk_reads(SAMPLES / "slicerio" / name)
    store(name, everything(volume)[None], volume, channels=volume.channels if "C" in volume.axes else None)
    (values, header), (expected, original) = nrrd.read(name), nrrd.read(str(volume.path))
    np.testing.assert_array_equal(values, expected)
    for field in ("space", "space directions", "space origin", "kinds", "encoding"):
        np.testing.assert_array_equal(header[field], original[field])


@needs_samples
@pytest.mark.parametrize("name", ["EMD-3001.map", "EMD-3197.map", "emd_3197.map.gz"])
def test_emdbs_maps_are_read_as_mrcfile_does_and_keep_their_cell(name):
    volume = open_volume(SAMPLES / "mrcfile" / name)
    store(name, everything(volume)[None], volume)
    with mrcfile.open(volume.path) as original, mrcfile.open(name) as result:
        np.testing.assert_array_equal(result.data, original.data)
        sizes = dict(zip("XYZ", original.voxel_size.item(), strict=True))
        assert volume.spacing == pytest.approx([sizes[letter] for letter in volume.axes])
        for field in ("cella", "cellb", "mapc", "mapr", "mx", "mz", "nxstart", "nystart", "origin", "dmax"):
            assert result.header[field] == original.header[field]
    lost = [plan(out, ResultSpec(volume.shape, "f4"), volume).lost_geometry() for out in ("o.mrc", "o.nii")]
    assert lost == [None, "cell angles; an .mrc does" if "3001" in name else None]
