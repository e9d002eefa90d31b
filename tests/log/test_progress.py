import os
import re
import subprocess
import sys
from contextlib import suppress
from types import SimpleNamespace

import pytest

from gpujobs.log import progress
from gpujobs.log.progress import Progress
from gpujobs.text import duration, pace, size


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(progress, "time", clock)
    return clock


def test_off_a_terminal_there_is_a_plain_line_now_and_then_and_one_at_the_end(clock, capsys):
    display = Progress("a\nb", 400, "tiles", done=100)
    for done in range(101, 401):
        clock.now = (done - 100) / 20
        display.update(done, "loss 2" if done == 200 else "")
    display.close()
    assert capsys.readouterr() == (
        "",
        "a\\nb: 120/400 tiles, 20/s, 14.0 s left\n"
        "a\\nb: 320/400 tiles, 20/s, 4.0 s left, loss 2\n"
        "a\\nb: 400/400 tiles, 20/s, loss 2\n",
    )


def test_without_a_total_no_time_left_is_claimed(clock, capsys):
    display = Progress("f", None, "jobs")
    clock.now = 2
    display.update(3000)
    display.close()
    assert capsys.readouterr().err == "f: 3,000 jobs, 1,500/s\n"


def on_a_terminal(script, stdout_too=False):
    ours, theirs = os.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "100", "PYTHONUTF8": "1"}
    command = [sys.executable, "-c", script]
    stdout = theirs if stdout_too else subprocess.PIPE
    with subprocess.Popen(command, stdout=stdout, stderr=theirs, env=environment) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while more := os.read(ours, 4096):
                shown += more
        os.close(ours)
        return process.stdout and process.stdout.read().decode(), shown.decode()


def lines_left(shown):
    return [line.rpartition("\r")[2] for line in re.sub(r"\x1b\[[\d;?]*\w", "", shown).split("\r\n")]


@pytest.mark.parametrize(("total", "count"), [(50_000, "50,000/50,000"), (None, "50,000")])
def test_a_terminal_gets_a_bar_with_notes_above_it_and_its_cursor_back(total, count):
    stdout, shown = on_a_terminal(f"""
from gpujobs.log.progress import Progress
from gpujobs.text import note
display = Progress("[red]scan[/]", {total}, "tiles")
for done in range(50_001):
    display.update(done)
note("a [b]note")
print("result")
display.close()
""")
    assert stdout == "result\n"
    assert shown.rindex("\x1b[?25h") > shown.rindex("\x1b[?25l")
    screen = lines_left(shown)
    assert screen[0] == "gpujobs: a [b]note"
    assert re.match(rf"\[red\]scan\[/\] \S+ {count} tiles", screen[1])


def test_times_rates_and_sizes_read_naturally():
    times = [0, 0.0002, 0.0123, 0.5, 59.99, 61, 3599.9, 90_000]
    assert ", ".join(map(duration, times)) == (
        "0.0 s, under 1 ms, 12 ms, 0.5 s, 1 min 00 s, 1 min 01 s, 1 h 00 min, 25 h 00 min"
    )
    assert [*map(pace, [12345.6, 2.5, 0.05, 0.001])] == ["12,346/s", "2.5/s", "3/min", "3.6/h"]
    assert [*map(size, [12, 999.6, 1.5e9, 2e15])] == ["12 bytes", "1 kB", "1.5 GB", "2,000.0 TB"]


def test_results_on_the_same_terminal_stand_whole_above_a_bar_that_leaves_room_for_ctrl_c():
    path = "[b]folder /" * 20 + "scan.nii"
    script = f"""
from gpujobs.log.progress import Progress
display = Progress("infer", 3, "volumes")
print({path!r}, flush=True)
display.update(1, "word " * 40)
display.close()
"""
    first, *bar = lines_left(on_a_terminal(script, stdout_too=True)[1])
    assert first == path
    assert "1/3 volumes" in bar[0] and max(map(len, bar)) <= 100 - len("^C")
