"""The manual is true: its code runs, its links lead somewhere, and its flags exist."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from gpujobs.cli import COMMANDS, main
from tests.support import GPUJOBS, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    blocks = re.findall(r"(<!-- not run.*?-->\n)?```python\n(.*?)```", page.read_text(), re.DOTALL)
    return "\n".join(code for excused, code in blocks if not excused)


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_readmes_code_runs_in_a_new_interpreter():
    Path("page.py").write_text(code_of(PAGES[0]))
    done = subprocess.run([sys.executable, "page.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", list(filter(code_of, PAGES[1:])), ids=lambda page: page.name)
def test_a_pages_code_runs_as_one_script(page, monkeypatch):
    def run_here(words, run=subprocess.run, **options):
        """A new interpreter would spend its time on importing PyTorch."""
        if words[:3] != GPUJOBS:
            return run(words, **options)
        assert main(words[3:]) == 0
        return subprocess.CompletedProcess(words, 0)

    monkeypatch.setattr(subprocess, "run", run_here)
    Path("page.py").write_text(code_of(page))
    runpy.run_path(str(Path("page.py").absolute()), run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{name}#{anchor}"


@pytest.mark.parametrize("name", COMMANDS)
def test_the_flags_in_shown_commands_exist(name, capsys):
    with pytest.raises(SystemExit):
        main([name, "--help"])
    known = set(re.findall(r"--[a-z-]+", capsys.readouterr().out))
    text = "\n".join(page.read_text().replace("\\\n", "") for page in PAGES)
    for line in re.findall(rf"gpujobs {name} ([^`\n]*)", text):
        assert set(re.findall(r"--[a-z][a-z-]*", line.partition(" -- ")[0])) <= known, line
