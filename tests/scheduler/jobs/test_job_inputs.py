"""Kept results are reused only if they would come out the same."""

import decimal
import os
from functools import cache
from pathlib import Path

from gpujobs import task_parallel
from gpujobs.scheduler import inputs


def job(name, folder):
    import study_settings

    with open("ran", "a") as file:
        file.write(f"{name}\n")
    Path(folder, name).write_text("result")
    gain = decimal.Decimal(study_settings.GAIN) / int(os.getenv("SHARE", "3"))
    return f"{Path(name).read_text()} {gain}"


def test_a_change_to_an_input_imported_code_a_variable_or_a_setting_runs_jobs_again(tmp_path, monkeypatch):
    def run():
        Path("ran").write_text("")
        results = task_parallel(job, [(name, Path("out")) for name in "xy"], ["cpu"], run_dir="run")
        return results[0], "".join(Path("ran").read_text().split())

    monkeypatch.syspath_prepend(tmp_path)
    Path("out").mkdir()
    for name, text in {"x": "1", "y": "2", "out/older": "", "study_settings.py": "GAIN = 3"}.items():
        Path(name).write_text(text)
    assert [run(), run()] == [("1 1", "xy"), ("1 1", "")]
    Path("x").write_text("11")
    assert [run(), run()] == [("11 1", "x"), ("11 1", "")]
    Path("study_settings.py").write_text("GAIN = 3  # a comment")
    assert run() == ("11 1", "")
    Path("study_settings.py").write_text("GAIN = 6.0")
    assert run() == ("11 2", "xy")
    monkeypatch.setenv("SHARE", "9")
    assert run()[1] == "xy"
    with decimal.localcontext(prec=2):
        assert run() == ("11 0.67", "xy")
    assert run()[1] == ""


@cache
def gain():
    return int(Path("".join(["ga", "in"])).read_text())


def assembles(n, state):
    with open("ran", "a") as file:
        file.write(f"{n}\n")
    Path(f"out{n}").write_text("result")
    return state + gain() * int(Path(f"in{n}").read_text()) + len(os.listdir(f"more{n}"))


def test_files_whose_paths_a_job_puts_together_count_and_so_do_its_outputs():
    def run():
        Path("ran").write_text("")
        results = task_parallel(assembles, [7, 8], ["cpu"], setup=load, run_dir="run")
        assert results == [
            load(None) + int(Path("gain").read_text()) * expected(n) + count(n) for n in (7, 8)
        ]
        return "".join(Path("ran").read_text().split())

    def load(_):
        return int(Path("".join(["ba", "se"])).read_text())

    def expected(n):
        return int(Path(f"in{n}").read_text())

    def count(n):
        return len(os.listdir(f"more{n}"))

    for path in map(Path, ("in7", "in8", "gain", "base", "more7/a", "more8/a")):
        path.parent.mkdir(exist_ok=True)
        path.write_text("1")
    assert [run(), run()] == ["78", ""]
    for path, again in {
        "in7": "7",
        "in8": "8",
        "more8/b": "8",
        "gain": "78",
        "base": "78",
        "out7": "",
    }.items():
        Path(path).write_text("22")
        assert [run(), run()] == [again, ""], path
    os.remove("out8")
    assert [run(), run()] == ["8", ""]


def test_an_upgrade_of_a_package_that_jobs_use_runs_them_again(tmp_path, monkeypatch, capsys):
    def version():
        import instrument

        return instrument.VERSION

    (site := tmp_path / "site-packages").mkdir()
    monkeypatch.syspath_prepend(site)
    for number, reused in [(1, False), (1, True), (22, False), (22, True), (1, True)]:
        for old in site.glob("*.dist-info"):
            old.rmdir()
        (site / f"instrument-{number}.dist-info").mkdir()
        (site / "instrument.py").write_text(f"VERSION = {number}")
        assert task_parallel(version, [()], ["cpu"], run_dir="run") == [number]
        assert ("reusing" in capsys.readouterr().err) == reused


def test_reuse_says_when_a_folder_was_too_large_to_check(monkeypatch, capsys):
    monkeypatch.setattr(inputs, "MOST_FILES", 2)
    for name in "abc":
        os.makedirs("scans", exist_ok=True)
        Path("scans", name).touch()
    for expected in (0, 1):
        task_parallel(len, ["scans"] * 2, ["cpu"], run_dir="run")
        assert capsys.readouterr().err.count("only the first 2 files of scans") == expected
