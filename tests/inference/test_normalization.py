"""A normalisation's steps in a volume's run: in windows, tiles, points and time points."""

import nibabel
import numpy as np
from scipy import ndimage

from gpujobs import Model, Windows, infer
from tests.inference.models import CPUS, identity
from tests.loaders.volumes.by_hand import by_hand, head
from tests.loaders.volumes.test_intensity import assert_close

STEPS = "clip percentiles 1 99, zscore body per slice; percentiles 2 99.8 nonzero"


def test_each_time_point_has_its_own_statistics_without_nan_on_any_devices():
    series = np.stack([head((70, 8, 9), "f4", seed=time) * (time + 1) for time in range(2)])
    series[1, :, 30, 2, 2] = np.nan
    model, options = Model(identity, normalize=STEPS), {"axes": "TCZYX", "threads": 1}
    one, two = (infer(series, model, devices, tiling=Windows(8), **options) for devices in (CPUS[:1], CPUS))
    assert_close(one, np.stack([by_hand(each, STEPS) for each in series]))
    assert one.tobytes() == two.tobytes()


def test_steps_after_resampling_work_on_the_models_grid():
    array, text = head((8, 10, 6), "f4", channels=1), "clip 0 50, resample, percentiles 5 95 per slice"
    nibabel.Nifti1Image(array[0], np.diag([2, 1, 2, 1])).to_filename("scan.nii")

    def resized(values, factors=(1, 2, 1, 2)):
        return ndimage.zoom(values, factors, order=1, mode="nearest", grid_mode=True)

    result = infer("scan.nii", Model(identity, normalize=text, spacing=1), CPUS, tiling=Windows(8))
    assert_close(result, resized(by_hand(array, text, 2, resized), (1, 0.5, 1, 0.5))[0])
