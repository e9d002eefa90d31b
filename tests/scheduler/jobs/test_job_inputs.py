"""Kept results are reused only if they would come out the same."""

import decimal
import os
from pathlib import Path

from gpujobs import task_parallel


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
