"""`gpujobs submit`"""

import argparse
import os

from gpujobs.cli.options import add_grid, add_job_limits, until_pipe_closes
from gpujobs.devices.claims import read_claims
from gpujobs.errors import InputError, check_positive, whole_number
from gpujobs.scheduler.queue.client import job_environment, named_jobs, open_queue
from gpujobs.scheduler.queue.daemons import keep_going
from gpujobs.scheduler.queue.job import Need, Settings
from gpujobs.scheduler.queue.nesting import enclosing_job, leave_placement
from gpujobs.scheduler.shell.commands import Command, check_programs, expand_grid
from gpujobs.text import note, printable

_LARGEST = 10**9


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND ..."
    parser.epilog = (
        "It prints each new job's id. example: gpujobs submit --gpus 2 -- python train.py --lr 0.1"
    )
    add, size = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    add("words", nargs="*", help=argparse.SUPPRESS)
    size("--gpus", type=int, metavar="N", help="whole GPUs, or 0 for a CPU slot (default: 1)")
    size("--memory", metavar="SIZE", help="a share of one GPU, such as 10G, so that small jobs pack")
    add("--devices", nargs="+", metavar="N", help="the GPUs that it may get (default: every GPU)")
    add("--after", nargs="+", action="extend", default=[], metavar="ID", help="jobs that must succeed first")
    add("--priority", type=int, default=0, metavar="N", help="a higher one goes first (default: 0)")
    add("--name", default="", metavar="TEXT", help="a label for gpujobs queue")
    add_job_limits(parser)
    add_grid(parser)
    add("--require-gpu", action="store_true", help="fail rather than fall back to a CPU slot")


def run(args: argparse.Namespace) -> int:
    commands, settings = _commands(args), _settings(args)
    read_claims()  # so that a folder of reservations that can't be used is an error now
    with open_queue() as store:
        if own := enclosing_job(store):
            leave_placement(store, own)
        need = Need.of(args.devices, args.gpus, args.memory)
        after, words = named_jobs(store, args.after), [command.words for command in commands]
        ids = store.add(words, settings, job_environment(need), need, args.priority, after)
        with until_pipe_closes():
            print(*ids, sep="\n")
        keep_going(store)
        for job in store.jobs(ids[:1], ["skipped"]):
            note(f"it is skipped, since {job.reason}")
    if not need.slots[0].gpu and need.slots[0].entry != "cpu":
        note("no GPU is visible; using CPU slots")
    return 0


def _commands(args: argparse.Namespace) -> list[Command]:
    template = args.argv[args.argv.index("--") + 1 :] if "--" in args.argv else []
    if not template or len(args.words) > len(template):
        raise InputError("give the command after --, as in: gpujobs submit -- python train.py --lr 0.1")
    commands = expand_grid(args.grid, template) if args.grid else [Command("", tuple(template))]
    # An earlier job may yet build a program that is named by its path.
    check_programs([each for each in commands if not (args.after and os.sep in each.words[0])])
    return commands


def _settings(args: argparse.Namespace) -> Settings:
    check_positive("--timeout", args.timeout)
    if max(abs(args.priority), whole_number("--retries", args.retries, 0)) > _LARGEST:
        raise InputError(f"--priority and --retries go up to {_LARGEST:,}")
    os.umask(umask := os.umask(0o077))
    return Settings(os.getcwdb(), umask, printable(args.name), args.timeout, args.grace, args.retries)
