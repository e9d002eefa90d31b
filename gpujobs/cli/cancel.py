"""`gpujobs cancel`"""

import argparse

from gpujobs.errors import InputError
from gpujobs.scheduler.queue.client import named_jobs, open_queue, wait_for
from gpujobs.scheduler.queue.job import ACTIVE
from gpujobs.text import counted, listed, note


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "A running job gets SIGTERM, and SIGKILL after its --grace. This returns when it has ended."
    )
    parser.add_argument("ids", nargs="*", metavar="ID", help="a job, or a range such as 3-7")
    parser.add_argument("--all", action="store_true", help="every job that waits or runs")


def run(args: argparse.Namespace) -> int:
    if bool(args.ids) == args.all:
        raise InputError("give either the ids of jobs, or --all")
    with open_queue() as store:
        ids = store.ids(ACTIVE) if args.all else set(named_jobs(store, args.ids))
        store.cancel(ids)
        if running := ids & store.ids(["running"]):
            note(f"stopping {counted(len(running), 'running jobs')}")
        if late := [f"job {j.id} ({j.state})" for j in wait_for(store, ids) if j.state != "cancelled"]:
            note(f"already ended: {listed(late, 10)}")
    return 0
