import csv
from pathlib import Path

import numpy as np
import pytest

from gpujobs import InputError, Model, Points, infer, multi_inference
from tests.inference.models import CPUS, identity, noise, patches_by_loop


def positions_in(shape, count):
    inner = np.random.default_rng(0).integers(0, shape, (count, len(shape)))
    return np.concatenate([inner, [np.zeros(len(shape), int), np.array(shape) - 1], inner[:2]])


@pytest.mark.parametrize(
    ("shape", "size", "count"),
    [((1, 30, 40), (9, 6), 900), ((2, 600, 700), (3, 4), 30), ((3, 9, 20, 70), (4, 5, 6), 50)],
)
def test_row_i_is_the_patch_at_position_i_with_zeros_outside(shape, size, count):
    volume, positions = noise(*shape) + 5, positions_in(shape[1:], count)
    model = Model(identity, normalize=(0, 10))
    result = infer(volume, model, CPUS, tiling=Points(positions, size), axes="C" + "ZYX"[-len(size) :])
    np.testing.assert_allclose(result, patches_by_loop((volume / 10).clip(0, 1), positions, size), atol=1e-6)


def test_two_numbers_cut_flat_patches_from_a_volume():
    volume, positions = noise(6, 20, 22), positions_in((6, 20, 22), 20)
    result = infer(volume, identity, CPUS, tiling=Points(positions, (5, 3)))
    assert np.array_equal(result, patches_by_loop(volume[None], positions, (1, 5, 3))[:, :, 0])


def test_a_series_gives_each_row_an_axis_of_time():
    series, positions = noise(3, 20, 22), positions_in((20, 22), 20)
    result = infer(series, lambda x: x[:, 0, 1, 1], CPUS, tiling=Points(positions, 3), axes="TYX")
    assert np.array_equal(result, series[:, *positions.T].T)


def test_a_classifiers_scores_become_probabilities_or_labels():
    image, positions = noise(20, 22), positions_in((20, 22), 40)
    scores = lambda x: x[:, 0, 1]  # noqa: E731
    raw, soft, labels = (
        multi_inference(image, positions, Model(scores, activation=name), CPUS, patch=3)[0]
        for name in (None, "softmax", "argmax")
    )
    np.testing.assert_allclose(soft, np.exp(raw) / np.exp(raw).sum(axis=1, keepdims=True), rtol=1e-5)
    assert labels.dtype == np.uint8 and np.array_equal(labels, raw.argmax(axis=1))


def test_no_positions_give_no_rows():
    result, _ = multi_inference(noise(9, 9), np.empty((0, 2), int), lambda x: x[:, 0, 0], ["cpu"], patch=3)
    assert result.shape == (0, 3)


def test_predictions_come_back_beside_the_tables_own_columns():
    image = noise(9, 12)
    Path("spots.csv").write_text("Name;X;Y\n=cmd();11;2\nb;0;8\n")
    result = infer(image, lambda x: x[:, 0, 1, 1], CPUS, tiling=Points("spots.csv", 3), out="out.csv")
    rows = list(csv.DictReader(Path("out.csv").read_text().splitlines()))
    assert [row["Name"] for row in rows] == ["'=cmd()", "b"]
    assert [np.float32(row["prediction"]) for row in rows] == list(result) == [image[2, 11], image[8, 0]]


@pytest.mark.parametrize(
    ("positions", "patch", "cause"), [([[1, 2], [9, 0]], 3, "row 1.*outside"), ([[1, 2]], None, "patch size")]
)
def test_what_cannot_work_is_refused(positions, patch, cause):
    with pytest.raises(InputError, match=cause):
        multi_inference(noise(9, 9), positions, identity, ["cpu"], patch=patch)


def test_a_table_without_rows_gives_its_header_back():
    Path("spots.csv").write_text("name,y,x\n")
    points = Points("spots.csv", 3)
    result = infer(noise(9, 9), lambda x: x[:, 0, 0, :2], ["cpu"], tiling=points, out="out.csv", run_dir="r")
    assert result.shape == (0, 2)
    assert Path("out.csv").read_text() == "name,y,x,prediction_0,prediction_1\n"


def test_a_model_that_looks_across_its_batch_gets_one_patch_at_a_time():
    image, positions = noise(30, 40), np.random.default_rng(0).integers(0, 30, (20, 2))
    expected = [patch - patch.mean() for patch in patches_by_loop(image[None], positions, (5, 5))]
    result = infer(image, lambda x: x - x.mean(), ["cpu"], tiling=Points(positions, 5))
    np.testing.assert_allclose(result, expected, atol=1e-6)
