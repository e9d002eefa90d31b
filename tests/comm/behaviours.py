"""What every transport must do with every kind of array. Each function runs on all ranks, two or more."""

import os
import re
from contextlib import contextmanager
from functools import cache

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

from gpujobs import CollectiveError, InputError
from gpujobs.comm import sum_order
from gpujobs.comm.group import INLINE
from gpujobs.comm.shared_memory import STAGE

LENGTHS = (0, 1, INLINE // 8, INLINE // 8 + 1, 70_001)
"""Of float64: around the limit of a small message, and past the cache-sized blocks."""
ALL = {}


def behaviour(function):
    """Register a check. One that has a parameter `library` runs once with each kind of array."""
    ALL[function.__name__] = function
    return function


class BehaviourFailed(Exception):
    """Its argument is the behaviour's name."""


def check_in_turn(comm, names, libraries):
    for name in names:
        try:
            if ALL[name].__code__.co_argcount == 1:
                ALL[name](comm)
            else:
                for library in libraries:
                    ALL[name](comm, Library(library, comm.device))
            comm.barrier()  # so that no rank fails in a later behaviour first
        except Exception as error:
            raise BehaviourFailed(name) from error


@contextmanager
def raises(kind, match):
    """As pytest's, which would take each rank longer to import than most behaviours take to run."""
    try:
        yield
    except kind as error:
        assert re.search(match, str(error)), error
    else:
        raise AssertionError(f"no {kind.__name__} was raised")


class Library:
    """Makes arrays of one library on a rank's device, and checks that results are such arrays too."""

    def __init__(self, name, device):
        self.name, self.device = name, device

    def make(self, values):
        if self.name == "torch":
            import torch

            return torch.tensor(values).to(self.device)
        return np.array(values) if self.name == "numpy" else self.device.xp.array(values)

    def host(self, array):
        assert type(array) is type(self.make(np.zeros(1))), type(array)
        if self.name == "torch":
            assert array.is_cuda == self.device.is_gpu
            return array.cpu().numpy()
        return array if self.name == "numpy" else array.get()

    def check(self, array, expected):
        assert_array_equal(self.host(array), expected, strict=True)


def values(rank, length, dtype="f8"):
    return np.random.default_rng([rank, length]).integers(1, 5, length).astype(dtype)


@behaviour
def broadcast_gives_everyone_the_root_s_array(comm, library):
    for length in LENGTHS:
        for root in (0, comm.size - 1):
            own = library.make(values(root, length)) if comm.rank == root else None
            library.check(comm.broadcast(own, root=root), values(root, length))


@behaviour
def gather_takes_unequal_lengths_and_gives_a_list_by_rank(comm, library):
    for lengths in ((3, 0, 5), (30_000, 0, 7)):
        gathered = comm.gather(library.make(values(comm.rank, lengths[comm.rank])), root=1)
        assert (gathered is None) == (comm.rank != 1)
        for rank in range(comm.size) if gathered else ():
            library.check(gathered[rank], values(rank, lengths[rank]))


@behaviour
def scatter_gives_each_rank_its_own(comm, library):
    parts = [values(rank, 1 + 20_000 * rank) for rank in range(comm.size)]
    library.check(comm.scatter([*map(library.make, parts)] if comm.rank == 1 else None, 1), parts[comm.rank])
    rows = values(0, comm.size * 3000).reshape(comm.size, -1)
    library.check(comm.scatter(library.make(rows) if comm.rank == 0 else None), rows[comm.rank])


@behaviour
def allgather_keeps_each_rank_s_shape_and_dtype(comm, library):
    sent = [values(0, 9000, "u1"), values(1, 6000, "c8").reshape(2, 3, -1), np.array(True)][: comm.size]
    for received, expected in zip(comm.allgather(library.make(sent[comm.rank])), sent, strict=True):
        library.check(received, expected)


@behaviour
def reductions_equal_numpy_s(comm, library):
    for length in LENGTHS:
        terms = np.stack([values(rank, length) for rank in range(comm.size)])
        own = library.make(terms[comm.rank])
        for op in ("sum", "prod", "min", "max"):
            library.check(comm.allreduce(own, op=op), getattr(terms, op)(0))
        assert_allclose(library.host(comm.allreduce(own, "mean")), terms.mean(0), rtol=1e-15)
        total = comm.reduce(own, root=1, op="max")
        assert (total is None) == (comm.rank != 1)
        if total is not None:
            library.check(total, terms.max(0))


@behaviour
def reductions_keep_the_dtype_but_count_flags(comm, library):
    for length in (5, 9001):
        for dtype in ("f2", "f4", "i1", "i8", "c16"):
            terms = [values(rank, length, dtype) for rank in range(comm.size)]
            library.check(comm.allreduce(library.make(terms[comm.rank])), sum(terms))
        flags = np.stack([values(rank, length) > 2 for rank in range(comm.size)])
        library.check(comm.allreduce(library.make(flags[comm.rank])), flags.sum(0))
        library.check(comm.allreduce(library.make(flags[comm.rank]), "max"), flags.any(0))
    large = np.full(3, 60_000, "f2")
    library.check(comm.allreduce(library.make(large), "mean"), large)
    library.check(comm.allreduce(library.make(np.array(2.0)), "mean"), np.array(2.0))
    assert library.host(comm.allreduce(library.make(np.uint8([200])), "mean")) == 200


@cache
def _terms(ranks):
    """Longer than the shared stage, except on simulated GPUs, where that adds only the stand-in's copies."""
    length = 100_001 if "SIMULATED_GPUS" in os.environ else STAGE // 4 + 12_345
    return np.random.default_rng(0).random((ranks, length), "f4") - 0.5


@behaviour
def a_sum_has_the_same_bits_on_all_ranks(comm, library):
    terms = _terms(comm.size)
    total = library.host(comm.allreduce(library.make(terms[comm.rank])))
    assert np.abs(total - sum(terms)).max() < 1e-5
    assert len(set(comm.allgather(total.tobytes()))) == 1


@behaviour
def views_travel_by_value_and_results_are_the_caller_s_own(comm, library):
    for side in (4, 120):
        whole = values(0, side * side).reshape(side, side)
        own = library.make(whole)
        results = [comm.broadcast(own.T[::2]), comm.allgather(own.T[::2])[comm.rank]]
        results += [comm.allreduce(own.T[::2], "max"), comm.allreduce(own, "min").T[::2]]
        comm.allreduce(own * 7)  # which passes through the same shared buffers
        for result in results:
            library.check(result, whole.T[::2])
            result += 1
        library.check(own, whole)


@behaviour
def containers_may_hold_arrays_and_ranks_may_send_different_kinds(comm, library):
    received = comm.broadcast({"w": library.make(values(0, 50_000)), "f": lambda: 7})
    library.check(received["w"], values(0, 50_000))
    assert received["f"]() == 7
    first, *others = comm.allgather(values(1, 5000) if comm.rank else library.make(values(0, 5000)))
    library.check(first, values(0, 5000))
    assert_equal(others, [values(1, 5000)] * (comm.size - 1))
    mixed = comm.allreduce(np.ones(5000) if comm.rank else library.make(np.ones(5000)))
    assert_array_equal(mixed if comm.rank else library.host(mixed), comm.size)


@behaviour
def groups_have_their_own_ranks_and_root(comm, library):
    members = [comm.size - 1, 0]
    group = comm.group(members)
    assert (group is None) == (comm.rank not in members)
    if group:
        assert (group.rank, group.size) == (members.index(comm.rank), 2)
        for length in (3, 20_000):
            own = library.make(values(comm.rank, length))
            library.check(group.broadcast(own), values(members[0], length))
            library.check(group.allreduce(own), sum(values(rank, length) for rank in members))
        alone = group.group([group.rank])
        library.check(alone.allreduce(own), values(comm.rank, 20_000))
        library.check(alone.gather(own)[0], values(comm.rank, 20_000))
    assert comm.allgather(comm.rank) == list(range(comm.size))


@behaviour
def unequal_shapes_are_an_error_that_names_them_on_every_rank(comm, library):
    for length in (3, 30_000):
        own = library.make(np.ones((2, length) if comm.rank else (length, 2)))
        with raises(CollectiveError, match=rf"0 has float64 \({length}, 2\).*\(2, {length}\)"):
            comm.allreduce(own)
    with raises(CollectiveError, match=r"rank 0 has float32 \(3,\), rank 1 has float64"):
        comm.allreduce(library.make(np.ones(3, "f8" if comm.rank else "f4")))
    library.check(comm.allreduce(library.make(np.ones(3))), np.full(3, float(comm.size)))


@behaviour
def different_calls_are_an_error_that_names_them(comm):
    with raises(CollectiveError, match=r"rank 0 called barrier\(\), rank 1 called allgather"):
        comm.allgather(np.ones(9000)) if comm.rank else comm.barrier()
    with raises(CollectiveError, match=r"broadcast\(root=0\).*broadcast\(root=1\)"):
        comm.broadcast(1, root=comm.rank)


@behaviour
def numbers_are_reduced_to_numbers(comm):
    assert_equal(repr(comm.allreduce(1)), repr(comm.size))
    assert comm.allreduce(0.5 if comm.rank else 0) == (comm.size - 1) / 2
    assert type(comm.allreduce(np.float32(1))) is np.float32
    assert_equal(comm.allreduce([1, comm.rank], "max"), [1, comm.size - 1])
    assert_equal(comm.allreduce(np.ones(2, ">f4")), [comm.size] * 2)


@behaviour
def bad_arguments_are_refused(comm):
    for message, call in {
        "op must be one of": lambda: comm.allreduce(1, op="median"),
        "needs numbers": lambda: comm.allreduce("text"),
        "dense array of them": lambda: comm.allreduce([[1], [1, 2]]),
        "below the number of ranks": lambda: comm.broadcast(1, root=comm.size),
        "at least 0": lambda: comm.gather(1, root=-1),
        "one item for each": lambda: comm.scatter([1], root=comm.rank),
        "different ranks": lambda: comm.group([0, 0]),
    }.items():
        with raises(InputError, match=message):
            call()


@behaviour
def a_barrier_waits_for_all(comm):
    with open("arrivals", "a") as file:
        file.write("x")
    comm.barrier()
    with open("arrivals") as file:
        assert len(file.read()) == comm.size


@behaviour
def sums_in_place_follow_the_tree_whoever_holds_the_terms(comm):
    transport = comm._group.transport(on_gpu=comm._group.has_nccl)
    for count, length in ((1, 5), (2, 1), (7, 40_003)):
        terms = np.random.default_rng(count).standard_normal((count, length), "f4")
        layout = sum_order.share_out(count, comm.size)
        buffers = [transport.buffer(length, "f4") for _ in layout[comm.rank] or [None]]
        for buffer, (start, stop) in zip(buffers, layout[comm.rank], strict=False):
            buffer[:] = transport.xp.asarray(_tree_sum(terms[start:stop]))
        transport.reduce_in_place(buffers, layout)
        assert buffers[0].tobytes() == _tree_sum(terms).tobytes()


def _tree_sum(terms):
    return sum_order.fold({(i, i + 1): term for i, term in enumerate(terms)}, np.add)
