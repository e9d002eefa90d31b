import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import gpujobs
from gpujobs.cli import main
from gpujobs.devices import claims
from gpujobs.devices.claims import Claim, PostedClaim, read_claims
from gpujobs.devices.reservations import Waiter, _note_once, release, reserved
from gpujobs.devices.survey import Survey
from gpujobs.errors import DeviceError
from tests.comm.transports import MPIEXEC
from tests.fake_nvml import FakeGpu, install
from tests.gpus import put_on_gpu
from tests.support import GPUJOBS, ROOT, wait_until

HOLD = """
import sys
from gpujobs.devices.reservations import reserved
with reserved(sys.argv[1]) as placements:
    print(*(each.device.id for each in placements), flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def nothing_noted():
    _note_once.cache_clear()


@pytest.fixture
def holder(simulated_gpus):
    started = []

    def start(devices):
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        started.append(subprocess.Popen([sys.executable, "-c", HOLD, devices], text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def numbers(device_list):
    with reserved(device_list) as placements:
        return [each.device.id for each in placements]


def held():
    return sorted(int(card[-1]) for claim in read_claims() if not claim.count for card in claim.cards)


def waits():
    return [claim for claim in read_claims() if claim.count]


def test_free_leaves_out_gpus_with_a_process_memory_in_use_load_or_a_reservation(monkeypatch):
    busy = [FakeGpu(processes=[1]), FakeGpu(used=9 * 10**9), FakeGpu(load=90), FakeGpu()]
    install(monkeypatch, [*busy, FakeGpu(), FakeGpu(load=None), FakeGpu(processes=[os.getpid()])])
    monkeypatch.setattr("gpujobs.devices.survey._last_held", {})
    with reserved([3]):
        assert numbers("free") == [4, 5, 6] and numbers("FREE:2") == [4, 5]


def test_the_load_that_a_job_leaves_behind_does_not_delay_the_next(monkeypatch):
    install(monkeypatch, gpus := [FakeGpu()])
    monkeypatch.setattr("gpujobs.devices.survey.SETTLING", 1000.0)
    with reserved("free"):
        gpus[0].load = 100
    assert numbers("free") == [0]


def test_a_card_is_known_by_its_uuid_under_any_mask(monkeypatch):
    install(monkeypatch, [FakeGpu()] * 4, "3,2")
    with reserved([0]):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-3,GPU-1")
        assert numbers("free") == [1]
        with pytest.raises(DeviceError, match="3 free GPUs are needed, but only 2"):
            numbers("free:3")


def test_free_waits_for_a_stranger_with_one_note(simulated_gpus, capsys):
    for number in range(4):
        put_on_gpu(number, os.getppid())
    with ThreadPoolExecutor() as threads:
        taken = threads.submit(numbers, "free")
        wait_until(waits)
        put_on_gpu(2)
        assert taken.result() == [2]
    assert capsys.readouterr().err.count("waiting for a GPU: 0 1 2 3 in use by") == 1


def test_commands_that_start_together_get_different_cards_and_a_killed_one_frees_its_own(holder):
    four = [holder("free:1") for _ in range(4)]
    cards = [process.stdout.readline() for process in four]
    assert sorted(map(int, cards)) == [0, 1, 2, 3]
    late = holder("free:2")
    wait_until(waits, late)
    four[0].kill()
    wait_until(lambda: len(held()) == 3)
    assert waits()
    four[3].kill()
    assert late.stdout.readline().split() == sorted((cards[0] + cards[3]).split())
    assert len(os.listdir(os.environ["GPUJOBS_LOCKS"])) <= 4


def test_of_two_who_take_a_card_at_once_the_second_steps_back(simulated_gpus):
    wait, before = Claim(("GPU-simulated-0",), 1), Survey()
    with closing(Waiter(wait)) as first, closing(Waiter(wait)) as second:
        hold = first.attempt(before)
        assert hold and not second.attempt(before) and held() == [0]
        release(hold)


def test_a_wait_for_many_cards_keeps_later_ones_off_unless_a_stranger_blocks_it(holder):
    first = holder("free:1")
    first.stdout.readline()
    wait_until(waits, large := holder("free:4"))
    with closing(Waiter(Claim(("GPU-simulated-1",), 1))) as small:
        assert not small.attempt(Survey())
        put_on_gpu(3, os.getppid())
        release(wait_until(lambda: small.attempt(Survey()), large))
    put_on_gpu(3)
    first.kill()
    assert large.stdout.readline() == "0 1 2 3\n"


def test_small_jobs_do_not_starve_a_large_one_whose_user_holds_a_card(simulated_gpus):
    cards = tuple(f"GPU-simulated-{n}" for n in range(4))
    own, theirs = Claim(cards[:1], user=1), [Claim((card,), user=2) for card in cards[2:]]
    with closing(Waiter(Claim(cards, 3, user=1))) as large, closing(Waiter(Claim(cards, 1, user=2))) as small:
        assert not large.attempt(Survey([own, *theirs]))
        assert not small.attempt(Survey([own, *(replace(each, user=1) for each in waits())]))


def test_a_call_does_not_wait_for_its_own_callers_cards(simulated_gpus):
    with gpujobs.DevicePool("free:3") as pool:
        with pytest.raises(DeviceError, match="this program itself has GPUs 0 1 2;"):
            gpujobs.DevicePool("free:2")
        pool.submit(wait_until, lambda: Path("go").exists())
        pool.shutdown(wait=False)
        with ThreadPoolExecutor() as threads:
            threads.submit(lambda: (wait_until(waits), Path("go").touch()))
            assert numbers("free:4") == [0, 1, 2, 3]


def test_free_takes_what_the_callers_pool_on_every_card_leaves_idle(simulated_gpus):
    with gpujobs.DevicePool() as pool:
        put_on_gpu(0, pool.submit(os.getpid).result())
        assert numbers("free") == [1, 2, 3] and gpujobs.task_parallel(abs, [-1], "free") == [1]


def test_a_call_does_not_wait_for_its_own_callers_memory(monkeypatch):
    install(monkeypatch, [FakeGpu(used=9 * 10**9, processes=[os.getpid()])])
    with pytest.raises(DeviceError, match="this program itself has GPU 0;"):
        numbers("free")


def test_cards_that_were_waited_for_still_take_turns_when_a_step_names_them(simulated_gpus):
    with reserved("free:1"), reserved([0]), reserved([1]):
        assert [Survey().will_be_free(f"GPU-simulated-{n}") for n in (0, 1)] == [True, False]


def test_a_mask_may_give_only_the_beginning_of_a_uuid(monkeypatch):
    install(monkeypatch, [FakeGpu()], "GPU-")
    with reserved("free"):
        assert [claim.cards for claim in read_claims()] == [("GPU-0",)]


def test_a_stopped_waiter_loses_its_place(holder):
    (first := holder("free:4")).stdout.readline()
    (wait,) = wait_until(waits, stopped := holder("free:4"))
    stopped.send_signal(signal.SIGSTOP)
    os.waitpid(stopped.pid, os.WUNTRACED)
    first.kill()
    os.utime(Path(os.environ["GPUJOBS_LOCKS"], wait.name), (0, time.time() - 2 * claims.LEASE))
    assert numbers("free:1") == [0]


def test_named_cards_are_used_with_one_note_on_who_has_them(holder, capsys):
    (other := holder("1")).stdout.readline()
    put_on_gpu(2, os.getppid())
    put_on_gpu(3, other.pid)  # a child of ours, as a pool's worker is
    with reserved([0, 3]):
        assert numbers([0, 3]) == [0, 3] and not capsys.readouterr().err
    assert numbers([0, 1, 2]) == numbers([0, 1, 2]) == [0, 1, 2]
    (line,) = capsys.readouterr().err.splitlines()
    assert f"(process {other.pid}: python" in line.partition("GPU 1 is reserved by")[2]
    assert f"(process {os.getppid()}" in line.partition("GPU 2 is in use by")[2]
    assert main(["devices"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [row[-2] for row in rows[1:5]] == ["free", "reserved", "use", "use"]
    assert rows[7][2:5] == [str(other.pid), "holds", "it"] and rows[8][2:4] == [str(os.getppid()), "computes"]


def test_a_call_inside_a_job_gets_the_jobs_own_card(simulated_gpus):
    inner = [
        *GPUJOBS,
        "run",
        "--devices",
        "free",
        "--log-dir",
        "inner",
        "--",
        "printenv",
        "CUDA_VISIBLE_DEVICES",
    ]
    put_on_gpu(0, os.getppid())
    assert main(["run", "--devices", "free:1", "--", *inner]) == 0
    assert next(Path("inner").glob("*/logs/*")).read_text() == "GPU-simulated-1\n"


def _held_during(*_, **__):
    Path("held").write_text(str(held()))


@pytest.mark.parametrize("devices", ["free:2", [1, 2]])
@pytest.mark.parametrize("verb", ["jobs", "pool", "infer", "launch", "train", "server"])
def test_every_verb_holds_its_cards_until_it_ends(without_cupy, request, verb, devices):
    put_on_gpu(0, os.getppid())
    if verb == "jobs":
        gpujobs.task_parallel(_held_during, [0], devices)
    elif verb == "pool":
        with gpujobs.DevicePool(devices):
            _held_during()
    elif verb == "infer":
        gpujobs.infer(np.ones((8, 8, 8), "f4"), lambda x: _held_during() or x, devices, progress=False)
    elif verb == "launch":
        gpujobs.launch(_held_during, devices)
    else:
        import torch

        model, batch = torch.nn.Linear(2, 1), (np.ones((4, 2), "f4"), np.ones((4, 1), "f4"))
        parts = {
            "model": model,
            "optimizer": torch.optim.SGD(model.parameters(), 0.1),
            "loss": torch.nn.MSELoss(),
        }
        if verb == "train":
            gpujobs.train_multi(
                [batch], devices, 1, on_epoch=lambda *_: _held_during(), progress=False, **parts
            )
        else:
            with gpujobs.ParameterServer(template=batch, device_list=devices, **parts):
                _held_during()
    assert Path("held").read_text() == "[1, 2]" and not read_claims()


def test_mpi_ranks_share_out_the_free_cards(simulated_gpus):
    put_on_gpu(0, os.getppid())
    script = "import gpujobs as g; print(g.launch(lambda _: g.current_device().id, 'free', cluster='mpi'))"
    done = subprocess.run([MPIEXEC, "-n", "2", sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.count("[1, 2]") == 2 and "reserved by" not in done.stderr, done.stderr


@pytest.mark.parametrize("kind", ["link", "hard link", "pipe", "folder", "nonsense"])
def test_what_others_put_in_the_folder_does_no_harm(simulated_gpus, kind):
    (precious := Path("precious").absolute()).write_text("kept")
    read_claims()
    planted = Path(os.environ["GPUJOBS_LOCKS"], "0" * 24 + ".claim")
    make = {"link": os.symlink, "hard link": os.link}.get(kind)
    make(precious, planted) if make else {"pipe": os.mkfifo, "folder": os.mkdir}.get(kind, Path.touch)(
        planted
    )
    with open(planted if kind == "nonsense" else os.devnull, "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX) if kind == "nonsense" else None
        good = json.loads((ROOT / "tests/stored/claim-1.json").read_text())
        for odd in ("[" * 60000, "[]", {**good, "pid": 10**30}, {**good, "since": "x"}, {**good, "cards": 1}):
            print(json.dumps(odd) if isinstance(odd, dict) else odd, file=file, flush=True)
            assert numbers("free") == [0, 1, 2, 3]
    assert precious.read_text() == "kept"


def test_a_claim_of_the_first_format_counts(simulated_gpus):
    read_claims()
    path = shutil.copy(
        ROOT / "tests/stored/claim-1.json", Path(os.environ["GPUJOBS_LOCKS"], "0" * 24 + ".claim")
    )
    with open(path) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert numbers("free") == [0, 3]


def test_without_the_folder_free_is_refused_and_named_cards_get_a_note(simulated_gpus, capsys):
    Path(os.environ["GPUJOBS_LOCKS"]).touch()
    with pytest.raises(DeviceError, match="GPUJOBS_LOCKS"):
        numbers("free")
    assert numbers([1]) == [1] and "not reserved" in capsys.readouterr().err


def test_a_forked_child_does_not_end_its_parents_claim():
    posted = PostedClaim(Claim(("GPU-0",)))
    if not (pid := os.fork()):
        posted.withdraw()
        os._exit(0)
    os.waitpid(pid, 0)
    assert held() == [0]
    posted.withdraw()
    assert not os.listdir(os.environ["GPUJOBS_LOCKS"])
