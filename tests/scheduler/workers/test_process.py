import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import gpujobs
from gpujobs.devices import place
from gpujobs.scheduler.shared_memory import Segment
from gpujobs.scheduler.workers.process import Death, Worker, receive, receive_all, stop
from tests.support import eventually, gone, killed, wait_until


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


def test_a_worker_sees_its_device_and_the_callers_environment_and_directory(start, monkeypatch):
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


def test_the_last_message_arrives_before_the_death_and_its_cause(start):
    def speak_and_abort(channel):
        channel.send("bye")
        os.abort()

    worker = start(speak_and_abort)
    worker.send("never read")
    wait_until(lambda: gone(worker.pid))
    assert list(receive([worker])) == [(worker, "bye")]
    assert list(receive([worker])) == [(worker, Death(-signal.SIGABRT))]
    assert str(worker.recv()) == "was killed by SIGABRT"


def test_receiving_all_takes_every_message_that_has_come_and_waits_for_no_more(start):
    def send_two(channel):
        channel.send(1)
        channel.send(2)
        Path(str(os.getpid())).touch()
        channel.recv()

    workers = [start(send_two) for _ in range(2)]
    wait_until(lambda: len(os.listdir()) == 2)
    assert list(receive_all(workers, None)) == [(worker, n) for worker in workers for n in (1, 2)]
    assert list(receive(workers, 0)) == []


@pytest.mark.parametrize("own_session", [False, True])
def test_killing_a_worker_ends_its_children(start, own_session):
    def spawn(channel):
        channel.send(subprocess.Popen(["sleep", "1000"], start_new_session=own_session).pid)
        time.sleep(1000)

    worker = start(spawn)
    child = worker.recv()
    assert str(worker.kill()) == "was killed by SIGKILL"
    assert killed(child)


def test_a_worker_that_is_killed_never_sees_its_child_end(start, monkeypatch):
    def go_on_after_the_child(channel):
        channel.send((child := subprocess.Popen(["sleep", "1000"], start_new_session=True)).pid)
        child.wait()
        Path("went on").touch()

    def kill_as_on_a_busy_machine(process):
        kill(process)
        wait_until(lambda: killed(worker.pid))

    worker, kill = start(go_on_after_the_child), psutil.Process.kill
    child = worker.recv()
    monkeypatch.setattr(psutil.Process, "kill", kill_as_on_a_busy_machine)
    worker.kill()
    assert killed(child) and not Path("went on").exists()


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
    assert eventually(lambda: all(gone(process.pid) for process in family))
    assert list(tmp_path.iterdir()) == []
