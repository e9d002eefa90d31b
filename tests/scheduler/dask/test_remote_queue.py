import pytest

from gpujobs.scheduler.dask.remote_queue import RemoteQueue
from gpujobs.scheduler.jobs.messages import JobResults, Lost, Ready, RunJobs, Unstarted
from gpujobs.scheduler.workers.failures import Failure

ENDED = JobResults([None], 0.0, 0.0, last=True)


def batch(serial, function=None):
    return RunJobs(function, [serial], [None], None, None, serial=serial)


@pytest.fixture
def busy():
    """A queue whose process runs batch 0 while 1 and 2 wait, what it has fed, and what it reports next."""
    fed, told = [], []
    queue = RemoteQueue(lambda message: fed.append((message.serial, message.function)), told.append)
    queue.handle(Ready())
    for message in (batch(0, "f"), batch(1, "g"), batch(2)):
        queue.add(message)
    told.clear()
    return queue, fed, told


def test_a_batch_gets_the_function_of_one_that_was_recalled(busy):
    queue, fed, told = busy
    queue.recall()
    for serial in (3, 4):
        queue.add(batch(serial))
        queue.handle(ENDED)
    assert told[0] == Unstarted([1, 2], False) and [each.serial for each in told[1:]] == [0, 3]
    assert fed == [(0, "f"), (3, "g"), (4, None)]


def test_a_death_counts_against_the_running_batch_alone(busy):
    queue, fed, told = busy
    queue.handle(Lost(0, failure := Failure("died")))
    queue.add(batch(3))
    assert told == [Lost(0, failure, 0), Unstarted([1, 2], True), Unstarted([3], True)]
    queue.handle(Ready())
    queue.add(batch(4))
    assert fed == [(0, "f"), (4, "g")]


def test_only_stopping_the_running_batch_costs_the_process(busy):
    queue, fed, told = busy
    assert not queue.stop([1]) and isinstance(told.pop(), Ready)
    assert queue.stop([0]) and told == [Unstarted([2], True)] and fed == [(0, "f")]
