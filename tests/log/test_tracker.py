import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from gpujobs.errors import InputError
from gpujobs.log import events as events_module
from gpujobs.log import tracker as tracker_module
from gpujobs.log.report.time_shares import phase_seconds
from gpujobs.log.rundir import RunDir
from gpujobs.log.status import read_status
from gpujobs.log.tracker import Tracker
from tests.log.runs import RUN, ZERO, attempts, events, failed, tracked
from tests.support import wait_until


def test_a_run_leaves_its_events_its_status_and_a_summary(capsys):
    with tracked(total=np.int64(13), done=10, show=True) as tracker:
        tracker.piece("a", 0, 4, count=np.int64(2), read=np.float32(1), compute=3)
        tracker.piece("b", 1, 2)
        tracker.note("hello")
    assert (events()[0]["event"], events()[0]["format"], events()[0]["total"]) == ("start", 1, 13)
    assert events("work") == [
        {"event": "work", "worker": "a", "count": 2, "start": ZERO, "end": ZERO + 4, "read": 1, "compute": 3},
        {"event": "work", "worker": "b", "count": 1, "start": ZERO + 1, "end": ZERO + 2, "compute": 1},
    ]
    assert [event["text"] for event in events("note")] == ["hello"]
    status = read_status(RUN)
    assert (status.state, status.done, status.total, status.reused) == ("done", 13, 13, 10)
    out, err = capsys.readouterr()
    assert not out
    assert err.endswith("f: finished in 4.0 s\n  a  2 jobs, busy 100%\n  b   1 job, busy 25%\n")
    assert not [thread for thread in threading.enumerate() if thread.name == "gpujobs-tracker"]


def test_the_summary_counts_as_busy_what_the_report_does(capsys):
    with tracked(workers=["a"], show=True) as tracker:
        tracker.piece("a", 1, 2, compute=1)
        tracker.piece("a", 2, 10, compute=5)
    (attempt,) = attempts()
    assert sum(phase_seconds(attempt.spans).values()) / attempt.seconds == 0.6
    assert capsys.readouterr().err.endswith("busy 60%\n")


def test_a_quiet_temporary_run_says_and_writes_nothing(capsys):
    run = RunDir(Path(), "jobs", temporary=True)
    with Tracker(run, "f", total=1, unit="jobs", workers=["a"]) as tracker:
        tracker.work("a", 1, 0, 1)
        tracker.failure(failed(0, "no"))
        tracker.facts(Input="x")
    assert os.listdir() == []
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("error", "state", "text", "has_traceback"),
    [
        (KeyboardInterrupt(), "stopped", "", False),
        (SystemExit(143), "stopped", "", False),
        (InputError("bad file"), "failed", "bad file", False),
        (failed(3, "no", "Traceback"), "failed", "job 3 failed: no", True),
        (KeyError("lr"), "failed", "KeyError: 'lr'", True),
    ],
)
def test_the_way_that_a_run_ended_is_recorded(error, state, text, has_traceback):
    with pytest.raises(type(error)), tracked():
        raise error
    (end,), status = events("end"), read_status(RUN)
    assert (end["state"], end["error"], bool(end["traceback"])) == (state, text, has_traceback)
    assert (status.state, status.error) == (state, text)


def test_what_was_reported_reaches_the_files_while_nothing_else_happens(monkeypatch):
    monkeypatch.setattr(tracker_module, "WRITE_INTERVAL", 0.01)
    with tracked() as tracker:
        tracker.piece("a", 0, 1, count=5)
        wait_until(lambda: read_status(RUN).done == 5 and attempts()[0].spans)
        tracker.clock.now += 30
        wait_until(lambda: read_status(RUN).updated == ZERO + 31)


@pytest.mark.parametrize("each", [1e-4, 10])
def test_events_stay_few_and_their_sums_exact_for_many_jobs_short_or_long(each):
    with tracked() as tracker:
        for index in range(50_000):
            tracker.piece("a", index * each, (index + 0.5) * each)
    work = events("work")
    assert 100 < len(work) < 3000
    assert sum(event["count"] for event in work) == 50_000
    assert sum(event["compute"] for event in work) == pytest.approx(25_000 * each, rel=0.01)


def test_a_flood_of_failures_and_notes_is_bounded_and_a_late_new_cause_is_kept():
    with tracked() as tracker:
        for index in range(5000):
            tracker.failure(failed(index, f"bad sample {index}", "first" + "x" * 50_000 + "last"))
            tracker.event("note", text="again")
        tracker.failure(failed(5000, "out of memory"))
    assert [event["index"] for event in events("failure")] == [*range(50), 5000]
    kept = events("failure")[0]["traceback"]
    assert (kept[:5], kept[-4:]) == ("first", "last")
    assert events("end")[0]["failed"] == read_status(RUN).failed == 5001
    assert (RUN / "events.jsonl").stat().st_size < 400_000


def test_threads_lose_no_count(monkeypatch):
    monkeypatch.setattr(tracker_module, "WRITE_INTERVAL", 0.001)
    with tracked() as tracker, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda worker: [tracker.piece(worker, i, i + 1) for i in range(1000)], "aabb"))
    assert sum(event["count"] for event in events("work")) == read_status(RUN).done == 4000


def test_a_line_torn_by_a_kill_does_not_swallow_the_next_attempt():
    with tracked(label="first"):
        pass
    with open(RUN / "events.jsonl", "a") as file:
        file.write('{"event":"wo')
    with tracked(label="second"):
        pass
    assert [attempt.label for attempt in attempts()] == ["first", "second"]


def test_events_of_earlier_attempts_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(events_module, "MAX_EARLIER_BYTES", 100)
    for label in "abc":
        with tracked(label=label):
            pass
    assert [event["label"] for event in events("start")] == ["c"]


def test_files_that_cannot_be_written_do_not_stop_the_work():
    for name in ("events.jsonl", "status.json"):
        (RUN / name).mkdir(parents=True)
    with tracked() as tracker:
        tracker.piece("a", 0, 1)
    assert tracker.done == 1
