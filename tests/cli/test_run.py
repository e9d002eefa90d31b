import io
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from gpujobs.cli import main
from gpujobs.errors import InputError
from gpujobs.scheduler.shell.command_inputs import candidates
from gpujobs.scheduler.shell.commands import Command, expand_grid
from gpujobs.scheduler.shell.execute import CommandError, execute
from gpujobs.scheduler.shell.order import Order
from gpujobs.scheduler.shell.shell_file import read_commands
from gpujobs.scheduler.shell.statements import bash
from tests.fake_nvml import FakeGpu, install
from tests.support import GPUJOBS, command, eventually, gone, wait_until

CPUS = ("--devices", "cpu", "cpu")
STALL = "sleep 1000 & echo $! > pid.new; mv pid.new pid; wait"


def run(*args):
    return main(["run", *map(str, args)])


def jobs(*lines):
    Path("jobs.txt").write_text("\n".join(lines))
    return "jobs.txt"


def ran():
    """What the jobs have noted since the last look."""
    path = Path("ran")
    words = sorted(path.read_text().split()) if path.exists() else []
    path.write_text("")
    return words


def logs():
    return [path.read_text() for path in sorted(Path("log").glob("*/logs/*.log"))]


def test_each_job_has_a_log_and_a_row_and_a_failure_gives_exit_code_1():
    done = command("run", "-", *CPUS, input="echo out; echo err >&2\necho bad; exit 3\ncat\nkill -SEGV $$\n")
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert logs() == ["out\nerr\n", "bad\n", "", ""]
    *table, count, folder = done.stdout.splitlines()
    assert "failed: exited with code 3" in table[2] and "killed by SIGSEGV" in table[4]
    assert count == "2 done, 2 failed"
    assert json.loads(Path(folder, "status.json").read_text())["failed"] == 2


def test_a_repeat_runs_only_what_failed_or_is_new(capsys):
    lines = ["echo a >> ran", "echo a >> ran", "echo b >> ran; test -e fixed"]
    assert (run(jobs(*lines), *CPUS), ran()) == (1, ["a", "a", "b"])
    Path("fixed").touch()
    assert (run(jobs("echo c >> ran", *lines), *CPUS), ran()) == (0, ["b", "c"])
    assert "reusing 2 of 4 jobs" in capsys.readouterr().err
    assert (run("jobs.txt", *CPUS), ran()) == (0, [])
    assert (run("jobs.txt", *CPUS, "--fresh"), ran()) == (0, ["a", "a", "b", "c"])


def test_a_changed_script_or_input_reruns_its_job_and_a_changed_output_does_not():
    Path("a.sh").write_text('echo a >> "$1"')
    Path("b.sh").write_text('echo b >> "$2"')
    Path("settings").write_text("1")
    ran()
    jobs("sh a.sh ran", "sh b.sh --config=settings ran")
    assert (run("jobs.txt", *CPUS), ran()) == (0, ["a", "b"])
    assert (run("jobs.txt", *CPUS), ran()) == (0, [])
    Path("a.sh").write_text('echo A >> "$1"')
    assert (run("jobs.txt", *CPUS), ran()) == (0, ["A"])
    Path("settings").write_text("2")
    assert (run("jobs.txt", *CPUS), ran()) == (0, ["b"])


def test_piped_lists_and_grids_reuse_what_shorter_ones_finished(monkeypatch):
    for text, expected in [(b"echo a >> ran", ["a"]), (b"echo b >> ran\necho a >> ran", ["b"])]:
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text)))
        assert (run(*CPUS), ran()) == (0, expected)
    for values, expected in [("1,2", ["1", "2"]), ("1,2,3", ["3"])]:
        assert (run("--grid", f"n={values}", *CPUS, "--", "sh", "-c", "echo {n} >> ran"), ran()) == (
            0,
            expected,
        )


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_a_stopped_run_ends_its_commands_and_continues(number, code):
    jobs("echo a >> ran", f"test -e pid || {{ {STALL}; }}; echo b >> ran")
    with subprocess.Popen([*GPUJOBS, "run", "--devices", "cpu", "jobs.txt"]) as process:
        wait_until(Path("pid").exists, process)
        wait_until(lambda: '"done"' in next(Path("log").glob("*/commands.jsonl")).read_text(), process)
        process.send_signal(number)
    assert process.returncode == code
    assert eventually(lambda: gone(int(Path("pid").read_text())))
    assert (run("jobs.txt", *CPUS), ran()) == (0, ["a", "b"])


def test_a_record_cut_short_costs_only_its_own_job():
    run(jobs("echo a >> ran", "echo b >> ran"), "--devices", "cpu")
    records = next(Path("log").glob("*/commands.jsonl"))
    records.write_bytes(records.read_bytes()[:-20])
    assert (run("jobs.txt", *CPUS), run("jobs.txt", *CPUS), ran()) == (0, 0, ["a", "b", "b"])


def test_retries_follow_failures_and_timeouts(capsys):
    assert run(jobs("echo try; test -e tried || { touch tried; false; }"), *CPUS, "--retries", 1) == 0
    assert logs()[0].count("try\n") == 2
    assert run(jobs("sleep 1000"), *CPUS, "--timeout", 0.1, "--retries", 1) == 1
    assert "failed: timed out after 0.1 s" in capsys.readouterr().out
    events = [json.loads(line) for line in next(Path("log").glob("*/events.jsonl")).read_text().splitlines()]
    assert [event["detail"] for event in events if event["event"] == "failure"] == ["sleep 1000"]


def test_a_command_keeps_its_bytes_in_an_ascii_locale():
    Path("jobs.txt").write_bytes("echo café".encode())
    plain = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert command("run", "jobs.txt", *CPUS, env=os.environ | plain).returncode == 0
    assert next(Path("log").glob("*/logs/*")).read_bytes() == "café\n".encode()


def test_a_gpu_whose_commands_report_hardware_faults_is_retired(monkeypatch, capsys):
    install(monkeypatch, [FakeGpu()] * 2, "0,1")
    Path("job.sh").write_text("""
if [ $CUDA_VISIBLE_DEVICES = 1 ]; then echo >> faults; echo uncorrectable ECC error encountered; exit 1; fi
until [ $(cat faults | wc -l) -ge 3 ]; do sleep 0.01; done
""")
    assert run(jobs(*["sh job.sh"] * 8)) == 0
    assert "worker 1 (gpu 1) is retired" in capsys.readouterr().err


def test_grid_values_are_plain_arguments():
    values = ["a b", "$(touch hit)", "; touch hit", "'\"", "*", "{y}", "--"]
    assert (
        run("--grid", f"x={','.join(values)}", "y=1", *CPUS, "--", "printf", "[%s]", "{x}", "--", "y={y}")
        == 0
    )
    assert logs() == [f"[{value}][--][y=1]" for value in values]
    assert not Path("hit").exists()


def test_a_grid_is_every_combination_and_other_braces_are_left_alone():
    commands = expand_grid(["a=1,2", r"b=x\,y, z"], ["t", "{a}{b}", "{{a}}", "${HOME}", '{"k":{"l":1}}'])
    assert [each.words[1] for each in commands] == ["1x,y", "1z", "2x,y", "2z"]
    assert commands[0].words[2:] == ("{a}", "${HOME}", '{"k":{"l":1}}')


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--devices", 1, 2], {"6", "7"}),
        (["--devices", 0, "--per-device", 2], {"4"}),
        (["--gpus-per-job", 2], {"4,6", "7,0"}),
        (["--devices", "free"], {"4", "0"}),
    ],
)
def test_jobs_that_run_together_see_their_own_gpus(monkeypatch, options, expected):
    install(monkeypatch, [FakeGpu(processes=[1] if n in (6, 7) else []) for n in range(8)], "4,6,7,0")
    meet = "touch {0}; until test -e {1}; do sleep 0.01; done; printf $CUDA_VISIBLE_DEVICES"
    assert run(jobs(meet.format("a", "b"), meet.format("b", "a")), *options) == 0
    assert set(logs()) == expected


def test_no_quick_command_runs_twice_because_a_neighbour_kills_their_worker():
    lines = [f"echo {n} >> ran" if n % 40 else "kill -KILL $PPID" for n in range(1, 130)]
    assert run(jobs(*lines), "--devices", "cpu") == 1
    assert ran() == sorted(str(n) for n in range(1, 130) if n % 40)


@pytest.mark.parametrize(
    "line", ["./bare a", "printenv PWD", "echo -e a", "missing-program", "greet x", "pwd", "./folder", "if"]
)
@pytest.mark.parametrize("pwd", ["true", "stale"])
def test_a_plain_command_does_what_it_does_in_bash(monkeypatch, line, pwd):
    Path("bare").write_text("echo no interpreter line $1")
    Path("bare").chmod(0o755)
    Path("folder").mkdir()
    monkeypatch.setenv("BASH_FUNC_greet%%", "() { echo function $1; }")
    monkeypatch.setenv("PWD", os.getcwd() if pwd == "true" else "/")
    expected = subprocess.run(
        [bash(), "-c", line], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    with suppress(CommandError):
        execute(Command(line), "log")
        assert expected.returncode == 0
    assert Path("log").read_text() == expected.stdout


SAVES = "trap 'sleep 0.2; echo saved; exit 0' TERM; { : > began; exec sleep 1000; } & wait"


@pytest.mark.parametrize("on_cluster", [False, True])
def test_a_job_that_times_out_may_save_and_has_still_failed(request, capsys, on_cluster):
    where = ("--cluster", request.getfixturevalue("dask_cluster").scheduler_file) if on_cluster else CPUS
    for seconds in (0.3, 3, 30):  # the trap must be set by then
        assert run(jobs(SAVES), *where, "--timeout", seconds) == 1
        if Path("began").exists():
            break
    assert logs()[0].endswith("saved\n") and "timed out" in capsys.readouterr().out


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_run_lets_all_of_a_job_save_and_runs_it_again(number):
    Path("apart.sh").write_text(SAVES.replace("saved", "apart").replace("began", "too"))
    process = subprocess.Popen([*GPUJOBS, "run", jobs(f"setsid sh apart.sh & {SAVES}"), *CPUS])
    wait_until(lambda: Path("began").exists() and Path("too").exists(), process)
    process.send_signal(number)
    assert process.wait() == 128 + number and sorted(logs()[0].split()) == ["apart", "saved"]
    assert json.loads(next(Path("log").glob("*/commands.jsonl")).read_text())["state"] == "waiting"


@pytest.mark.parametrize("ending", ["grace", "second Ctrl-C"])
def test_a_job_that_ignores_sigterm_is_killed(ending):
    deaf = "trap 'touch told' TERM; echo $$ > pid.new; mv pid.new pid; while :; do sleep 0.01; done"
    grace = "0.2" if ending == "grace" else "1000"
    process = subprocess.Popen([*GPUJOBS, "run", jobs(deaf), *CPUS, "--grace", grace], stderr=subprocess.PIPE)
    wait_until(Path("pid").exists, process)
    process.send_signal(signal.SIGINT)
    if ending != "grace":
        wait_until(Path("told").exists, process)
        assert any(b"giving 1 job up to 1000 s to save" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
    process.communicate()
    assert process.wait() == 130 and eventually(lambda: gone(int(Path("pid").read_text())))


def test_commands_run_on_a_cluster_in_the_callers_directory(dask_cluster):
    assert run(jobs("pwd", "exit 2"), "--cluster", dask_cluster.scheduler_file) == 1
    assert logs() == [f"{os.getcwd()}\n", ""]


@pytest.mark.parametrize(
    "data",
    [
        b"a 1\nb 2",
        b"\xef\xbb\xbfa 1\r\nb 2\r\n",
        b"a 1\rb 2\r",
        b"#!/bin/sh\n\n  a 1  \n \t\n  # note \\\nb \\\n2\n\n",
    ],
)
def test_files_as_editors_save_them_give_the_same_commands(data):
    assert [each.text for each in read_commands(data, "f")] == ["a 1", "b 2"]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ("a".encode("utf-16"), "UTF-8"),
        ("ab".encode("utf-16-le"), "UTF-8"),
        (b"a\n\xe9", "line 2"),
        (b"# nothing\n", "no commands"),
        (b"a \\\n", "backslash"),
        (b"a\nfor x in y; do\nb", "line 2, opens"),
        (b"a" * 200_000, "128 kB"),
        (b"a\n" * 100_001, "limit"),
    ],
    ids=range(8),
)
def test_a_file_that_cannot_be_run_is_refused_with_the_cause(data, words):
    with pytest.raises(InputError, match=words):
        read_commands(data, "f")


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["missing.txt"], "can't read missing.txt"),
        (["--devices", "0", "1", "missing.txt"], "can't read missing.txt"),
        (["jobs.txt", "jobs.txt"], "one file"),
        (["jobs.txt", "--timeout", "0"], "timeout"),
        (["jobs.txt", "--retries", "-1"], "retries"),
        (["jobs.txt", "--per-device", "0"], "per_device"),
        (["jobs.txt", "--devices", "gpu"], "not a device"),
        (["jobs.txt", "--devices", "0", "--gpus-per-job", "2"], "needs 2 GPUs"),
        (["jobs.txt", "--require-gpu"], "no GPU"),
        (["jobs.txt", "--grid", "a=1"], "after --"),
        (["--grid", "a", "--", "echo"], "NAME=VALUE"),
        (["--grid", "a=1,", "--", "echo", "{a}"], "empty value"),
        (["--grid", "a=1", "a=2", "--", "echo", "{a}"], "twice"),
        (["--grid", "a=1", "--", "echo"], "no {a}"),
        (["--grid", "a=1", "--", "echo", "{a}", "--b={b}"], "--grid lacks"),
        (["--grid", "a=1", "--", "echo {a}"], "separate words"),
        (["--grid", "a=1;touch hit", "--", "bash", "-lc", "echo {a}"], "as syntax"),
        (
            ["--grid", *(f"{n}=0,1,2,3,4,5,6,7,8,9" for n in "abcdef"), "--", "echo", "{a}{b}{c}{d}{e}{f}"],
            "limit",
        ),
    ],
)
def test_bad_input_gets_exit_code_2_and_runs_nothing(args, words, capsys):
    jobs("echo a >> ran")
    assert (run(*args), ran(), logs()) == (2, [], [])
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "path"),
    [
        ("python 'my script.py'&&true", "my script.py"),
        ("cd sub && python t.py", "sub/t.py"),
        ("python -m pkg.train", "pkg/train.py"),
        ("bash -c 'python t.py --x 1'", "t.py"),
        ("sort <in.txt # it's sorted", "sort"),
    ],
)
def test_files_are_found_wherever_a_command_names_them(text, path):
    for folder in ("sub", "pkg"):
        Path(folder).mkdir()
    Path("pkg/train.py").touch()
    assert path in candidates(text)
    assert "out.txt" not in candidates(f"true >out.txt; {text}".partition("#")[0])


def test_a_job_runs_again_when_anything_that_it_reads_has_changed(monkeypatch, capsys):
    def change(path, text):
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_text(text)

    files = {"large": "x" * 2_000_000, "folder/a": "1", "one.dat": "1", "side.csv": "1"}
    files |= {
        "lib/settings.py": "import os\nos.getenv('GAIN')",
        "job.py": "from lib import settings\n'side.csv'",
    }
    for path, text in files.items():
        change(path, text)
    words = {"a": "large", "b": "--in=folder", "c": "*.dat", "d": "job.py", "e": "$WORD"}
    jobs(*(f": {word}; echo {name} >> ran" for name, word in words.items()))
    assert (run("jobs.txt", *CPUS), ran()) == (0, list(words))
    for step, expected in [
        (lambda: change("large", "y" * 2_000_001) or change("folder/b", "") or change("two.dat", ""), "abc"),
        (lambda: change("lib/settings.py", "import os\nos.getenv('GAIN', 1)"), "d"),
        (lambda: change("side.csv", "2"), "d"),
        (lambda: os.environ.update(GAIN="2", WORD="new"), "de"),
        (lambda: os.environ.update(UNRELATED="1") or change("unrelated.py", ""), ""),
    ]:
        step()
        assert (run("jobs.txt", *CPUS), ran()) == (0, list(expected))
    assert "after a change to lib/settings.py" in capsys.readouterr().err


def test_a_lone_command_always_runs():
    for _ in range(2):
        assert (run("--devices", "cpu", "--", "sh", "-c", "echo a >> ran"), ran()) == (0, ["a"])


SHELL_FILE = """#!/bin/bash
set -euo pipefail
source ./env.sh  # it's short
LR=0.1 NAME="a b"
LIST=(x y)
mkdir -p project
cd "$(dirname "${BASH_SOURCE[0]}")/project" || { echo missing; exit 1; }
say() {
    echo "$@" >> ../ran
}
: "${SPEED:=fast}"
case "$SPEED" in
    fast) KIND=fast ;;
    *) echo unknown; exit 1 ;;
esac
if [ -z "${UNSET:-}" ]; then
    export MODE=$KIND
fi
say "1,$ENV,$LR,${NAME// /},${LIST[1]},$MODE,${PWD##*/}" &
LR=0.2
true &&
    say "2,$LR"
for n in 3 4; do
    say $n &
done
cat >> ../ran <<END
5,$LR
END
wait
exit 0
say never
"""


def test_a_shell_script_does_what_it_does_under_bash(capsys):
    Path("env.sh").write_text("export ENV=torch")
    subprocess.run(["bash", jobs(SHELL_FILE)], check=True)
    expected = ran()
    assert (run("jobs.txt", *CPUS, "-q"), ran(), len(logs())) == (0, expected, 5) and len(expected) == 5
    assert not capsys.readouterr().err
    assert (run("jobs.txt", *CPUS), ran()) == (0, [])
    assert (run(jobs(SHELL_FILE.replace("0.2", "0.3")), *CPUS), ran()) == (0, ["2,0.3", "3", "4", "5,0.3"])


@pytest.mark.parametrize(
    "line",
    [
        "cd a && python t.py",
        "X=1 python t.py",
        "X=1; echo $X > b",
        "export X=1; t",
        "cd a; mkdir b",
        "source a | t",
    ],
)
def test_a_line_that_also_does_work_affects_no_other(line):
    assert [each.script for each in read_commands(f"{line}\nnext".encode(), "f")] == [line, "next"]


def test_lines_that_only_source_scripts_are_jobs():
    assert [each.script for each in read_commands(b"source a.sh\n. b.sh", "f")] == ["source a.sh", ". b.sh"]


def test_a_job_waits_for_its_work_in_the_background_and_fails_with_it(capsys):
    lines = [
        "for n in a b; do { sleep 0.1; echo $n >> ran; } & done",
        "{ sleep 0.1; false; } & true &",
        "true & false &",
    ]
    assert (run(jobs(*lines), *CPUS), ran()) == (1, ["a", "b"])
    assert "2 done, 2 failed" in capsys.readouterr().out


def test_no_job_runs_in_the_wrong_directory():
    assert (run(jobs("cd missing", "echo a >> ran"), *CPUS), ran()) == (1, [])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("CUDA_VISIBLE_DEVICES=0 true", "job 0 sets CUDA_VISIBLE_DEVICES"),
        ("export CUDA_VISIBLE_DEVICES=1\ntrue", "job 0 sets CUDA_VISIBLE_DEVICES"),
        ("true t.py", "t.py sets CUDA_VISIBLE_DEVICES"),
        ("true --device cuda:1", "'cuda:1'"),
        ("true --gpu_id=2", "'--gpu_id=2'"),
        ("true gpu=1", "'gpu=1'"),
        ("true --gpu_ids 0,1", "'--gpu_ids 0,1'"),
        ("true main.py", "t.py sets CUDA_VISIBLE_DEVICES"),
        ("true &\nwait\ntrue", ""),
        ("for n in $(ls); do true & done\ntrue", "line 1, is a loop"),
        ("ls && cd .. && export A=1\ntrue", "line 1, both works"),
        ("#!/bin/sh\ncd . && true\ncd . && true", ""),
        ("OUT=$(date +%s)\ntrue", "line 1, runs before each job"),
        ("true --gpu 0 cuda:0 --gpus 1 $CUDA_VISIBLE_DEVICES &\nwait", ""),
    ],
)
def test_what_cannot_work_as_its_writer_meant_is_pointed_out(text, words, capsys):
    Path("t.py").write_text("import os\nos.environ['CUDA_VISIBLE_DEVICES'] = '0'")
    Path("main.py").write_text("import t")
    assert run(jobs(text), "--devices", "cpu", "-q") == 0
    said = capsys.readouterr().err
    assert words in said and said.count("\n") == bool(words)


@pytest.mark.parametrize(
    ("text", "stages"),
    [
        ("a &\nb &\nwait\nc &\nd &\nwait", [0, 0, 1, 1]),
        ("prepare\na &\nsleep 1\nb &\npid=$!\nwait $pid\nmerge\nplot", [0, 1, 1, 1, 2, 3]),
        ("a\nb\nwait; c\nd", [0, 0, 1, 1]),
        ("a --out x.npy\nb ./x.npy > y\nc -o z\nd --in=z/1\ne <y", [0, 1, 0, 1, 2]),
        ("a --out all >> log\nb --out all >> log 2>&1\nc 1 > /dev/null\nd /dev/null", [0, 0, 0, 0]),
        ("a --out all --log all/a\nb --out all --log all/b", [0, 0]),
        ("a > best\nB=$(cat best)\nb $B", [0, 1]),
        ('a &\nall+=($!)\nfor p in "${all[@]}"; do wait $p; done\nb', [0, 1]),
        ("for a in $A; do\nt &\nwait\ndone\nmerge", [0, 1]),
        ("a\nmkdir out\nb > out/x", [0, 0, 1]),
        ("a > x\nuntil [ -e x ]; do sleep 1; done", [0, 0]),
        ("for a in 1 2; do\nfor b in {1..2}; do t & done\nwait\ndone", [0, 0, 1, 1]),
        ("for a in $(seq 3); do t & done; wait\nmerge", [0, 0, 0, 1]),
        ("for a in 1 2; do t & done; for a in 1 2; do t & done", [0]),
        ("for a in 1 2; do first; second & done", [0]),
    ],
)
def test_jobs_wait_where_their_writer_meant_them_to(text, stages):
    assert Order(read_commands(text.encode(), "f")).stages == stages


def test_jobs_behind_a_wait_get_the_results_before_it_also_when_those_are_made_again():
    for name, text in {"in.a": "1", "in.b c": "2", "merge.sh": "cat o*t.* >> ran"}.items():
        Path(name).write_text(text + "\n")
    jobs("for f in in.*; do", '(sleep 0.2; cp "$f" "out.${f#in.}") &', "done", "wait", "sh merge.sh")
    assert [(run("jobs.txt", *CPUS), ran()) for _ in range(2)] == [(0, ["1", "2"]), (0, [])]
    Path("in.a").write_text("3\n")
    assert (run("jobs.txt", *CPUS), ran()) == (0, ["2", "3"])


def test_a_wait_between_runs_of_one_program_makes_none_depend_on_another():
    order = Order(read_commands(b"python t.py 1 &\nwait\npython t.py 2 &\nwait\npython sum.py", "f"))
    assert order.with_dependents({0}) == {0, 2}


def test_a_job_runs_again_for_a_lost_output_a_path_that_it_puts_together_or_an_upgrade(monkeypatch, capsys):
    for path in map(Path, ("scans/a.npy", "scans/b.npy", "site-packages/instrument.py")):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    monkeypatch.syspath_prepend("site-packages")
    Path("job.py").write_text('import instrument\nopen(f"scans/{name}.npy")')
    jobs("true job.py a > a.out; echo a >> ran", "true job.py b; touch b.out; echo b >> ran")
    for step, expected in [
        (lambda: None, "ab"),
        (lambda: os.remove("ran"), ""),
        (lambda: os.remove("a.out"), "a"),
        (lambda: os.remove("b.out"), "b"),
        (lambda: Path("scans/a.npy").write_text("new"), "a"),
        (lambda: os.mkdir("site-packages/instrument-2.dist-info"), "ab"),
    ]:
        step()
        assert (run("jobs.txt", *CPUS), ran()) == (0, list(expected))
    assert "after the loss of a.out" in capsys.readouterr().err


def test_lines_that_read_or_count_set_up_the_shell():
    jobs(
        "n=1",
        "((n++))",
        "let n+=1",
        "IFS=, read -r a b <<< x,y",
        "mapfile -t L < jobs.txt",
        "echo $n$b${L[0]} >> ran",
    )
    assert (run("jobs.txt", *CPUS), ran()) == (0, ["3yn=1"])


def test_a_loop_over_a_name_that_is_not_utf_8_stays_one_job():
    Path(os.fsdecode(b"\xff.dat")).write_text("a")
    assert (run(jobs("for f in *.dat; do cat $f >> ran & done"), *CPUS), ran()) == (0, ["a"])
