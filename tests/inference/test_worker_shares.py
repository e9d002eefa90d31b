import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from gpujobs.inference.worker_shares import WorkerShares
from tests.support import ROOT, command


def shares_of(workers, volumes, unfinished):
    return WorkerShares(lambda: list(range(workers)), lambda: (volumes, unfinished))


def test_a_lone_volume_gets_all_workers_and_a_few_divide_them():
    with shares_of(4, 1, 1).admitted(0.9) as workers:
        assert workers(False) == [0, 1, 2, 3]
    with (shares := shares_of(4, 2, 2)).admitted(0.1) as one, shares.admitted(0.1) as other:
        assert (one(False), other(False)) == ([0, 1], [2, 3])


def test_among_many_only_a_long_volume_at_the_end_gets_a_second_worker():
    with shares_of(2, 9, 2).admitted(0) as workers:
        assert workers(True) == [0]
    with shares_of(2, 9, 1).admitted(0) as workers:
        assert workers(False) == [0] and workers(True) == [0, 1]


def test_a_volume_waits_until_there_is_room_for_its_seams():
    shares, order = shares_of(2, 9, 9), []

    def second():
        with shares.admitted(0.6) as workers:
            order.append(workers(False))

    with ThreadPoolExecutor() as threads, ExitStack() as first:
        assert first.enter_context(shares.admitted(0.6))(False) == [0, 1]
        threads.submit(second)
        order.append("first")
    assert order == ["first", [0, 1]]


def test_a_volume_too_many_gets_the_first_worker_that_comes_free():
    shares = shares_of(2, 9, 9)

    def third():
        with shares.admitted(0) as workers:
            return workers(False)

    with ThreadPoolExecutor() as threads, shares.admitted(0) as first:
        with shares.admitted(0) as second:
            assert (first(False), second(False)) == ([0], [1])
            waiting = threads.submit(third)
        assert waiting.result() == [1]


def make_signing():
    def signing(x):
        Path(f"signed-{round(float(x.max()))}-{os.getpid()}-{len(x)}").touch()
        return x

    return signing


def test_each_scan_of_a_folder_stays_on_one_worker(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    os.mkdir("scans")
    for number in range(1, 6):
        np.save(f"scans/{number}.npy", np.full((44, 40, 36), 100 * number, "f4"))
    model = f"{__file__}:make_signing"
    done = command("infer", "scans", "--model", model, "--window", 8, "-o", "out", "--devices", "cpu", "cpu")
    assert done.returncode == 0, done.stderr
    signs = [path.name.split("-")[1:] for path in Path().glob("signed-*")]
    pairs = {(scan, worker) for scan, worker, batch in signs if int(batch) > 2}  # which leaves out the trial
    assert len(pairs) == 5 and len({worker for _, worker in pairs}) == 2
