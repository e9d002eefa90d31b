from collections import deque
from itertools import product

import numpy as np
import pytest

from gpujobs import InputError, groupby


def test_num_gives_exactly_n_even_groups_larger_first():
    for length, n in product(range(25), range(1, 12)):
        groups = groupby(list(range(length)), n)
        sizes = [len(group) for group in groups]
        assert [item for group in groups for item in group] == list(range(length))
        assert len(sizes) == n and sizes == sorted(sizes, reverse=True) and sizes[0] - sizes[-1] <= 1


def test_mini_gives_groups_of_n_and_a_shorter_last_one():
    for length, n in product(range(25), range(1, 12)):
        groups = groupby(list(range(length)), n, key="mini")
        assert [item for group in groups for item in group] == list(range(length))
        assert [len(group) for group in groups] == [n] * (length // n) + [length % n] * bool(length % n)


@pytest.mark.parametrize("kind", [tuple, deque, iter, np.array, dict.fromkeys])
def test_any_iterable_can_be_grouped(kind):
    assert [list(group) for group in groupby(kind([1, 2, 3]), 2)] == [[1, 2], [3]]


def test_groups_of_an_array_are_views():
    array = np.zeros((5, 2))
    assert all(group.base is array for group in groupby(array, 2))


@pytest.mark.parametrize(("n", "key"), [(0, "num"), (-1, "mini"), (1.5, "num"), (True, "num"), (2, "size")])
def test_a_bad_count_or_key_is_refused(n, key):
    with pytest.raises(InputError):
        groupby([1], n, key)
