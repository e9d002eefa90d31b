import csv
import os
from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile

from gpujobs.errors import InputError
from gpujobs.loaders import positions as positions_module
from gpujobs.loaders.positions import read_csv, read_positions, read_table, write_predictions
from gpujobs.loaders.volumes import open_volume

VOLUME = open_volume(np.zeros((10, 30, 50), np.uint8))
VOXELS = [[3, 17, 41], [0, 2, 5]]


def read(text, volume=VOLUME, **options):
    Path("p.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_positions("p.csv", volume, **options)


def written(positions, predictions):
    write_predictions("out.csv", positions, predictions)
    with open("out.csv", newline="") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize(
    "text",
    [
        "index,axis-0,axis-1,axis-2,size\n0,3.2,16.8,41.0,9\n1,0.0,2.0,5.0,9\n",
        " ,Area,Mean,Min,Max,X,Y,Slice\n1,0,9,9,9,41.500,17.500,4\n2,0,9,9,9,5.000,2.000,1\n",
        " \tX\tY\tSlice\n1\t41,500\t17,500\t4\n2\t5,000\t2,000\t1\n",
        "z,y,x\n3,17,41\n0,2,5",
        "Slice,Y,X, \n4,17.5,41.5,1\n1,2,5,2",
        "X;Y;Z\r\n41,2;17;3\r\n5;2;-0,1\r\n",
        '\ufeff"X (px)","Y [px]",Z_vox\n"41,2",17,3\n5,2,0\n',
        "Nuclei, x, y and z\n\n,,,\n z , y , x ,\n3, 17, 41,\n\n,,,\n0, 2, 5,\n",
        "sep=;\nz;y;x\n3;17;41\nz;y;x\n# the faint one\n0;2;5\n",
        "label,centroid-0,centroid-1,centroid-2\n1,3,17,41\n2,0,2,5\n",
        ",0,1,2\n0,3,17,41\n1,0,2,5\n",
        "# x y z\n4.1e+01 1.7e+01 3.0e+00\n5 2 0\n",
        "# x,y,z\n41,17,3\n5,2,0\n",
        "3,17,41\r0,2,5\r",
        "My points 2024\n3,0;17,0;41,0\n0;2;5\n",
        "  3  17  41\n  0   2   5\n",
        "3,0 17,0 41,0\n0 2 5\n",
        "z,y,x,name\n3,17,41,Zoë\n0,2,5\n".encode("cp1252"),
    ],
)
def test_tables_as_people_save_them_give_the_same_voxels(text):
    voxels = read(text).voxels
    assert voxels.dtype == np.int64 and voxels.tolist() == VOXELS


def test_arrays_lists_and_npy_files_are_in_array_order_and_records_go_by_name():
    np.save("p.npy", np.array(VOXELS) + 0.3)
    records = np.rec.fromarrays(np.array(VOXELS).T[::-1], names="x,y,z")
    for source in (VOXELS, np.array(VOXELS, "u1"), "p.npy", records):
        assert read_positions(source, VOLUME).voxels.tolist() == VOXELS
    assert read_positions([], VOLUME).voxels.shape == (0, 3)


def test_named_columns_follow_the_volumes_axes():
    array = np.zeros((50, 30, 10))
    assert read("z,y,x\n3,17,41", open_volume(array, axes="XYZ")).voxels.tolist() == [[41, 17, 3]]
    napari = "index,axis-0,axis-1,axis-2\n0,1,20,7"
    assert read(napari, open_volume(array, axes="CYX")).voxels.tolist() == [[20, 7]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("z,y,x\n1,2,3\n\n1,30,3\n", r"row 4: the position z, y, x = \(1, 30, 3\) is outside"),
        ("z,y,x\n-1,2,3\n", "row 2: .* is outside"),
        ("z,y,x\n1e30,2,3\n", "row 2: .* is outside"),
        ("X,Y,Slice\n1,2,0\n", r"row 2: .*voxel \(-1, 2, 1\)"),
        ("seriesuid,coordX,coordY,coordZ\na,-56.1,-67.8,-311.9\n", "row 2: .* has no affine"),
        ("z,y,x\n1,two,3\n", "row 2: y is 'two', not a number"),
        ("#DIV/0!,2,3\n1,2,3\n", "row 1: z is '#DIV/0!'"),
        ("id,z,y,x\n1,1,2,3\nTotal,1,2,3\n", "row 3: 'Total' starts a summary"),
        ("image,z,y,x\na,1,2,3\n,1,2,3\n", "row 3: it names no scan"),
        ("z,y,x\n1,nan,3\n", "row 2: y is 'nan'"),
        ("z,y,x\n1,2\n", "row 2: x is empty"),
        ("1,2O,3\n1,2,3\n", "row 1: y is '2O'"),
        ("z,y,x\n1,5,2,5,3,5\n", "row 2: it has 6 cells"),
        ('z,y,x,a,b\n1,2,3,"open,4\n1,2,3,4,5\n', "row 2: a quote"),
        ('z,y,x,a\n1,2,3,"open\n1,2,3,4\n', "row 2: a quote"),
        ("a,b,c\n1,2,3\n", "row 1: 'a, b, c' names no coordinates"),
        ("x,y\n1,2\n", "has no column z"),
        ("x,y,z,X\n1,2,3,4\n", "two columns called x"),
        ("axis-0,axis-1\n1,2\n", "has 2 coordinates"),
        ("1,2,3,4\n", "row 1: it has 4 numbers"),
        ("z,y,x (um)\n1,2,3\n", "is a length that can't be placed"),
        ("no spots\n", "no row of coordinates"),
        ("z,y,x\n1,2,3\n".encode("utf-16"), "save it as CSV UTF-8"),
    ],
)
def test_a_bad_table_is_refused_with_its_row_and_cause(text, message):
    with pytest.raises(InputError, match=r"p\.csv.*" + message):
        read(text)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([[1, 2, 3], [1, 2, 50]], "row 1: .* is outside"),
        ([[1, 2, np.nan]], "row 0: x is 'nan'"),
        ([[1, 2, 3], [1, 2]], "differ in length"),
        (np.zeros((3, 1000)), r"shape \(3, 1000\)"),
        (np.zeros((2, 3), bool), "must be numbers"),
        ("absent.csv", "no file of positions"),
    ],
)
def test_a_bad_array_is_refused(source, message):
    with pytest.raises(InputError, match=message):
        read_positions(source, VOLUME)


def test_tables_past_the_limits_are_refused(monkeypatch):
    too_many = np.broadcast_to(np.uint8(0), (positions_module.MAX_POSITIONS + 1, 3))
    with pytest.raises(InputError, match="more than the limit"):
        read_positions(too_many, VOLUME)
    Path("big.csv").touch()
    os.truncate("big.csv", read_csv.MAX_TEXT_BYTES + 1)
    with pytest.raises(InputError, match="larger than the limit"):
        read_positions("big.csv", VOLUME)


def test_a_mark_before_three_digits_is_not_guessed_where_both_readings_fit():
    wide = open_volume(np.broadcast_to(np.uint8(0), (2000, 2000)))
    for cell in ("1,234", "1.234"):
        with pytest.raises(InputError, match=f"row 2: {cell} could be 1234 or 1.234"):
            read(f"y;x\n{cell};5\n", wide)
    assert read("y;x\n1,234;5,25\n", wide).voxels.tolist() == [[1, 5]]
    assert read("y;x\n1.234,2;1 500\n", wide).voxels.tolist() == [[1234, 1500]]
    assert read("y,x\n1.234,5\n", wide).voxels.tolist() == [[1, 5]]


def test_world_coordinates_go_through_the_affine_and_other_scans_are_left_out():
    affine = np.array([[0, -0.7, 0, 180], [0.8, 0, 0.1, 60], [0, 0, 2.5, -330], [0, 0, 0, 1]])
    for name in ("1.3.6.1", "1.3.6.9"):
        nibabel.Nifti1Image(np.zeros(VOLUME.shape, "i2"), affine).to_filename(f"{name}.nii.gz")
    volume, unlisted = open_volume("1.3.6.1.nii.gz"), open_volume("1.3.6.9.nii.gz")
    ras = nibabel.affines.apply_affine(affine, VOXELS)
    rows = [f"1.3.6.1,{-r},{-a},{s},{i}\n" for i, (r, a, s) in enumerate(ras)]
    heading = "seriesuid,coordX,coordY,coordZ,class\n"
    assert read(heading + "".join(rows), unlisted).voxels.tolist() == VOXELS
    positions = read(heading + rows[0] + "1.3.6.2,9e9,0,0,7\n" + rows[1], volume)
    assert positions.voxels.tolist() == VOXELS
    assert (positions.column("label", "Class"), positions.column("size")) == (["0", "1"], None)
    assert len(read_positions(read_table("p.csv"), unlisted, required=False)) == 0
    with pytest.raises(InputError, match="covers 2 scans"):
        read_positions("p.csv", unlisted)
    assert read("r,a,s\n" + ",".join(map(str, ras[0])), volume).voxels.tolist() == VOXELS[:1]


def test_fiji_on_a_calibrated_stack_has_to_name_its_unit():
    metadata = {"axes": "ZYX", "spacing": 3, "unit": "um"}
    tifffile.imwrite("v.tif", np.zeros(VOLUME.shape, "u1"), imagej=True, resolution=(4, 4), metadata=metadata)
    volume = open_volume("v.tif")
    with pytest.raises(InputError, match="pixels or a length"):
        read(" ,X,Y,Slice\n1,10.375,4.375,4", volume)
    for text in (" ,X (µm),Y (µm),Slice\n1,10.375,4.375,4", " ,X (px),Y (px),Slice\n1,41,17,4"):
        assert read(text, volume).voxels.tolist() == VOXELS[:1]


def test_predictions_stand_beside_the_tables_own_columns_and_formulas_stay_text():
    positions = read('z;y;x;=note;shift\n3;17;41,2;"=1+1";-2,5\n-0,1;2;5;@a, b;-1+2\n')
    assert written(positions, np.array([[0.1, -3], [1e-9, 2]], np.float32)) == [
        ["z", "y", "x", "'=note", "shift", "prediction_0", "prediction_1"],
        ["3", "17", "41.2", "'=1+1", "-2,5", "0.1", "-3.0"],
        ["-0.1", "2", "5", "'@a, b", "'-1+2", "1e-09", "2.0"],
    ]
    again = written(read_positions("out.csv", VOLUME), np.array([4, 5], np.uint8))
    assert [row[-1] for row in again] == ["prediction2", "4", "5"]


def test_a_long_table_is_written_whole_or_not_at_all():
    voxels = np.random.default_rng(0).integers(0, 10, (40_000, 3))
    rows = written(read_positions(voxels, VOLUME), np.arange(len(voxels)))
    assert rows[0] == ["z", "y", "x", "prediction"]
    np.testing.assert_array_equal(np.array(rows[1:], int), np.column_stack([voxels, np.arange(len(voxels))]))

    class Failing:
        shape = (2,)

        def __getitem__(self, key):
            raise OSError("the disk is gone")

    before = Path("out.csv").read_bytes()
    with pytest.raises(OSError, match="is gone"):
        write_predictions("out.csv", read_positions(VOXELS, VOLUME), Failing())
    assert os.listdir() == ["out.csv"] and Path("out.csv").read_bytes() == before


@pytest.mark.parametrize("text", ["z,y,x\n", ",z,y,x,", "image;x;y;z\n\n", "# z y x\n", "", '""\n'])
def test_a_table_without_rows_has_no_positions(text):
    assert read(text).voxels.shape == (0, 3)


def test_an_array_without_rows_has_no_positions_and_a_masked_row_is_refused():
    volume = open_volume(np.zeros((4, 4)))
    np.save("none.npy", np.empty((0, 2)))
    for source in ([], "none.npy"):
        assert read_positions(source, volume).voxels.shape == (0, 2)
    with pytest.raises(InputError, match="row 1: y is 'nan'"):
        read_positions(np.ma.masked_equal([[1, 2], [0, 1]], 0), volume)


@pytest.mark.parametrize(
    ("imagej", "origin", "length", "voxel", "noted"),
    [(True, 2, 6, 8, False), (False, 100, 104, 8, False), (False, 100, 4, 8, False), (False, 2, 4, 8, True)],
)
def test_lengths_count_from_the_origin_where_they_must(imagej, origin, length, voxel, noted, capfd):
    metadata = {"unit": "um", "xorigin": -2 * origin}
    if not imagej:
        metadata = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5, "Plane": {"PositionX": [origin]}}
    image = np.zeros((20, 20), "u1")
    tifffile.imwrite("v.tif", image, imagej=imagej, ome=not imagej, resolution=(2, 2), metadata=metadata)
    assert read(f"y (um),x (um)\n1,{length}\n", open_volume("v.tif")).voxels.tolist() == [[2, voxel]]
    assert ("first voxel" in capfd.readouterr().err) == noted
