"""A DICOM series gives the right volume, or a message that names the cause."""

import shutil
import tracemalloc
from pathlib import Path

import imagecodecs
import nibabel
import numpy as np
import pydicom
import pytest
from pydicom import uid
from scipy.spatial.transform import Rotation

from gpujobs import InputError
from gpujobs.loaders.volumes import ResultSpec, formats, open_volume, plan_result
from tests.loaders.volumes.dicom_samples import AFFINE, dataset, enhanced, image, save, scan, series
from tests.loaders.volumes.samples import everything

PUBLIC = Path(pydicom.__file__).parent / "data" / "test_files"


def check(source, values, affine=AFFINE, **options):
    volume = open_volume(source, **options)
    assert volume.axes == "XYZ"
    for form in (volume, volume.staged(Path(".staged"))):
        np.testing.assert_allclose(everything(form)[0], values, rtol=1e-7)
        np.testing.assert_allclose(form.read(np.s_[1:5, 2:, 1::2])[0], values[1:5, 2:, 1::2], rtol=1e-7)
    np.testing.assert_allclose(volume.affine, affine, atol=1e-4)
    np.testing.assert_allclose(volume.spacing, np.linalg.norm(affine[:3, :3], axis=0), atol=1e-4)


def oblique(seed):
    rng, affine = np.random.default_rng(seed), np.eye(4)
    affine[:3, :3] = Rotation.random(random_state=seed).as_matrix() * rng.uniform(0.3, 4, 3)
    affine[:3, 3] = rng.uniform(-200, 200, 3)
    return affine


def own_rescale(index, data):
    data.RescaleSlope, data.RescaleIntercept = 0.25 * (index + 1), -10 * index


@pytest.mark.parametrize("seed", range(6))
def test_slices_go_by_position_in_any_orientation_and_have_their_own_rescale(seed):
    series("ct", scan(), oblique(seed), ["IM{}", "{}.IMA", "1.2.3.{}"][seed % 3], own_rescale)
    check("ct", scan() * 0.25 * np.arange(1, 6) - 10 * np.arange(5), oblique(seed))


@pytest.mark.parametrize("seed", range(6))
def test_it_equals_the_nifti_that_simpleitk_makes_of_it(seed):
    itk = pytest.importorskip("SimpleITK")
    affine = oblique(seed) * [1, 1, (-1) ** seed, 1]
    series("ct", scan(), affine, RescaleSlope=1, RescaleIntercept=-1024)
    itk.WriteImage(itk.ReadImage(itk.ImageSeriesReader.GetGDCMSeriesFileNames("ct")), "theirs.nii")
    check("ct", nibabel.load("theirs.nii").get_fdata(), nibabel.load("theirs.nii").affine)


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian, "RLE"])
def test_an_enhanced_files_frames_are_sorted_and_rescaled(syntax):
    data = enhanced(scan(), [3, 0, 4, 1, 2], [1, 2, 3, 4, 5], oblique(1))
    if syntax == "RLE":
        data.compress(uid.RLELossless)
    else:
        data.file_meta.TransferSyntaxUID = syntax
    for path in (file := save(data, "mr/IM1"), file.parent):
        check(path, scan() * np.arange(1, 6), oblique(1))


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (
            uid.JPEGLosslessSV1,
            lambda a: imagecodecs.jpeg8_encode(a.view("u2"), lossless=True, bitspersample=16),
        ),
        (uid.JPEGLSLossless, lambda a: imagecodecs.jpegls_encode(a.view("u2"))),
        (uid.JPEG2000Lossless, lambda a: imagecodecs.jpeg2k_encode(a, codecformat="j2k", reversible=True)),
    ],
)
def test_compressed_slices_keep_their_negative_values(syntax, encode):
    def compress(index, data):
        data.PixelData = pydicom.encaps.encapsulate([encode(data.pixel_array)])
        data.file_meta.TransferSyntaxUID = syntax

    series("ct", scan(), each=compress)
    check("ct", scan())


def test_old_files_without_a_preamble_are_slices_too():
    for file in series("ct", scan()):
        data = pydicom.dcmread(file)
        data.preamble, data.file_meta = None, pydicom.FileMetaDataset()
        data.save_as(file, implicit_vr=True, little_endian=True)
    check("ct", scan())


@pytest.mark.parametrize("form", ["RLE", "bigendian", "implicit", "jp2klossless", "jpeg_ls_lossless"])
def test_pydicoms_own_samples_read_alike_in_every_encoding(form):
    expected = pydicom.dcmread(PUBLIC / "MR_small.dcm").pixel_array
    np.testing.assert_array_equal(
        everything(open_volume(PUBLIC / f"MR_small_{form}.dcm"))[0, ..., 0], expected.T
    )


def test_what_comes_with_a_series_is_passed_over(capfd):
    files = series("ct", scan())
    series("ct", scan(2), name="scout{}", number=1, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    series("ct", scan(1), oblique(0), "reference{}")
    save(image(np.zeros((4, 4), "u1"), 999), "ct/dose-screen")
    save(dataset(uid.BasicTextSRStorage), "ct/report.dcm")
    shutil.copy(PUBLIC / "dicomdirtests" / "DICOMDIR", "ct")
    shutil.copy(files[2], "ct/IM2 (copy)")
    for name in ("README", "preview.png", "._IM1"):
        Path("ct", name).write_text("text")
    assert formats.volumes_in(Path("ct")) == [Path("ct")] and not formats.is_folder(Path("ct"))
    check("ct", scan())
    said = capfd.readouterr().err
    assert all(words in said for words in ("README, preview.png", "999 (CT, 1 image", "duplicates"))


@pytest.mark.parametrize(
    ("second", "cause", "label"),
    [
        (
            {"number": 3, "SeriesDescription": "venous"},
            r"holds 2 series.* 3 \(CT, venous, 5 images of 8×6",
            "3",
        ),
        ({"EchoTime": 20}, r"several images at each position.* 2\.2 \(CT, echo time 20", "2.2"),
        ({"TemporalPositionIdentifier": 2}, "time point 1.*time point 2", "2.2"),
    ],
)
def test_several_series_echoes_or_time_points_are_offered_as_choices(second, cause, label):
    first = {"EchoTime": 4.5, "TemporalPositionIdentifier": 1}
    series("mr", scan(), **first)
    series("mr", scan(seed=1), name="B{}", **first | second)
    with pytest.raises(InputError, match=cause):
        open_volume("mr")
    check("mr", scan(seed=1), dataset=label)
    with pytest.raises(InputError, match="no series '9'"):
        open_volume("mr", dataset="9")


def moved(axis, by):
    def move(index, data):
        data.ImagePositionPatient[axis] += by(index)

    return move


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"each": moved(2, lambda index: 5 * (index > 2))}, "gap, with 2 slices missing.* 7.5 mm apart"),
        ({"each": moved(2, lambda index: 1 * (index > 2))}, "uneven slice spacing"),
        ({"each": moved(0, lambda index: 3 * (index == 2))}, "shifted sideways"),
        ({"each": moved(2, lambda index: -2.5 * (index == 2))}, "different images at one position"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "M", "MOSAIC"]}, "mosaic"),
        ({"Rows": 60000, "Columns": 60000}, "cut short"),
    ],
)
def test_slices_that_make_no_regular_volume_are_refused_by_cause(options, cause):
    series("ct", scan(), **options)
    with pytest.raises(InputError, match=cause):
        open_volume("ct")


def test_rounded_positions_are_no_unevenness_and_no_tilt(capfd):
    def rounded(index, data):
        data.ImagePositionPatient = [round(value, 2) for value in data.ImagePositionPatient]

    series("ct", scan(9), oblique(2), each=rounded)
    np.testing.assert_allclose(open_volume("ct").affine, oblique(2), atol=0.01)
    assert not capfd.readouterr().err


def test_a_tilted_gantry_gives_a_sheared_affine_and_a_note(capfd):
    affine = AFFINE.copy()
    affine[:3, :2] = Rotation.from_euler("x", 20, degrees=True).as_matrix() @ affine[:3, :2]
    series("ct", scan(), affine)
    check("ct", scan(), affine)
    assert "gantry tilt of 20°" in capfd.readouterr().err


@pytest.mark.parametrize("kept", [0, 100, 140, 400, -110, -20])
def test_a_last_slice_that_is_cut_short_is_named_and_not_left_out(kept):
    last = series(
        "ct",
        scan(),
    )[-1]
    last.write_bytes(last.read_bytes()[:kept])
    with pytest.raises(InputError, match=f"{last.name} is damaged"):
        everything(open_volume("ct"))


def test_a_change_to_any_slice_is_noticed():
    files = series("ct", scan())
    volume, before = open_volume("ct"), open_volume("ct").fingerprint()
    assert volume.fingerprint() == before
    files[3].write_bytes(files[3].read_bytes() + bytes(8))
    assert volume.fingerprint() != before
    with pytest.raises(InputError, match="changed while it was being read"):
        everything(volume)


@pytest.mark.parametrize("one_file", [False, True])
def test_memory_follows_the_slice(one_file):
    values = np.zeros((256, 256, 40), "i2")
    save(enhanced(values, list(range(40)), [1] * 40), "ct/a") if one_file else series("ct", values)
    volume = open_volume("ct")
    tracemalloc.start()
    volume.staged(Path("staged"))
    peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
    assert peak < values.nbytes / 4


def test_radiographs_are_images_by_themselves_and_bone_is_bright():
    rows = np.arange(12, dtype="u1").reshape(3, 4)
    files = [save(image(rows, 1, f"MONOCHROME{n}", Modality="DX"), f"chest/{n}") for n in (1, 2)]
    assert formats.volumes_in(Path("chest")) == files
    for file, expected in zip(files, (255 - rows, rows), strict=True):
        np.testing.assert_array_equal(everything(open_volume(file))[0], expected)


def test_a_films_frames_are_time_points():
    frames = np.arange(72, dtype="u1").reshape(2, 3, 4, 3)
    volume = open_volume(save(image(frames, 1, "RGB", FrameTime=40), "us.dcm"))
    assert (volume.axes, volume.header.timing.step) == ("TYXC", 0.04)
    for form in (volume, volume.staged(Path("staged"))):
        np.testing.assert_array_equal(form.read(np.s_[:, :], 1), frames[1].transpose(2, 0, 1))


def test_dicom_is_not_written_and_a_report_is_no_volume():
    series("ct", scan())
    with pytest.raises(InputError, match="only reads"):
        plan_result(Path("out.dcm"), ResultSpec((8, 6, 5), "u1"), open_volume("ct"), "token")
    with pytest.raises(InputError, match="no DICOM image"):
        open_volume(PUBLIC / "rtstruct.dcm")


def test_a_file_beside_the_folder_of_a_series_is_not_taken_for_the_scan(capsys):
    series("plan/CT", scan())
    save(image(scan()[..., 0].T, 9, Modality="RTDOSE"), "plan/RD.dcm")
    with pytest.raises(InputError, match=r"2 DICOM volumes: name one of RD\.dcm, CT"):
        open_volume("plan")
    series("plan", scan(3), number=4)
    assert open_volume("plan").shape == (8, 6, 3)
    assert "without the DICOM in CT\n" in capsys.readouterr().err


def test_itk_lays_the_nifti_result_of_a_tilted_series_over_that_series():
    itk, tilted = pytest.importorskip("SimpleITK"), AFFINE.copy()
    tilted[1, 2] = 0.6
    files = series("ct", scan(), tilted)
    writer = plan_result(Path("seg.nii"), ResultSpec(scan().shape, "u1"), open_volume("ct"), "token")
    writer.create()
    writer.finish()
    ours, theirs = itk.ReadImage("seg.nii"), itk.ReadImage(list(map(str, files)))
    corners = [each.TransformIndexToPhysicalPoint((7, 5, 4)) for each in (ours, theirs)]
    np.testing.assert_allclose(*corners, atol=1e-4)
    np.testing.assert_allclose(nibabel.load("seg.nii").affine, tilted, atol=1e-5)


def test_a_slope_of_zero_means_none():
    series("ct", scan(), RescaleSlope=0, RescaleIntercept=-5)
    check("ct", scan() - 5)


def test_series_that_share_a_uid_are_called_series():
    for number in (2, 3):
        series("ct", scan(), name=f"S{number}_{{}}", number=number, SeriesInstanceUID="1.2")
    with pytest.raises(InputError, match="holds 2 series"):
        open_volume("ct")
