import os
import signal
import socket
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from gpujobs.devices.claims import read_claims
from gpujobs.devices.reservations import reserved
from gpujobs.scheduler.queue.client import open_queue, wait_for
from gpujobs.scheduler.queue.store import DATABASE, QueueError, queue_folder
from tests.gpus import put_on_gpu
from tests.support import GPUJOBS, command, eventually, gone, wait_until

ONE = ("--devices", 0)
INNER = " ".join(GPUJOBS)


def started():
    return Path("started").read_text().split() if Path("started").exists() else []


def test_a_job_keeps_its_folder_environment_umask_and_exact_arguments(queue, monkeypatch):
    first = queue.gated("go", *ONE)  # so that the scheduler has another environment
    (folder := Path("a b").absolute()).mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("ODD", odd := "x=y\n\udcff")
    words = ["", "a  b", "$HOME *", "{{x}} {y}", "--", "é\udcfe"]
    facts = "os.getcwd(), os.umask(0), os.getenv('ODD'), sys.stdin.read(), sys.argv[1:]"
    show = f"import os, sys; print(ascii([{facts}]))"
    umask = os.umask(0o027)
    id = int(queue("submit", *ONE, "--", sys.executable, "-c", show, *words))
    os.umask(umask)
    Path("../go").touch()
    queue("wait", first, id)
    assert queue("logs", id) == ascii([str(folder), 0o027, odd, "", words]) + "\n"
    assert queue.jobs()[id]["arguments"][3:] == words and "\udcfe" not in queue("queue", "--all")


def test_a_job_inherits_no_signal_mask_and_no_ignored_signal(queue):
    subprocess.run(["nohup", *GPUJOBS, "submit", "--", "grep", "Sig[BI]", "/proc/self/status"], check=True)
    queue("wait")
    _, blocked, _, ignored = queue("logs", 1).split()
    # Not 32 and 33, which are glibc's own: `posix_spawn`, as make uses it, leaves them ignored for good.
    assert int(blocked, 16) == int(ignored, 16) & ~(0b11 << 31) == 0


def test_a_script_needs_no_interpreter_line(queue):
    Path("bare").write_text('echo "$1"')
    Path("bare").chmod(0o755)
    queue("wait", queue("submit", "--", "./bare", "a b"))
    assert queue("logs", 1) == "a b\n"


def test_outcomes_and_exit_codes(queue):
    with queue.hold_scheduler_back():
        for script in ("echo out; echo err >&2", "exit 3", "kill -KILL $$"):
            queue.submit(script)
        queue("submit", "--after", 1, "--", "./never-built")
        assert "no GPU is visible" in queue.err
        Path("brief").mkdir()
        assert command("submit", "--", "true", cwd="brief").returncode == 0
        Path("brief").rmdir()
    queue("wait", code=1)
    assert "job 2 failed: exited with code 3" in queue.err and "killed by SIGKILL" in queue.err
    assert [job["exit_code"] for job in queue.jobs().values()] == [0, 3, 137, 127, 127]
    assert queue("logs", 1) == "out\nerr\n" and "brief: No such file" in queue("logs", 5)
    queue("wait", 1)
    assert eventually(lambda: not queue.scheduler() and not read_claims())
    assert not (queue_folder() / "scheduler.log").read_text()


def test_priority_goes_first_and_then_the_order_of_submission(queue):
    queue.until(queue.gated("go", *ONE), "running")
    for name, priority in (("a", 0), ("b", -1), ("c", 5), ("d", 0)):
        queue.submit(f"echo {name} >> started", *ONE, "--priority", priority)
    rows = [line.split() for line in queue("queue").splitlines()[1:-1]]
    assert [row[0] for row in rows] == ["1", "4", "2", "5", "3"] and rows[2][-3:] == ["behind", "job", "4"]
    assert "needs 1 CPU slot: 0 taken by your jobs" in queue.out
    Path("go").touch()
    queue("wait")
    assert started() == ["go", "c", "a", "d", "b"]


def test_a_job_waits_for_others_and_is_skipped_if_one_does_not_succeed(queue):
    gate, bad = queue.gated("go"), queue.submit("until test -e go; do sleep 0.01; done; false")
    queue.submit("test -e go", "--after", gate)
    chain = queue.submit("true", "--after", gate, bad)
    queue.submit("true", "--after", chain)
    assert queue.jobs()[chain]["reason"] == "after jobs 1, 2"
    Path("go").touch()
    queue("wait", code=1)
    late = queue.submit("true", "--after", "1-2")
    assert queue.states() == ["done", "failed", "done", "skipped", "skipped", "skipped"]
    assert queue.jobs()[late]["reason"] == "job 2 failed"
    queue("wait", queue.submit("true", "--after", gate))


def test_retries_append_to_the_log_and_hold_back_those_that_follow(queue):
    flaky = queue.submit("echo try; echo >> tries; test $(wc -l < tries) = 3", "--retries", 5)
    queue("wait", queue.submit("true", "--after", flaky))
    assert queue("logs", flaky).count("try\n") == queue.jobs()[flaky]["tries"] == 3
    queue("wait", hopeless := queue.submit("false", "--retries", 1), code=1)
    assert queue.jobs()[hopeless]["tries"] == 2


def test_a_grid_gives_a_job_for_each_combination(queue):
    ids = queue("submit", "--grid", "a=1,2", "b=x y,z", "--name", "sweep", "--", "echo", "{a}", "{b}")
    queue("wait", ids)
    assert [queue("logs", id) for id in ids.split()] == ["1 x y\n", "1 z\n", "2 x y\n", "2 z\n"]


def test_cancel_lets_a_job_save_and_ends_all_that_it_started(queue):
    apart = "(setsid sh -c 'echo $$ > new; mv new pid; exec sleep 1000' &)"
    stall = "{ : > began; exec sleep 1000; } & wait"
    id = queue.submit(f"trap 'sleep 0.1; echo saved; exit 0' TERM; {apart}; {stall}", *ONE, "--retries", 3)
    behind, following = queue.submit("touch ran", *ONE), queue.submit("touch ran", "--after", id)
    wait_until(lambda: Path("pid").exists() and Path("began").exists())
    queue("cancel", behind, id)
    assert queue.states() == ["cancelled", "cancelled", "skipped"] and queue("logs", id) == "saved\n"
    assert gone(int(Path("pid").read_text())) and not Path("ran").exists()
    queue("cancel", following)
    assert "already ended" in queue.err


def test_a_time_limit_ends_even_a_job_that_ignores_sigterm(queue):
    queue("wait", id := queue.submit("trap '' TERM; sleep 1000", "--timeout", 0.2, "--grace", 0.1), code=1)
    assert queue.jobs()[id]["reason"] == "timed out after 0.2 s"


def test_what_a_job_leaves_running_ends_with_it(queue):
    queue("wait", queue.submit("sleep 1000 & echo $! > pid"))
    assert gone(int(Path("pid").read_text()))


def test_logs_follows_a_job_from_before_its_start_to_its_end(queue):
    first = queue.gated("go")
    id = queue.submit("echo one; until test -e more; do sleep 0.01; done; printf two", "--after", first)
    with subprocess.Popen([*GPUJOBS, "logs", "-f", str(id)], stdout=subprocess.PIPE, text=True) as reader:
        Path("go").touch()
        assert reader.stdout.readline() == "one\n"
        Path("more").touch()
        assert reader.stdout.read() == "two" and reader.wait() == 0


@pytest.mark.parametrize(("gpus", "expected"), [(0, "GPU-simulated-0"), (1, "GPU-simulated-1")])
def test_what_a_job_submits_is_not_confined_to_its_devices(queue, simulated_gpus, gpus, expected):
    queue.submit(f"{INNER} submit -- printenv CUDA_VISIBLE_DEVICES && {INNER} wait", "--gpus", gpus)
    queue("wait")
    assert queue("logs", 2).strip() == expected


def test_a_job_that_waits_for_another_is_not_held_up_by_a_large_one_that_waits_for_it(queue, simulated_gpus):
    queue.submit(f"until test -e go; do sleep 0.01; done; {INNER} wait $({INNER} submit -- true)")
    queue.submit("true", "--gpus", 4)
    wait_until(lambda: any(claim.count == 4 for claim in read_claims()))
    Path("go").touch()
    queue("wait")


@pytest.mark.parametrize("options", ["--devices 0", "--devices 1 --after 1"])
def test_a_job_is_refused_to_wait_for_one_that_must_follow_it(queue, options):
    queue("wait", queue.submit(f"{INNER} submit {options} -- true && {INNER} wait", *ONE), code=1)
    assert "job 1 can't wait for job 2" in queue("logs", 1)


def test_so_it_is_for_one_that_is_added_while_it_waits(queue):
    queue.gated("go", "--devices", 1)
    waiter = queue.submit(f"{INNER} wait", *ONE)
    wait_until(lambda: any(claim.named for claim in read_claims()))
    queue.submit("true", *ONE)
    queue("wait", waiter, code=1)
    assert "job 2 can't wait for job 3" in queue("logs", waiter)


def test_the_id_of_another_queues_job_is_not_taken_for_ones_own(queue, monkeypatch):
    queue.until(id := queue.gated("go"), "running")
    monkeypatch.setenv("GPUJOBS_JOB_ID", str(id))
    with open_queue() as store:
        assert [job.state for job in wait_for(store, [id], Path("go").touch)] == ["done"]


def test_wait_remembers_a_failure_that_is_cleared_meanwhile(queue):
    queue.until(queue.submit("false"), "failed")
    queue.gated("go")
    with open_queue() as store:
        steps = iter([store.clear, Path("go").touch])
        jobs = wait_for(store, None, lambda: next(steps, bool)())
        assert [job.state for job in jobs] == ["failed", "done"]
        with pytest.raises(QueueError, match="job 1 was cleared"):
            wait_for(store, [1])


def test_jobs_get_their_own_gpus_and_a_large_one_is_not_overtaken(queue, simulated_gpus):
    queue.until(queue.gated("small"), "running")
    large = queue.gated("large", "--gpus", 4)
    after = queue.submit("printenv CUDA_VISIBLE_DEVICES", "--devices", 2, 3)
    wait_until(lambda: queue.jobs()[after]["reason"] == f"behind job {large}")
    assert queue.jobs()[large]["reason"] == "needs 4 GPUs: 0 taken by your jobs"
    Path("small").touch()
    assert (
        queue.until(large, "running")["devices"] == [0, 1, 2, 3] and queue.jobs()[after]["state"] == "waiting"
    )
    Path("large").touch()
    queue("wait")
    assert queue("logs", after) == "GPU-simulated-2\n"


def test_a_job_waits_for_strangers_and_other_commands_and_says_so(queue, simulated_gpus):
    put_on_gpu(0, os.getpid())
    with reserved([1]):
        blocked = queue.submit("true", "--devices", 0, 1)
        large = queue.submit("true", "--gpus", 4)
        queue("wait", queue.submit("true"))  # which those two don't hold up
        put_on_gpu(0, os.getppid())
        assert "0 in use by" in queue.jobs()[blocked]["reason"] and "1 reserved by" in queue.out
    assert queue.until(blocked, "done")["devices"] == [1]
    put_on_gpu(0)
    queue("wait", large)


def test_shares_pack_onto_a_card_until_it_is_full(queue, simulated_gpus):
    ids = [queue.gated("go", "--memory", size) for size in ("8G", "6 GiB", "3000m", "2g")]
    assert [queue.until(id, "running")["devices"] for id in ids] == [[0], [0], [1], [0]]
    assert queue.until(queue.gated("go"), "running")["devices"] == [2]
    assert "holds 6G" in queue("devices")
    assert queue.until(queue.gated("go", "--gpus", 0), "running")["devices"] == ["cpu"]


def test_one_queues_thousand_jobs_do_not_shut_out_anothers_one(queue, monkeypatch):
    script = "echo {n} >> started; until test -e go-{n}; do sleep 0.01; done"
    queue("submit", *ONE, "--grid", "n=" + ",".join(map(str, range(1000))), "--", "sh", "-c", script)
    wait_until(started)
    assert len(queue("queue").splitlines()) == 23 and "1 running, 999 waiting" in queue.out
    monkeypatch.setenv("GPUJOBS_HOME", "other")
    id = queue.submit("echo other >> started", *ONE)
    wait_until(lambda: sum(claim.count for claim in read_claims()) == 2)
    Path("go-0").touch()
    Path("go-1").touch()
    queue("wait", id)
    assert started().index("other") <= 2


def test_the_state_is_private_and_apart_for_each_host(queue, monkeypatch):
    umask = os.umask(0)
    queue.until(queue.gated("go"), "running")
    os.umask(umask)
    wait_until(started)
    home = Path(os.environ["GPUJOBS_HOME"])
    assert all(not stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (home, *home.rglob("*")))
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "another")
        assert queue.jobs() == {}


def test_clearing_forgets_ended_jobs_and_never_reuses_an_id(queue):
    queue("wait", queue.submit("false"), code=1)
    queue("queue", "--clear")
    assert queue.submit("true") == 2 and not (queue_folder() / "logs/1.log").exists()
    queue("wait")


def test_a_newer_or_damaged_queue_is_refused_and_left_alone(queue):
    queue("queue")
    with closing(sqlite3.connect(path := queue_folder() / DATABASE)) as connection:
        connection.execute("PRAGMA user_version = 2")
    queue("queue", code=2)
    assert "newer gpujobs" in queue.err
    path.write_text("damaged" * 100)
    queue("submit", "--", "true", code=1)
    assert str(path) in queue.err and path.read_text() == "damaged" * 100


def test_a_closed_pipe_is_no_error(queue):
    queue("wait", queue.submit("seq 200000"))
    done = subprocess.run(f"{' '.join(GPUJOBS)} logs 1 | head -1", shell=True, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("1\n", "")


def test_jobs_outlive_the_terminal(queue):
    script = f"{' '.join(GPUJOBS)} submit -- sh -c 'until test -e go; do sleep 0.01; done'; exec sleep 1000"
    with subprocess.Popen(script, shell=True, stdout=subprocess.PIPE, start_new_session=True) as shell:
        queue.until(int(shell.stdout.readline()), "running")
        os.killpg(shell.pid, signal.SIGHUP)
        assert shell.stdout.read() == b""  # nothing of the queue holds the terminal
    Path("go").touch()
    queue("wait")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("submit true", "after --"),
        ("submit python t.py --lr 1", "after --"),
        ("submit -- no-such-program", "not a program"),
        ("submit --gpus 5 -- true", "needs 5 devices, and only 4"),
        ("submit --gpus 2 --devices 1 1 -- true", "only 1"),
        ("submit --gpus -1 -- true", "--gpus"),
        ("submit --devices 7 -- true", "no GPU 7"),
        ("submit --devices 0 cpu -- true", "either"),
        ("submit --memory 17G -- true", "the most is 16G"),
        ("submit --memory 10 -- true", "with its unit"),
        ("submit --memory 1G --gpus 2 -- true", "not allowed"),
        ("submit --after 1 -- true", "no job 1"),
        ("submit --timeout 0 -- true", "--timeout"),
        ("submit --grace nan -- true", "seconds"),
        ("submit --priority 99999999999999999999 -- true", "--priority"),
        ("submit --grid a=1 -- true", "{a}"),
        ("wait 1", "no job 1"),
        ("logs x", "not a job's id"),
        ("cancel", "--all"),
    ],
)
def test_bad_input_adds_no_job(queue, simulated_gpus, words, message):
    queue(*words.split(), code=2)
    assert message in queue.err and queue.jobs() == {}
