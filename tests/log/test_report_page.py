"""The report in headless Chromium."""

import html
import json
import os
import re
import shutil
import subprocess
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest

from gpujobs.cli import main
from gpujobs.inference.preview import write_preview
from gpujobs.loaders.volumes import ResultSpec, open_volume
from tests.log.runs import failed, tracked

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "google-chrome", "chromium-browser"])), None)
FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    *["--no-sandbox"] * (os.geteuid() == 0),
]
MARKUP = """"'></title></pre></svg><u id=x>é&amp;<script>document.title='ran'</script><img src=x>"""
PLACES = ["label", "worker", "reason", "traceback", "detail", "note", "fact", "value", "metric", "error"]
TEXT = {place: place + MARKUP for place in PLACES}

# A report has no script and allows none, so a page around it does the measuring.
PROBE = """
const measure = frame => {
  const page = frame.contentDocument, all = selector => [...page.querySelectorAll(selector)];
  const boxes = selector => all(selector).map(element => element.getBoundingClientRect().toJSON());
  return {
    title: page.title, text: page.body.textContent, tags: all("*").map(element => element.localName),
    links: all("[src], [href]").map(element => (element.src || element.href).slice(0, 15)),
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    images: all("img").map(image => image.naturalWidth),
    lanes: boxes(".lane"), work: boxes(".lane path.compute"),
    lines: boxes("path.line"), plots: boxes("figure .plot"),
    colours: all(".lane path").map(path => frame.contentWindow.getComputedStyle(path).fill),
  };
};
onload = () => {
  const found = [...document.querySelectorAll("iframe")].map(measure);
  document.body.textContent = JSON.stringify(found);
};
"""

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on PATH")


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    """What the browser made of each report. One browser shows them all, since it is slow to start."""
    frames = []
    for make_run, widths in ((run_with_every_chart, [1200, 380]), (run_with_markup_in_every_text, [1200])):
        with chdir(tmp_path_factory.mktemp("report")):
            make_run()
            assert main(["report", "-o", "report.html"]) == 0
            source = html.escape(Path("report.html").read_text(encoding="utf-8"))
        frames += [f'<iframe width={width} height=800 srcdoc="{source}"></iframe>' for width in widths]
    probe = tmp_path_factory.mktemp("browser") / "probe.html"
    probe.write_text(f"<!doctype html><meta charset=utf-8><script>{PROBE}</script>{''.join(frames)}", "utf-8")
    command = [CHROMIUM, *FLAGS, f"--user-data-dir={probe.parent / 'profile'}", "--dump-dom", probe.as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout
    found = json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.S)[1]))
    return dict(zip(["wide", "narrow", "markup"], found, strict=True))


def run_with_every_chart():
    with tracked("volume", "scan_" * 60) as tracker:
        tracker.piece("a", 0, 10, read=2, compute=6, write=2)
        tracker.piece("b", 5, 7.5)
        tracker.facts(Input="/data" * 100)
    image = np.eye(50, dtype=np.float32)
    write_preview("log/run/preview.png", open_volume(image), image, ResultSpec(image.shape, "f4"))
    Path("log/run/metrics.jsonl").write_text('{"epoch": 0, "loss": 2}\n{"epoch": 1, "loss": 0}\n')


def test_the_timeline_the_curves_and_the_preview_are_drawn_to_scale_on_wide_and_narrow_screens(pages):
    for shown in (pages["wide"], pages["narrow"]):
        assert shown["overflow"] == 0
        assert shown["links"] == ["data:image/png;"]
        assert shown["images"] == [408]
        assert len(set(shown["colours"][:3]) - {"rgb(0, 0, 0)"}) == 3
        (lane, _), (first, second) = shown["lanes"], shown["work"]
        assert lane["width"] > 300
        assert first["height"] == pytest.approx(0.6 * lane["height"], abs=1)
        assert second["left"] == pytest.approx(lane["left"] + lane["width"] / 2, abs=2)
        assert second["width"] == pytest.approx(lane["width"] / 4, abs=2)
        assert shown["lines"] == [pytest.approx(shown["plots"][0], abs=3)]


def run_with_markup_in_every_text():
    folder = Path(os.fsdecode(b"log/<u>\xff"))
    with (
        pytest.raises(ValueError),
        tracked(label=TEXT["label"], path=folder, workers=[TEXT["worker"]]) as tracker,
    ):
        tracker.piece(TEXT["worker"], 0, 1)
        tracker.failure(failed(0, TEXT["reason"], TEXT["traceback"], TEXT["worker"]), TEXT["detail"])
        tracker.note(TEXT["note"])
        tracker.facts(**{TEXT["fact"]: TEXT["value"]})
        raise ValueError(TEXT["error"])
    (folder / "metrics.jsonl").write_text(json.dumps({"epoch": 0, TEXT["metric"]: 1}))


def test_commands_names_and_errors_appear_as_text(pages):
    shown = pages["markup"]
    assert not {"u", "script", "img"} & set(shown["tags"])
    assert shown["title"].startswith(TEXT["label"])
    assert [place for place in PLACES if TEXT[place] not in shown["text"]] == []
    assert "log/<u>\\udcff" in shown["text"]
