import signal
import subprocess
from pathlib import Path

import psutil

from gpujobs.scheduler.workers.termination import Termination
from tests.support import gone, wait_until


def test_no_shell_outside_the_group_sees_its_child_end_before_it_is_told_itself(monkeypatch):
    names = [str(number) for number in range(12)]
    Path("apart.sh").write_text('trap ": > saved$1; exit" TERM; { : > began$1; exec sleep 1000; } & wait')
    script = "".join(f"setsid sh apart.sh {name} & " for name in names) + "wait"
    job = subprocess.Popen(["sh", "-c", script], start_new_session=True)
    wait_until(lambda: len(list(Path().glob("began*"))) == len(names), job)
    shells = {
        child.pid: shell.pid for shell in psutil.Process(job.pid).children() for child in shell.children()
    }
    send = psutil.Process.send_signal

    def send_as_on_a_busy_machine(process, number):
        send(process, number)
        if number == signal.SIGTERM and process.pid in shells:
            wait_until(lambda: gone(shells[process.pid]))

    monkeypatch.setattr(psutil.Process, "send_signal", send_as_on_a_busy_machine)
    Termination(job.pid, grace=1000).wait()
    assert job.wait() == -signal.SIGTERM
    assert [name for name in names if not Path(f"saved{name}").exists()] == []
