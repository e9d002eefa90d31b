import os
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

import gpujobs
from gpujobs.devices import place
from gpujobs.scheduler.shared_memory import Segment
from gpujobs.scheduler.workers.process import Worker, stop, wait
from tests.support import gone, wait_until


def echo(channel):
    while True:
        channel.send(channel.recv())


@pytest.fixture
def start():
    workers = []

    def start(main, *args):
        workers.append(Worker(place(["cpu"], threads=1)[0], main, args))
        return workers[-1]

    yield start
    stop(workers)


@pytest.mark.parametrize("size", [0, 10, 5_000, 50_000, 3_000_000])
def test_arrays_of_any_size_come_back_equal_and_writable(start, size):
    worker = start(echo)
    sent = np.arange(size, dtype=np.float64)
    worker.send({"array": sent})
    got = worker.recv()["array"]
    np.testing.assert_array_equal(got, sent)
    assert got.flags.writeable and got.flags.aligned


def test_a_worker_sees_its_device_and_the_callers_surroundings(start, monkeypatch):
    monkeypatch.setenv("GREETING", "hello")
    worker = start(
        lambda channel: channel.send((gpujobs.current_device(), os.environ["GREETING"], os.getcwd()))
    )
    assert worker.recv() == ("cpu", "hello", os.getcwd())


def test_a_segment_is_the_same_memory_in_both(start):
    def fill(channel, segment):
        segment.array(4, "i8")[:] = 7
        channel.send("filled")

    segment = Segment(32)
    assert start(fill, segment).recv() == "filled"
    assert segment.array(4, "i8").tolist() == [7] * 4


def test_last_words_arrive_before_the_death_and_its_cause(start):
    def speak_and_abort(channel):
        channel.send("bye")
        os.abort()

    worker = start(speak_and_abort)
    worker.send("never read")
    wait_until(lambda: gone(worker.pid))
    assert wait([worker]) == [worker]
    assert worker.recv() == "bye"
    with pytest.raises(EOFError):
        worker.recv()
    assert worker.reap() == "was killed by SIGABRT"


@pytest.mark.parametrize("own_session", [False, True])
def test_killing_a_worker_ends_its_children(start, own_session):
    def spawn(channel):
        channel.send(subprocess.Popen(["sleep", "1000"], start_new_session=own_session).pid)
        time.sleep(1000)

    worker = start(spawn)
    child = worker.recv()
    assert worker.kill() == "was killed by SIGKILL"
    assert wait_until(lambda: gone(child))


def test_a_killed_parent_leaves_no_process_and_no_file(tmp_path):
    script = """
from gpujobs.devices import place
from gpujobs.log.files import temporary_folder
from gpujobs.scheduler.workers.process import Worker
with temporary_folder():
    worker = Worker(place(["cpu"])[0], lambda channel: (channel.send(1), sum(range(10**15))))
    print(worker.recv(), flush=True)
    worker.recv()
"""
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, env=environment) as parent:
        assert parent.stdout.readline() == b"1\n"
        family = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    wait_until(lambda: all(gone(process.pid) for process in family))
    assert list(tmp_path.iterdir()) == []
