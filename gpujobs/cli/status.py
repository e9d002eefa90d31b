"""`gpujobs status`: running and finished runs, from another terminal."""

import argparse
import json
from dataclasses import asdict

from gpujobs.cli.options import add_log_dir
from gpujobs.log.status import named_runs
from gpujobs.log.status_table import status_table
from gpujobs.text import note


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name", nargs="?", metavar="RUN", help="a run's name or directory (default: all in the log directory)"
    )
    add_log_dir(parser)
    parser.add_argument("--json", action="store_true", help="print a JSON list, for scripts")


def run(args: argparse.Namespace) -> int:
    runs = named_runs(args.name, args.log_dir)
    if args.json:
        print(json.dumps([{"run": str(path), **asdict(status)} for path, status in runs], indent=1))
    elif runs:
        print(status_table(runs))
    else:
        note(f"no runs in {args.log_dir}; name a run's directory, or give --log-dir")
    return 0
