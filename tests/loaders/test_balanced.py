from collections import Counter

import numpy as np
import pytest

from gpujobs import InputError
from gpujobs.loaders import BalancedLoader

SKEWED = np.repeat([7, 2, 4], [90, 7, 3])


@pytest.mark.parametrize("minibatch", [1, 2, 6, 7, 50])
def test_classes_come_equally_often_and_each_uses_up_its_samples_in_turn(minibatch):
    loader = BalancedLoader(np.arange(100), SKEWED, minibatch)
    batches = [batch for epoch in range(3) for batch in loader.get(epoch)]
    for x, y in batches:
        assert np.array_equal(SKEWED[x], y)
        assert np.ptp([np.sum(y == label) for label in (2, 4, 7)]) <= 1
    rows = np.concatenate([x for x, _ in batches])
    assert np.ptp(list(Counter(SKEWED[rows]).values())) <= 1
    uses = np.bincount(rows, minlength=100)
    assert all(np.ptp(uses[label == SKEWED]) <= 1 for label in (2, 4, 7))


def test_any_batch_can_be_made_by_itself():
    first, second = (BalancedLoader(np.arange(100), SKEWED, 8, batches=5) for _ in range(2))
    epochs = [[x.tolist() for x, _ in first.get(epoch)] for epoch in range(3)]
    assert len(epochs[0]) == 5
    assert epochs[0] != epochs[1]
    assert second.batch(2, 3)[0].tolist() == epochs[2][3]


@pytest.mark.parametrize("labels", [SKEWED[:, None], SKEWED.astype("f4"), np.eye(8)[SKEWED]])
def test_columns_floats_and_one_hot_rows_are_classes_too(labels):
    x, y = BalancedLoader(np.arange(100), labels, 9).batch(0, 0)
    assert np.array_equal(x, BalancedLoader(np.arange(100), SKEWED, 9).batch(0, 0)[0])
    assert np.array_equal(y, labels[x])


@pytest.mark.parametrize("labels", [[0.5, 1, 2], [0, 1, np.nan], np.ones((3, 2)), None])
def test_targets_that_are_no_classes_are_refused(labels):
    with pytest.raises(InputError, match="Y must hold"):
        BalancedLoader(np.zeros(3), labels)
