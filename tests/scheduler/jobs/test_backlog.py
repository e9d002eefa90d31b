import pytest

from gpujobs.scheduler.jobs.backlog import MOST_BATCHES, Backlog
from gpujobs.scheduler.jobs.job_queue import FailedTry, JobBatch


def job(*failures):
    return JobBatch(None, [0], [None], failures)


def measured(seconds, trip):
    backlog = Backlog()
    backlog.add(-1, job(), 0.0)
    sent = backlog.remove(-1, 0.0)
    sent.reported, sent.seconds = 1, seconds
    backlog.measure(sent, held=seconds, now=seconds + trip)
    return backlog


def filled(backlog, first):
    backlog.add(0, first, 100.0)
    while backlog.wants_more(100.0):
        backlog.add(len(backlog.sent), job(), 100.0)
    return len(backlog.sent)


@pytest.mark.parametrize(
    ("seconds", "trip", "batches"),
    [(0.01, 0.001, 5), (0.01, 0.052, 15), (0.2, 0.001, 2), (2, 0.1, 2), (2, 0.001, 1), (0, 1, MOST_BATCHES)],
)
def test_as_much_is_sent_ahead_as_hides_the_round_trip(seconds, trip, batches):
    assert filled(measured(seconds, trip), job()) == batches


def test_nothing_waits_behind_a_first_job_or_a_rerun():
    assert filled(Backlog(), job()) == filled(measured(0.01, 0.1), job(FailedTry("0", lost=True))) == 1


def test_nothing_more_waits_behind_a_late_or_recalled_batch_until_it_ends():
    (backlog := measured(0.01, 0.1)).add(0, job(), 100.0)
    backlog.add(1, job(), 100.0)
    assert backlog.wants_more(100.1) and backlog.is_late(102) and not backlog.wants_more(102)
    backlog.is_recalled = True
    assert not backlog.wants_more(100.1) and not backlog.can_give_back()
    backlog.remove(0, 102)
    assert backlog.wants_more(102) and (backlog.find(None), backlog.find(0)) == (1, None)
