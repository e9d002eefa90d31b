"""What the report works out from events. The page as a browser shows it is in test_report_page.py."""

import json
import random
from pathlib import Path

import pytest

from gpujobs.cli import main
from gpujobs.log.report import charts, curves, time_shares
from gpujobs.log.report.bottleneck import bottleneck
from tests.log.runs import RUN, attempts, failed, tracked


def page(*args):
    assert main(["report", *args]) == 0
    return (RUN / "report.html").read_text()


def test_every_second_of_every_worker_is_accounted_for():
    with tracked() as tracker:
        tracker.piece("a", 1, 3, read=1, compute=1)
        tracker.piece("a", 4, 9, compute=4, write=1)
        tracker.piece("b", 2, 5)
        tracker.clock.now += 1
    (attempt,) = attempts()
    seconds = {name: round(share * 20, 3) for name, share in time_shares.shares(attempt).items() if share}
    assert seconds == {
        "read": 1,
        "compute": 8,
        "write": 1,
        "starting": 3,
        "waiting": 1,
        "tail": 4,
        "closing": 2,
    }
    lane = time_shares.lane(attempt, attempt.workers["b"], 5)
    assert [shares["compute"] for shares in lane] == pytest.approx([0, 1, 0.5, 0, 0])


@pytest.mark.parametrize("seed", range(20))
def test_shares_lanes_and_rates_add_up_even_where_work_overlaps(seed):
    rng, scale = random.Random(seed), 10.0 ** (seed % 7 - 2)
    with tracked(workers="abc") as tracker:
        for _ in range(rng.randint(1, 60)):
            start, length = rng.random() * scale, rng.choice([0, 0.01, 0.5]) * scale
            phases = {"read": length * rng.random(), "compute": length * rng.random()}
            tracker.piece(rng.choice("abd"), start, start + length, rng.randint(1, 9), **phases)
    (attempt,) = attempts()
    assert sum(time_shares.shares(attempt).values()) == pytest.approx(1)
    assert sum(time_shares.throughput(attempt, 37)) * attempt.seconds / 37 == pytest.approx(tracker.done)
    for spans in attempt.workers.values():
        assert all(0 <= sum(shares.values()) < 1.0001 for shares in time_shares.lane(attempt, spans, 37))
    assert "limited this run" in page()


def test_a_step_that_all_workers_share_counts_once():
    with tracked("training") as tracker:
        for worker in "ab":
            tracker.piece(worker, 0, 10, count=50)
        tracker.advance(-50)
    assert time_shares.throughput(attempts()[0], 2) == pytest.approx([5, 5])


def both(*args, **seconds):
    return [(worker, args, seconds) for worker in "ab"]


WARM = both(0, 0, 0)


@pytest.mark.parametrize(
    ("kind", "pieces", "words"),
    [
        ("jobs", both(1, 10), "Computing limited this run: the workers spent 90% of their time computing"),
        (
            "volume",
            both(0, 10, read=6, compute=4),
            "Reading the input limited this run: the workers spent 60%",
        ),
        ("volume", both(0, 10, read=1, compute=6, write=3), "Writing the result"),
        ("volume", both(0, 10, read=9, compute=10), "Computing limited this run: the workers spent 100%"),
        ("training", both(0, 10, compute=5, exchange=5), "Exchanging gradients"),
        ("training", WARM + both(0, 10, compute=5), "prefetching"),
        ("volume", both(0, 10, compute=3), "Starting up limited this run: the workers spent 70%"),
        ("training", both(0, 10, read=5, compute=5), "Loading batches"),
        ("jobs", both(8, 10), "Starting up"),
        ("jobs", [("a", (0, 10), {}), ("b", (0, 1), {})], "Uneven work"),
        ("jobs", [("a", (0, 10), {})], "fewer jobs than workers"),
        ("jobs", WARM + both(0, 10, 100_000, compute=1), "jobs that take longer"),
        ("jobs", WARM + both(0, 10, 10, compute=1), "producing them faster"),
        ("jobs", [], "nothing left to do"),
    ],
)
def test_one_sentence_names_what_limited_the_run(kind, pieces, words):
    with tracked(kind) as tracker:
        for worker, args, seconds in pieces:
            tracker.piece(worker, *args, **seconds)
    assert words in bottleneck(attempts()[0])


@pytest.mark.parametrize(("kind", "cause"), [("volume", "Saving the result"), ("jobs", "Finishing")])
def test_a_slow_end_is_named_by_the_kind_of_run(kind, cause):
    with tracked(kind, workers="a") as tracker:
        tracker.piece("a", 0, 1)
        tracker.clock.now += 9
    assert bottleneck(attempts()[0]).startswith(f"{cause} limited this run: the workers spent 90%")


def test_work_that_was_cut_off_is_not_taken_for_idleness():
    with pytest.raises(KeyboardInterrupt), tracked() as tracker:
        tracker.piece("a", 0, 1)
        tracker.clock.now += 100
        raise KeyboardInterrupt
    assert bottleneck(attempts()[0]).startswith("Computing limited")
    assert "not reported" in page()


def test_a_continued_run_shows_its_last_work_first_and_its_earlier_attempts_below():
    with pytest.raises(OSError), tracked(total=3) as tracker:
        tracker.piece("a", 0, 5)
        raise OSError("disk full")
    with tracked(total=3, done=1, at=1000) as tracker:
        tracker.piece("b", 1000, 1007, count=2)
    with tracked(total=3, done=3, at=2000):
        pass
    latest, earlier = page().split("Earlier attempts")
    assert "<b>7.0 s</b>time" in latest
    assert "<b>1</b>done earlier" in latest
    assert "disk full" not in latest
    assert "1 of 3 jobs after 5.0 s" in earlier
    assert "An error ended this run" in earlier
    assert "OSError: disk full" in earlier


def test_the_page_stays_small_for_a_million_jobs_on_many_workers_with_many_failures():
    rng, workers = random.Random(0), [f"worker {n}" for n in range(64)]
    with tracked(workers=workers) as tracker:
        for step in range(125):
            for worker in workers:
                tracker.piece(worker, step, step + 1, 128, read=rng.random() / 2, compute=rng.random() / 2)
                tracker.failure(failed(step, f"bad {worker}", "frame\n" * 100, worker))
    html = page()
    assert "<b>1,024,000</b>jobs" in html
    assert "7,950 more failed" in html
    assert len(html) < 300_000


def test_damaged_events_are_passed_over_and_newer_ones_refused(capsys):
    with tracked() as tracker:
        tracker.piece("a", 0, 1, count=7)
    with open(RUN / "events.jsonl", "ab") as file:
        file.write(b'\0\xff\n[]\n{"event":"work"}\n{"event":"new kind","time":1}\n{"event":"wo\n')
    assert "<b>7</b>jobs" in page()
    (RUN / "events.jsonl").write_text('{"event":"start","format":2}\n')
    assert main(["report"]) == 2
    assert "newer gpujobs" in capsys.readouterr().err


def test_the_latest_run_is_the_default_and_the_path_is_the_last_line(capsys):
    for at, name in enumerate(["z", "a"]):
        with tracked(path=f"log/{name}", at=at):
            pass
    for args, path in [
        ([], "log/a/report.html"),
        (["z"], "log/z/report.html"),
        (["log/z", "-o", "z.html"], "z.html"),
    ]:
        assert main(["report", *args]) == 0
        assert Path(capsys.readouterr().out.strip()).samefile(path)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["typo"], "there is no run typo"),
        (["--log-dir", "other"], "no runs in other"),
        (["-o", "missing/r.html"], "can't write"),
        (["-o", "log/run/events.jsonl"], "end the name events.jsonl with .html"),
    ],
)
def test_bad_input_is_refused_in_a_line(args, message, capsys):
    with tracked():
        pass
    assert main(["report", *args]) == 2
    assert message in capsys.readouterr().err


def test_curves_pair_scores_with_their_validation_and_survive_gaps_and_length():
    with tracked("training"):
        pass
    record = {"step": 1, "loss": 2.0, "val_loss": None, "val_dice": [0.5, None], "nan": None, "zero": 0}
    lines = (json.dumps({"epoch": epoch, **record, "loss": 1 / (epoch + 1)}) + "\n" for epoch in range(5000))
    (RUN / "metrics.jsonl").write_text("".join(lines) + '{"epoch": 50')
    found = curves.read_curves(RUN)
    assert list(found["loss"]) == ["training", "validation"]
    assert found["dice, validation"]["dice[0]"][-1] == (4999, 0.5)
    html = page()
    assert html.count("<figure>") == 3
    assert len(html) < 40_000


@pytest.mark.parametrize("seed", range(5))
def test_an_axis_holds_its_values_with_a_few_distinct_labels(seed):
    rng = random.Random(seed)
    for _ in range(200):
        base = rng.choice([0, 1, -1]) * 10 ** rng.uniform(-12, 12)
        values = [base + rng.choice([0, 1]) * 10 ** rng.uniform(-12, 12) for _ in range(rng.randint(1, 3))]
        axis = charts.value_axis(values)
        assert all(0 <= axis.percent(value) <= 100 for value in values)
        assert 2 <= len({text for _, text in axis.ticks}) == len(axis.ticks) <= 7
