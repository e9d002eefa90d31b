"""Sweeps on `free` cards."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gpujobs import DevicePool, JobError, current_device, task_parallel
from gpujobs.devices.claims import read_claims
from gpujobs.devices.reservations import reserved
from gpujobs.scheduler.jobs import free_backend
from tests.gpus import put_on_gpu
from tests.support import wait_until

pytestmark = pytest.mark.usefixtures("simulated_gpus")


@pytest.fixture(autouse=True)
def check_before_every_job(monkeypatch):
    monkeypatch.setattr(free_backend, "INTERVAL", 0.0)


def card():
    return current_device().id


def meet(count):
    Path(f"on-{card()}-{os.getpid()}").touch()
    wait_until(lambda: len([*Path().glob("on-*")]) >= count)
    return card()


def occupy(*numbers):
    for number in numbers:
        put_on_gpu(number, 1)


def test_it_takes_as_many_cards_as_it_has_jobs():
    with DevicePool("free") as pool:
        assert sorted(pool.map(meet, [2, 2])) == [0, 1] and len(read_claims()) == 2
    assert sorted(task_parallel(meet, [10] * 8, "free", per_device=2)) == [0, 0, 1, 1, 2, 2, 3, 3]
    assert not read_claims()


def test_it_uses_a_card_that_becomes_free_later():
    occupy(1, 2, 3)
    with DevicePool("free") as pool:
        results = pool.map(meet, [2, 2])
        wait_until(lambda: [*Path().glob("on-*")])
        put_on_gpu(2)
        assert sorted(results) == [0, 2]


@pytest.mark.parametrize("how", ["computes", "names it"])
def test_it_leaves_a_card_that_a_stranger_has_taken(how, capsys):
    with DevicePool("free") as pool:
        assert pool.submit(card).result() == 0
        with reserved([0] if how == "names it" else ["cpu"]):
            occupy(*[0] * (how == "computes"))
            assert [pool.submit(card).result() for _ in range(3)] == [1, 1, 1]
    assert ("leaving GPU 0, which is now in use by" in capsys.readouterr().err) == (how == "computes")


def test_a_sweep_that_has_lost_every_card_says_why_it_waits(capsys):
    with DevicePool("free") as pool:
        pool.submit(card).result()
        occupy(0, 1, 2, 3)
        future = pool.submit(card)
        wait_until(lambda: "waiting for a GPU again: 0 1 2 3 in use" in capsys.readouterr().err)
        put_on_gpu(3)
        assert future.result() == 3


def test_its_own_workers_are_no_strangers():
    with DevicePool("free") as pool:
        put_on_gpu(0, pid := pool.submit(os.getpid).result())
        assert pool.submit(os.getpid).result() == pid


def test_it_learns_that_nvml_shows_its_workers_under_other_numbers(monkeypatch):
    """As in a container, where the process on the card goes when the worker does."""
    occupy(1, 2, 3)
    stop = free_backend.stop
    monkeypatch.setattr(free_backend, "stop", lambda workers: (stop(workers), put_on_gpu(0)))
    with DevicePool("free", setup=lambda _: put_on_gpu(0, 1)) as pool:
        assert len({pool.submit(os.getpid).result() for _ in range(5)}) == 1


def test_an_endless_sweep_lets_another_have_a_turn_and_goes_on(monkeypatch):
    monkeypatch.setattr(free_backend, "TENURE", 0.0)
    with DevicePool("free") as pool, ThreadPoolExecutor() as threads:
        assert len(set(pool.map(meet, [4] * 4))) == 4
        seen = pool.imap(lambda _: card(), iter(lambda: Path("enough").exists(), True))
        sweep = threads.submit(set, seen)
        with reserved("free:4"):
            assert len([claim for claim in read_claims() if not claim.count]) == 1
        assert pool.submit(card).result() in range(4)
        Path("enough").touch()
        assert sweep.result() <= {0, 1, 2, 3}


def test_a_sweep_does_not_wait_behind_one_who_waits_for_its_callers_card():
    script = "from gpujobs.devices.reservations import reserved\nwith reserved('free:4'): pass"
    with reserved("free:1"), DevicePool("free") as pool:
        large = subprocess.Popen([sys.executable, "-c", script])
        wait_until(lambda: sorted(claim.count for claim in read_claims()) == [0, 4], large)
        assert pool.submit(card).result() == 1
    assert large.wait() == 0


def test_an_idle_pool_gives_its_card_to_whoever_waits():
    occupy(1, 2, 3)
    with DevicePool("free") as pool:
        assert pool.submit(card).result() == 0
        assert task_parallel(card, [()], "free:1") == [0]
        assert pool.submit(card).result() == 0


def test_a_card_on_which_no_worker_starts_is_passed_over():
    def setup(device):
        assert device.id == 2

    assert task_parallel(card, [()], "free", setup=setup) == [2]
    with pytest.raises(JobError, match="setup raised"):
        task_parallel(card, [()], "free", setup=lambda _: 1 / 0)
    assert not read_claims()


def test_max_workers_limits_the_cards():
    with DevicePool("free", max_workers=2) as pool:
        assert set(pool.map(meet, [2] * 20)) == {0, 1}
