"""Hosts that vanish, and one with another gpujobs."""

import os
import signal
import socket
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal

import gpujobs
from gpujobs import GpujobsError, Windows, infer, map_batches, task_parallel
from tests.hosts.network import SCHEDULER
from tests.hosts.test_results import MB, blur, meet, noise, widen
from tests.support import wait_until


def stall():
    Path(f"stalled-{socket.gethostname()}").touch()
    signal.pause()


def doomed(function):
    """It never ends on the host `doomed`, and waits elsewhere until that has taken some work."""

    def call(*args):
        if socket.gethostname().startswith("doomed"):
            stall()
        wait_until(lambda: any(Path().glob("stalled-*")))
        return function(*args)

    return call


def has_jobs(host):
    """Whether the forkserver there has a child."""
    ours = os.readlink(f"/proc/{host.pid}/ns/pid")
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.readlink(f"/proc/{process.pid}/ns/pid") == ours and "forkserver" in " ".join(
                process.parent().cmdline()
            ):
                return True
    return False


def jobs():
    array = noise(MB)
    return task_parallel(doomed(lambda n: array[n]), range(200), cluster=SCHEDULER)


def volume():
    def model(x):
        # The model's trial runs on one worker while the others wait.
        is_trial = not any(Path().glob(".r.npy*"))
        return blur(x) if is_trial else doomed(blur)(x)

    return np.array(
        infer(noise(200, 200, 200), model, tiling=Windows(32), threads=1, out="r.npy", cluster=SCHEDULER)
    )


def rows():
    return np.array(map_batches(doomed(widen), noise(4000, 4), out="r.npy", cluster=SCHEDULER))


def expected(verb):
    if verb is volume:
        return infer(noise(200, 200, 200), blur, ["cpu"], tiling=Windows(32), threads=1)
    return noise(MB)[:200] if verb is jobs else widen(noise(4000, 4))


@pytest.mark.parametrize(("verb", "is_silent"), [(jobs, False), (volume, False), (rows, False), (jobs, True)])
def test_the_work_of_a_host_that_vanishes_is_done_elsewhere(network, verb, is_silent):
    host = network.add_host(f"doomed-{verb.__name__}{is_silent:d}", 2)
    run = network.caller.begin(verb)
    wait_until(Path(f"stalled-{host.name}").exists, run)
    assert has_jobs(host)
    network.unplug(host) if is_silent else host.power_off()
    assert_array_equal(run.result(), expected(verb))
    if is_silent:  # it is still running, and sees the shared folder
        wait_until(lambda: not has_jobs(host))
    network.remove(host)


def test_a_caller_that_is_cut_off_gets_an_error_and_its_jobs_end(network):
    def run():
        with pytest.raises(GpujobsError) as caught:
            task_parallel(lambda _: (meet(), stall()), range(4), cluster=SCHEDULER)
        return str(caught.value)

    process = (caller := network.add_host("laptop", 0)).begin(run)
    wait_until(lambda: len([*Path().glob("stalled-*")]) == 2, process)
    network.unplug(caller)
    assert "connection to the Dask scheduler was lost" in process.result()
    wait_until(lambda: not any(map(has_jobs, network.hosts)))


def test_a_host_with_another_version_is_named_and_gets_no_work(network, capfd):
    Path("old/gpujobs").mkdir(parents=True)
    Path("old/gpujobs/__init__.py").write_text("__version__ = '0.0.1'\n")
    host = network.add_host("old", 1, PYTHONPATH=os.path.abspath("old"))
    names = network.caller.call(lambda: task_parallel(lambda _: meet(), range(20), cluster=SCHEDULER))
    network.remove(host)
    assert set(names) == {"north", "south"}
    assert f"has gpujobs 0.0.1, not {gpujobs.__version__}; it is left out" in capfd.readouterr().err
