"""`gpujobs queue`"""

import argparse
import json

from gpujobs.cli.options import until_pipe_closes
from gpujobs.scheduler.queue.client import open_queue
from gpujobs.scheduler.queue.listing import as_records, as_table
from gpujobs.text import counted, note


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--all", action="store_true", help="list every job, with its whole command")
    add("--json", action="store_true", help="print every job as JSON")
    add("--clear", action="store_true", help="first forget the jobs that have ended, and delete their logs")


def run(args: argparse.Namespace) -> int:
    with open_queue() as store, until_pipe_closes():
        if args.clear:
            note(f"cleared {counted(store.clear(), 'jobs')}")
        jobs = store.jobs()
        print(
            json.dumps(as_records(store, jobs)) if args.json else as_table(store, jobs, everything=args.all)
        )
    return 0
