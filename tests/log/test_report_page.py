"""The report in headless Chromium."""

import html
import json
import os
import re
import shutil
import subprocess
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


def in_browser(*widths):
    assert main(["report", "-o", "report.html"]) == 0
    source = html.escape(Path("report.html").read_text(encoding="utf-8"))
    frames = "".join(f'<iframe width={width} height=800 srcdoc="{source}"></iframe>' for width in widths)
    probe = Path("probe.html").absolute()
    probe.write_text(f"<!doctype html><meta charset=utf-8><script>{PROBE}</script>{frames}", encoding="utf-8")
    command = [CHROMIUM, *FLAGS, f"--user-data-dir={probe.parent / 'profile'}", "--dump-dom", probe.as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout
    return json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.S)[1]))


def test_the_timeline_the_curves_and_the_preview_are_drawn_to_scale_on_wide_and_narrow_screens():
    with tracked("volume", "scan_" * 60) as tracker:
        tracker.piece("a", 0, 10, read=2, compute=6, write=2)
        tracker.piece("b", 5, 7.5)
        tracker.facts(Input="/data" * 100)
    image = np.eye(50, dtype=np.float32)
    write_preview("log/run/preview.png", open_volume(image), image, ResultSpec(image.shape, "f4"))
    Path("log/run/metrics.jsonl").write_text('{"epoch": 0, "loss": 2}\n{"epoch": 1, "loss": 0}\n')
    for shown in in_browser(1200, 380):
        assert shown["overflow"] == 0
        assert shown["links"] == ["data:image/png;"]
        assert shown["images"] == [984]
        assert len(set(shown["colours"][:3]) - {"rgb(0, 0, 0)"}) == 3
        (lane, _), (first, second) = shown["lanes"], shown["work"]
        assert lane["width"] > 300
        assert first["height"] == pytest.approx(0.6 * lane["height"], abs=1)
        assert second["left"] == pytest.approx(lane["left"] + lane["width"] / 2, abs=2)
        assert second["width"] == pytest.approx(lane["width"] / 4, abs=2)
        assert shown["lines"] == [pytest.approx(shown["plots"][0], abs=3)]


def test_commands_names_and_errors_appear_as_text():
    places = ["label", "worker", "reason", "traceback", "detail", "note", "fact", "value", "metric", "error"]
    text = {place: place + MARKUP for place in places}
    folder = Path(os.fsdecode(b"log/<u>\xff"))
    with (
        pytest.raises(ValueError),
        tracked(label=text["label"], path=folder, workers=[text["worker"]]) as tracker,
    ):
        tracker.piece(text["worker"], 0, 1)
        tracker.failure(failed(0, text["reason"], text["traceback"], text["worker"]), text["detail"])
        tracker.note(text["note"])
        tracker.facts(**{text["fact"]: text["value"]})
        raise ValueError(text["error"])
    (folder / "metrics.jsonl").write_text(json.dumps({"epoch": 0, text["metric"]: 1}))
    (shown,) = in_browser(1200)
    assert not {"u", "script", "img"} & set(shown["tags"])
    assert shown["title"].startswith(text["label"])
    assert [place for place in places if text[place] not in shown["text"]] == []
    assert "log/<u>\\udcff" in shown["text"]
