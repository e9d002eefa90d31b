import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from gpujobs import DevicePool, infer, launch, map_batches, task_parallel
from gpujobs.cli import main
from tests.support import wait_until

ONES = np.ones((8, 8), np.float32)


def stall(_):
    Path("began").touch()
    time.sleep(1000)


def leave_a_pool():
    with DevicePool(["cpu"]) as pool:
        pool.submit(stall, 0)


def several_volumes():
    np.save("a.npy", ONES)
    np.save("b.npy", ONES)
    Path("net.py").write_text(f"from {__name__} import stall\nbuild = lambda: stall")
    if main(["infer", "a.npy", "b.npy", "-o", "out/", "--model", "net.py:build", "--devices", "cpu"]) == 130:
        raise KeyboardInterrupt


CALLS = {
    "jobs": lambda: task_parallel(stall, [0], ["cpu"]),
    "a pool": leave_a_pool,
    "a volume": lambda: infer(ONES, stall, ["cpu"]),
    "several volumes": several_volumes,
    "rows": lambda: map_batches(stall, ONES, ["cpu"]),
    "ranks": lambda: launch(stall, ["cpu"]),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_signal_that_another_thread_gets_still_stops_the_call(name):
    def take_ctrl_c():
        wait_until(Path("began").exists)
        signal.raise_signal(signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Thread(target=take_ctrl_c, daemon=True).start()
        with pytest.raises(KeyboardInterrupt):
            CALLS[name]()
    finally:
        signal.signal(signal.SIGINT, before)
