import numpy as np
import pytest
from scipy.special import softmax

from gpujobs import InputError
from gpujobs.kernels.frameworks import FRAMEWORKS
from gpujobs.kernels.frameworks.objectives import checked_loss


@pytest.mark.parametrize("row", [row for row in FRAMEWORKS if row.learner], ids=lambda row: row.library)
def test_the_loss_and_the_counts_leave_out_ignored_voxels(row):
    library, framework = pytest.importorskip(row.library), row.module("objectives")
    rng = np.random.default_rng(0)
    logits, labels = rng.normal(size=(2, 3, 4, 5)), rng.integers(-1, 3, (2, 4, 5), np.int16)
    array = getattr(library, "from_numpy", np.asarray)

    found = softmax(np.moveaxis(logits, 1, -1)[labels >= 0], axis=1)
    true, best = np.eye(3)[labels[labels >= 0]], np.eye(3)[found.argmax(1)]
    dice = (2 * (found * true).sum(0) + 1) / ((found + true).sum(0) + 1)
    expected = 1 - dice[1:].mean() - np.log(found[true > 0]).mean()

    assert framework.segmentation_loss(array(logits), array(labels)).item() == pytest.approx(expected)
    counts = [np.asarray(count) for count in framework.counts(array(logits), array(labels))]
    np.testing.assert_equal(counts, [(best * true).sum(0), best.sum(0), true.sum(0)])
    assert framework.segmentation_loss(array(logits), array(labels * 0 - 1)).item() == 0


@pytest.mark.parametrize("row", [row for row in FRAMEWORKS if row.learner], ids=lambda row: row.library)
def test_with_deep_supervision_each_output_counts_half_as_much_as_the_last(row):
    library, loss = pytest.importorskip(row.library), row.module("objectives").segmentation_loss
    array, rng = getattr(library, "from_numpy", np.asarray), np.random.default_rng(0)
    stacked, labels = array(rng.normal(size=(2, 2, 3, 4, 6))), array(rng.integers(-1, 3, (2, 4, 6), np.int16))
    main, second, coarse = stacked[:, 0], stacked[:, 1], array(rng.normal(size=(2, 3, 2, 3)))
    first = loss(main, labels).item()
    for output, expected in [
        ([main], first),
        ((main, None), first),
        (stacked, (2 * first + loss(second, labels).item()) / 3),
        ({"out": main, "aux": coarse}, (2 * first + loss(coarse, labels[:, 1::2, 1::2]).item()) / 3),
    ]:
        assert checked_loss(loss, 3, output, labels).item() == pytest.approx(expected)
    for output in (
        [coarse, main],
        (main, main[:, :2]),
        (main, main.sum()),
        (main, main[..., 1:]),
        (main, ""),
    ):
        with pytest.raises(InputError, match="several outputs"):
            checked_loss(loss, 3, output, labels)
