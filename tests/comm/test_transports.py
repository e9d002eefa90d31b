"""One suite for shared memory, NCCL and MPI."""

import os
import threading

import numpy as np
import pytest

from gpujobs import CollectiveError, JobError
from tests.comm import behaviours


def _behave(comm, libraries):
    for name in libraries:
        for behave in behaviours.ALL:
            behave(comm, behaviours.Library(name, comm.device))
    behaviours.different_calls_are_an_error_that_names_them(comm)
    behaviours.numbers_are_reduced_to_numbers(comm)
    behaviours.bad_arguments_are_refused(comm)
    behaviours.a_barrier_waits_for_all(comm)
    carrier = behaviours.sums_in_place_follow_the_tree_whoever_holds_the_terms(comm)
    return comm.rank, comm.size, comm.device.id, os.environ["CUDA_VISIBLE_DEVICES"], carrier


def test_every_collective_with_every_kind_of_array(transport):
    libraries = ["numpy", "cupy"] if transport.gpus else ["numpy"]
    if not transport.mpi:  # each of MPI's ranks would import it anew, only to run the same conversions
        pytest.importorskip("torch")
        libraries.append("torch")
    ranks, sizes, ids, gpus, carriers = zip(*transport.launch(_behave, libraries), strict=True)
    assert list(ranks) == list(range(len(transport.devices)))
    assert (set(sizes), list(ids), set(carriers)) == ({len(ranks)}, transport.devices, {transport.carrier})
    assert len(set(gpus)) == len(set(transport.devices))


def test_a_rank_that_raises_ends_all_with_its_traceback(transport):
    def fail_on_rank_1(comm):
        comm.allreduce(comm.device.xp.ones(5000))
        if comm.rank == 1:
            raise KeyError("lost")
        comm.allreduce(comm.device.xp.ones(5000))

    with pytest.raises(JobError, match=r"rank 1 failed on worker 1 .*KeyError: 'lost'") as caught:
        transport.launch(fail_on_rank_1)
    assert caught.value.index == 1
    assert "fail_on_rank_1" in caught.value.traceback
    assert isinstance(caught.value.__cause__, KeyError)


def test_a_rank_that_leaves_early_is_an_error_not_a_hang(transport):
    def leave_early(comm):
        return None if comm.rank == 1 else comm.allreduce(comm.device.xp.ones(5000))

    with pytest.raises(JobError, match=r"rank 1 has left, while rank \d waits for it in allreduce") as caught:
        transport.launch(leave_early)
    assert isinstance(caught.value.__cause__, CollectiveError)


@pytest.mark.parametrize("transport", ["shared memory", "mpi"], indirect=True)
class TestNotices:
    def test_groups_that_wait_in_a_circle_are_an_error_not_a_hang(self, transport):
        def right_neighbour_first(comm):
            comm.group([comm.rank, (comm.rank + 1) % 3]).barrier()

        with pytest.raises(JobError, match=r"rank (\d) waits for rank \d, .*, which waits for rank \1;"):
            transport.launch(right_neighbour_first)

    def test_overlapping_groups_in_one_order_never_look_like_a_circle(self, transport):
        def mingle(comm):
            choices = np.random.default_rng(0).choice([[0, 1], [1, 2], [2, 0]], 300)
            groups = [(comm.group(members), members.sum()) for members in choices]
            return all(group.allreduce(comm.rank) == total for group, total in groups if group)

        assert transport.launch(mingle) == [True] * 3

    def test_notices_larger_than_a_pipe_cross_without_a_hang(self, transport):
        def flood(comm):
            return [len(notice) for notice in comm._team.exchange("flood", bytes(300_000 + comm.rank))]

        assert transport.launch(flood) == [[300_000, 300_001, 300_002]] * 3

    def test_a_result_that_cannot_be_pickled_is_that_rank_s_failure(self, transport):
        with pytest.raises(JobError, match=r"rank 2 failed .*pickle"):
            transport.launch(lambda comm: threading.Lock() if comm.rank == 2 else 0)

    def test_arguments_and_results_are_writable_copies(self, transport):
        def add_rank(comm, array):
            array += comm.rank
            comm.barrier()
            return array

        results = transport.launch(add_rank, np.zeros(100_000))
        assert [(result[-1], result.flags.writeable) for result in results] == [(i, True) for i in range(3)]
