"""`gpujobs run`"""

import argparse
import os
import re
import shlex
import sys
from contextlib import nullcontext
from pathlib import Path

from gpujobs.cli.options import add_cluster, add_devices, add_grid, add_job_limits, add_run_options
from gpujobs.errors import InputError
from gpujobs.scheduler.shell.commands import Command, check_programs, expand_grid
from gpujobs.scheduler.shell.shell_file import MOST_BYTES, read_commands

_DEVICES = re.compile(r"(\d|cpu|free:?|[, ])+")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s [FILE | -] [options]\n       %(prog)s --grid NAME=A,B ... [options] -- COMMAND ..."
    )
    parser.epilog = "example: gpujobs run --grid lr=0.1,0.01 seed=1,2 -- python t.py --lr {lr} --seed {seed}"
    add = parser.add_argument
    add("words", nargs="*", metavar="FILE", help="shell commands, one on each line (default: stdin)")
    add_grid(parser)
    add("--per-device", type=int, default=1, metavar="N", help="jobs that share each device (default: 1)")
    add("--gpus-per-job", type=int, default=1, metavar="N", help="GPUs that each job sees (default: 1)")
    add_job_limits(parser)
    add_cluster(parser)
    add_run_options(parser)
    add_devices(parser)


def run(args: argparse.Namespace) -> int:
    from gpujobs.scheduler.workers.forkserver import Preload, warm_up

    if args.cluster is None:  # its imports then pass while ours do
        warm_up(Preload(("gpujobs.scheduler.jobs.worker_loop", "gpujobs.scheduler.shell.execute")))
    from gpujobs.scheduler.jobs.submission import JobOptions
    from gpujobs.scheduler.shell.run import closing_table, run_commands

    options = JobOptions.checked(args.timeout, args.retries)
    commands, label, folder = _from_template(args) if args.grid or "--" in args.argv else _from_lines(args)
    entries = run_commands(
        commands,
        folder,
        label,
        args.devices,
        options,
        fresh=args.fresh or ("--" in args.argv and not args.grid),  # a lone command always runs
        show=not args.quiet,
        **{
            name: getattr(args, name)
            for name in ("cluster", "threads", "per_device", "gpus_per_job", "grace")
        },
    )
    if not args.quiet:
        print(closing_table(entries))
    print(folder)
    return int(any(entry.state == "failed" for entry in entries))


def _from_template(args: argparse.Namespace) -> tuple[list[Command], str, Path]:
    from gpujobs.scheduler.shell.run import run_folder

    template = args.argv[args.argv.index("--") + 1 :] if "--" in args.argv else []
    if not template or len(args.words) > len(template):
        raise InputError("give either a file of commands, or the command after --: --grid lr=1,2 -- cmd {lr}")
    commands = expand_grid(args.grid, template)
    if args.cluster is None:
        check_programs(commands)
    return commands, "grid", run_folder(args.log_dir, "grid", shlex.join(template), commands)


def _from_lines(args: argparse.Namespace) -> tuple[list[Command], str, Path]:
    from gpujobs.scheduler.shell.run import run_folder

    if not args.words and len(args.devices or ()) > 1 and not _DEVICES.fullmatch(args.devices[-1].lower()):
        args.words = [args.devices.pop()]  # `--devices 0 1 jobs.txt`
    if len(args.words) > 1:
        raise InputError(f"give one file of commands, not {len(args.words)}; a command itself goes after --")
    piped = args.words in ([], ["-"])
    if piped and (sys.stdin is None or (not args.words and sys.stdin.isatty())):
        raise InputError("give a file of commands, pipe them in, or use --grid (see gpujobs run --help)")
    path = Path("stdin" if piped else args.words[0])
    try:
        with nullcontext(sys.stdin.buffer) if piped else open(path, "rb") as file:
            commands = read_commands(file.read(MOST_BYTES + 1), str(path))
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}") from None
    if piped or not path.is_file():  # a pipe, as from <(...), has no name that lasts
        return commands, "stdin", run_folder(args.log_dir, "stdin", "-", commands)
    return commands, path.name, run_folder(args.log_dir, path.stem, os.path.realpath(path))
