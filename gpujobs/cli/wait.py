"""`gpujobs wait`"""

import argparse

from gpujobs.scheduler.queue.client import named_jobs, open_queue, wait_for
from gpujobs.scheduler.queue.job import past
from gpujobs.text import note

_MOST_NOTES = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit code is 0 if they are all done, and else 1."
    parser.add_argument("ids", nargs="*", metavar="ID", help="a job, or a range such as 3-7 (default: all)")


def run(args: argparse.Namespace) -> int:
    with open_queue() as store:
        jobs = wait_for(store, named_jobs(store, args.ids) if args.ids else None)
    others = [job for job in jobs if job.state != "done"]
    for job in others[:_MOST_NOTES]:
        note(f"job {job.id} {past(job.state)}{job.reason and ': '}{job.reason}")
    if others[_MOST_NOTES:]:
        note(f"{len(others) - _MOST_NOTES:,} more did not succeed; see gpujobs queue --all")
    return int(bool(others))
