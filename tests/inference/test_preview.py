from pathlib import Path

import imagecodecs
import numpy as np
import pytest

from gpujobs.inference.preview import PANEL, SMALL_PANEL, write_positions_preview, write_preview
from gpujobs.loaders.volumes import ResultSpec, open_volume


def panels(volume, result, spec):
    write_preview("p.png", volume, result, spec)
    return imagecodecs.png_decode(Path("p.png").read_bytes())


def centres(sheet, rows, columns):
    cells = [np.array_split(row, columns, axis=1) for row in np.array_split(sheet, rows)]
    return [[tuple(cell[len(cell) // 2, cell.shape[1] // 2].tolist()) for cell in row] for row in cells]


def test_each_central_plane_of_the_roi_is_shown_beside_its_labels():
    array = np.zeros((40, 40, 40), np.float32)
    array[28:33, 8:13, 18:23] = 1
    labels = array[20:, :20, 10:30].astype(np.uint8)
    sheet = panels(open_volume(array), labels, ResultSpec(labels.shape, "u1", origin=(20, 0, 10)))
    assert centres(sheet, 3, 3) == [[(255, 255, 255), (255, 64, 64), (255, 150, 150)]] * 3


@pytest.mark.parametrize("fill", [0, np.nan, np.inf])
@pytest.mark.parametrize(("shape", "axes"), [((5, 48, 1), "ZYX"), ((9, 7, 3), "YXC"), ((2, 2, 9, 7), "TCYX")])
@pytest.mark.filterwarnings("error")
def test_thin_flat_and_invalid_values_still_give_a_picture(shape, axes, fill):
    volume = open_volume(np.full(shape, fill, np.float32), axes=axes)
    for channels in (None, 2):
        result = np.full([n for n in (volume.times, channels, *volume.shape) if n], fill, np.float32)
        sheet = panels(volume, result, ResultSpec(volume.shape, "f4", channels, volume.times))
        assert centres(sheet, 1, 3) == [[(0, 0, 0)] * 3]


def test_only_samples_of_a_huge_volume_are_read():
    class Huge:
        shape, dtype, values_read = (20_000,) * 3, np.dtype("f4"), 0

        def __getitem__(self, box):
            values = np.broadcast_to(np.float32(1), self.shape)[box]
            self.values_read += values.size
            return values

    huge = Huge()
    panels(open_volume(huge), huge, ResultSpec(huge.shape, "f4"))
    assert 0 < huge.values_read <= 6 * PANEL**2


def test_positions_are_marked_on_the_input():
    write_positions_preview("p.png", open_volume(np.zeros((9, 9))), np.array([[4, 4]]))
    sheet = imagecodecs.png_decode(Path("p.png").read_bytes())
    assert centres(sheet, 1, 2) == [[(0, 0, 0), (255, 64, 64)]]


def test_all_planes_share_one_scale_on_which_negative_results_are_dark():
    array = np.full((21, 21, 21), -5, np.float32)
    array[10, :6, :6], array[:6, 10, :6], array[8:13, 8:13, 8:13] = 8, -9, 2
    sheet = panels(open_volume(array), array, ResultSpec(array.shape, "f4"))
    first, second, third = centres(sheet, 3, 3)
    assert first == second == third
    assert first[1] == (70, 15, 110)
    assert sheet[SMALL_PANEL - 10, 2 * SMALL_PANEL - 10].tolist() == [0, 0, 0]
