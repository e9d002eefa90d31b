import numpy as np
import pytest

from gpujobs import InputError
from gpujobs.loaders import ArrayLoader


def order(loader, epoch, start=0):
    return [y.tolist() for _, y in loader.get(epoch, start)]


def test_an_epoch_holds_every_sample_once_with_its_own_target():
    X = np.arange(9.0)[:, None] * [1, 10]
    batches = list(ArrayLoader(X, np.arange(9), minibatch=4).get(0))
    assert [len(x) for x, _ in batches] == [4, 4, 1]
    assert sorted(np.concatenate([y for _, y in batches])) == list(range(9))
    assert all(np.array_equal(x, X[y]) for x, y in batches)


def test_the_order_depends_on_seed_and_epoch_alone():
    first, second, other = (ArrayLoader(np.zeros(30), np.arange(30), 4, seed=seed) for seed in (0, 0, 1))
    assert order(first, 0) != order(first, 1) != order(other, 1)
    assert order(first, 1) == order(second, 1)


def test_without_shuffling_or_targets_batches_are_copies_of_the_rows_in_order():
    X = np.arange(5)
    batches = list(ArrayLoader(X, minibatch=2, shuffle=False).get())
    assert [batch.tolist() for batch in batches] == [[0, 1], [2, 3], [4]]
    assert not np.shares_memory(batches[0], X)


def test_starting_late_gives_the_rest_and_makes_nothing_before_it():
    seen = []

    def watch(x, y):
        seen.append(int(y))
        return x, y

    loader = ArrayLoader(np.zeros(10), np.arange(10), 3, augment=watch)
    rest = order(loader, 2, start=2)
    assert seen == [*rest[0], *rest[1]]
    assert rest == order(loader, 2)[2:]
    assert [len(loader.get(2, start)) for start in (0, 2, 4, 9)] == [4, 2, 0, 0]


def test_a_subclass_that_draws_from_the_global_generators_gets_them_seeded():
    class Noisy(ArrayLoader):
        def make(self, epoch, index, rng):
            return super().make(epoch, index, rng) + np.random.random()

    loader = Noisy(np.zeros(4), minibatch=2)
    assert loader.batch(0, 0)[0] == loader.batch(0, 0)[0] != loader.batch(0, 1)[0]


def test_several_inputs_stay_a_tuple():
    rows = np.arange(6)
    (a, b), y = ArrayLoader((rows * 2, rows * 3), rows, 6, augment=lambda x, y: (x, y + 1)).batch(0, 0)
    assert a.tolist() == (2 * (y - 1)).tolist()
    assert b.tolist() == (3 * (y - 1)).tolist()


@pytest.mark.parametrize("kind", ["hdf5", "zarr", "mapped", "big-endian", "list"])
def test_stored_arrays_give_the_batches_of_plain_ones(kind):
    X = np.arange(40, dtype="f4").reshape(10, 4)
    np.save("x.npy", X)
    stored = {
        "hdf5": lambda: pytest.importorskip("h5py").File("x.h5", "w").create_dataset("x", data=X),
        "zarr": lambda: pytest.importorskip("zarr").create_array("x.zarr", data=X, chunks=(3, 4)),
        "mapped": lambda: np.load("x.npy", mmap_mode="r"),
        "big-endian": lambda: X.astype(">f4"),
        "list": lambda: list(X),
    }[kind]()
    batch = ArrayLoader(stored, minibatch=7).batch(1, 0)
    assert (type(batch), batch.dtype) == (np.ndarray, X.dtype)
    assert np.array_equal(batch, ArrayLoader(X, minibatch=7).batch(1, 0))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.zeros(5), np.zeros(4)), "X has 5 rows and Y has 4"),
        ((np.zeros((0, 3)),), "X is empty"),
        (([np.zeros(2), np.zeros(3)],), "one shape"),
        (("x.npy",), "array of numbers"),
        ((np.zeros(2), ["cat", "dog"]), "Y must be an array of numbers"),
        (((np.zeros(2), np.zeros(2)),), "needs Y"),
        ((np.zeros(2), None, 0), "minibatch"),
    ],
)
def test_bad_input_is_refused_at_once(arguments, message):
    with pytest.raises(InputError, match=message):
        ArrayLoader(*arguments)
