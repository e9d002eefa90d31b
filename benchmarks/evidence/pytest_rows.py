"""A pytest plug-in that keeps one step's tests, and saves each result at once, as a line of JSON."""

import json
import os

import pytest

from benchmarks.evidence.steps import owner


def pytest_addoption(parser):
    parser.addoption("--evidence-step")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    items[:] = [item for item in items if owner(item.nodeid) == config.getoption("evidence_step")]


def pytest_collectreport(report):
    if not report.passed:
        _write(report)


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        _write(report)


def _write(report):
    if report.failed:
        verdict, detail = "FAILED", f"{report.capstderr[-1500:]}\n{report.longreprtext[-4000:]}".strip()
    elif report.skipped:
        verdict, detail = "skipped", report.longrepr[2].removeprefix("Skipped: ")
    else:
        verdict, detail = "ok", f"{report.duration:.1f} s"
    with open(os.environ["EVIDENCE_ROWS"], "a") as file:
        print(json.dumps({"name": report.nodeid, "verdict": verdict, "detail": detail}), file=file)
