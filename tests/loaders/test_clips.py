import numpy as np
import pytest

from gpujobs import InputError
from gpujobs.loaders import ClipLoader


def video(frames):
    """Each pixel's three channels are its frame, row and column."""
    return np.moveaxis(np.indices((frames, 6, 8)), 0, -1).astype(np.uint8)


def test_a_clip_is_consecutive_frames_with_one_crop_and_one_mirroring():
    np.save("long.npy", video(9))
    loader = ClipLoader(["long.npy", video(5)], [0, 1], 3, step=2, crop=4, mirror=True)
    starts, mirrored = [set(), set()], set()
    for x, y in (loader.batch(epoch, 0) for epoch in range(40)):
        assert x.shape == (2, 3, 3, 4, 4)
        for (frames, rows, columns), label in zip(x, y, strict=True):
            assert np.all(np.diff(frames, axis=0) == 2)
            assert np.all(rows == rows[0]) and np.all(columns == columns[0])
            starts[label].add(frames[0, 0, 0])
            mirrored.add(columns[0, 0, 1] < columns[0, 0, 0])
    assert starts == [{0, 1, 2, 3, 4}, {0}]
    assert mirrored == {True, False}


@pytest.mark.parametrize(("dtype", "rest"), [("f4", None), ("u1", 128)])
def test_a_mirror_negates_horizontal_flow_only(dtype, rest):
    flow = np.random.default_rng(0).integers(-20, 20, (4, 2, 5, 6))
    stored = [(flow + (rest or 0)).astype(dtype)] * 12
    x = ClipLoader(stored, None, 4, axes="TCYX", flow=True, stacked=True, mean=rest, mirror=True).batch(0, 0)
    mirrored = flow[..., ::-1] * np.reshape([-1, 1], (2, 1, 1))
    assert np.array_equal(np.unique(x, axis=0), np.unique([flow, mirrored], axis=0).reshape(2, 8, 5, 6))


def test_validation_takes_the_middle_in_space_and_time():
    (x,) = ClipLoader([video(9)], None, 3, crop=2, centred=True).batch(0, 0)
    assert np.array_equal(x, np.moveaxis(video(9)[3:6, 2:4, 3:5], -1, 0))


@pytest.mark.parametrize(
    ("videos", "options", "message"),
    [
        ([video(9), video(2)], {}, r"videos\[1\] has 2 frames, but a clip spans 3"),
        ([video(9), video(9)[:, :5]], {}, "set crop"),
        ([video(9)], {"flow": True}, "2 channels"),
        ([video(9)[..., :2]], {"flow": True, "mirror": True}, "mean=128"),
        ([video(9)[0]], {}, "four axes"),
        ([video(9)], {"axes": "THWC"}, "axes must be"),
    ],
)
def test_bad_input_is_refused_at_once(videos, options, message):
    with pytest.raises(InputError, match=message):
        ClipLoader(videos, None, 3, **options)
