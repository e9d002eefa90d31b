"""`gpujobs report`: one HTML page on where a run's time went."""

import argparse
from pathlib import Path

from gpujobs.cli.options import add_log_dir
from gpujobs.errors import InputError
from gpujobs.log.status import named_runs
from gpujobs.text import note


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name", nargs="?", metavar="RUN", help="a run's name or directory (default: the latest)"
    )
    parser.add_argument(
        "-o", "--out", type=Path, metavar="FILE", help="the page (default: report.html in the run directory)"
    )
    add_log_dir(parser)


def run(args: argparse.Namespace) -> int:
    from gpujobs.log.report.page import write_report

    if not (runs := named_runs(args.name, args.log_dir)):
        raise InputError(f"there are no runs in {args.log_dir}: name a run's directory, or give --log-dir")
    folder, status = max(runs, key=lambda run: (run[1].state != "starting", run[1].updated))
    if len(runs) > 1:
        note(f"{folder} is the latest of {len(runs)} runs; gpujobs status lists them")
    path, bottleneck = write_report(folder, status, args.out)
    note(bottleneck)
    print(path)
    return 0
