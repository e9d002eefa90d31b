"""One suite for shared memory, NCCL and MPI."""

import os
import threading

import numpy as np
import pytest

from gpujobs import CollectiveError, JobError
from tests.comm import behaviours


def _libraries(setup):
    """The modules by name. Only PyTorch's is given, so that the ranks are forked with it."""
    libraries = dict.fromkeys(["numpy", "cupy"] if setup.gpus else ["numpy"])
    if not setup.mpi:  # each of MPI's ranks would import it anew, only to run the same conversions
        libraries["torch"] = pytest.importorskip("torch")
    return libraries


def _check_all(launch, libraries):
    """Each behaviour's error, if it has one. They share their ranks, which only a failure replaces."""
    errors, remaining = {}, list(behaviours.ALL)
    while remaining:
        try:
            launch(behaviours.check_in_turn, remaining, libraries)
            break
        except JobError as error:
            named = isinstance(error.__cause__, behaviours.BehaviourFailed)
            failed = error.__cause__.args[0] if named else remaining[0]
            errors[failed], remaining = error, remaining[remaining.index(failed) + 1 :]
    return errors


@pytest.fixture(scope="module")
def errors_by_setup():
    return {}


@pytest.mark.parametrize("name", behaviours.ALL)
def test_collective(setup, launch, errors_by_setup, name):
    if id(setup) not in errors_by_setup:
        errors_by_setup[id(setup)] = _check_all(launch, _libraries(setup))
    if error := errors_by_setup[id(setup)].get(name):
        raise error


def test_each_rank_has_its_device_and_the_transport_that_suits_it(setup, launch):
    def describe(comm):
        transport = type(comm._group.transport(on_gpu=comm._group.has_nccl)).__name__
        return comm.rank, comm.size, comm.device.id, os.environ["CUDA_VISIBLE_DEVICES"], transport

    ranks, sizes, ids, gpus, transports = zip(*launch(describe), strict=True)
    assert list(ranks) == list(range(len(setup.devices)))
    assert (set(sizes), list(ids), set(transports)) == ({len(ranks)}, setup.devices, {setup.transport})
    assert len(set(gpus)) == len(set(setup.devices))


def test_a_rank_that_raises_ends_all_with_its_traceback(launch):
    def fail_on_rank_1(comm):
        comm.allreduce(comm.device.xp.ones(5000))
        if comm.rank == 1:
            raise KeyError("lost")
        comm.allreduce(comm.device.xp.ones(5000))

    with pytest.raises(JobError, match=r"rank 1 failed on worker 1 .*KeyError: 'lost'") as caught:
        launch(fail_on_rank_1)
    assert caught.value.index == 1
    assert "fail_on_rank_1" in caught.value.traceback
    assert isinstance(caught.value.__cause__, KeyError)


def test_a_rank_that_leaves_early_is_an_error_not_a_hang(launch):
    def leave_early(comm):
        return None if comm.rank == 1 else comm.allreduce(comm.device.xp.ones(5000))

    with pytest.raises(JobError, match=r"rank 1 has left, while rank \d waits for it in allreduce") as caught:
        launch(leave_early)
    assert isinstance(caught.value.__cause__, CollectiveError)


@pytest.mark.parametrize("setup", ["shared memory", "mpi"], indirect=True)
class TestSmallMessages:
    def test_groups_that_wait_in_a_circle_are_an_error_not_a_hang(self, launch):
        def right_neighbour_first(comm):
            comm.group([comm.rank, (comm.rank + 1) % 3]).barrier()

        with pytest.raises(JobError, match=r"rank (\d) waits for rank \d, .*, which waits for rank \1;"):
            launch(right_neighbour_first)

    def test_overlapping_groups_in_one_order_never_look_like_a_circle(self, launch):
        def mingle(comm):
            choices = np.random.default_rng(0).choice([[0, 1], [1, 2], [2, 0]], 300)
            groups = [(comm.group(members), members.sum()) for members in choices]
            return all(group.allreduce(comm.rank) == total for group, total in groups if group)

        assert launch(mingle) == [True] * 3

    def test_messages_larger_than_a_pipe_cross_without_a_hang(self, launch):
        def flood(comm):
            return [len(message) for message in comm._group.exchange("flood", bytes(300_000 + comm.rank))]

        assert launch(flood) == [[300_000, 300_001, 300_002]] * 3

    def test_a_result_that_cannot_be_pickled_is_that_rank_s_failure(self, launch):
        with pytest.raises(JobError, match=r"rank 2 failed .*pickle"):
            launch(lambda comm: threading.Lock() if comm.rank == 2 else 0)

    def test_arguments_and_results_are_writable_copies(self, launch):
        def add_rank(comm, array):
            array += comm.rank
            comm.barrier()
            return array

        results = launch(add_rank, np.zeros(100_000))
        assert [(result[-1], result.flags.writeable) for result in results] == [(i, True) for i in range(3)]
