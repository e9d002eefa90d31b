"""`gpujobs logs`"""

import argparse
import sys

from gpujobs.cli.options import until_pipe_closes
from gpujobs.errors import InputError
from gpujobs.scheduler.queue.client import copy_log, named_jobs, open_queue
from gpujobs.text import note


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID")
    parser.add_argument("-f", "--follow", action="store_true", help="go on printing until the job has ended")


def run(args: argparse.Namespace) -> int:
    with open_queue() as store, until_pipe_closes():
        id, *others = named_jobs(store, [args.id])
        if others:
            raise InputError(f"give one job's id, not {len(others) + 1}")
        copy_log(store, id, sys.stdout.buffer, follow=args.follow)
        for job in (job for job in store.jobs([id]) if not job.tries):
            note(f"job {id} has not run; it is {job.state}")
    return 0
