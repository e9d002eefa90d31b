"""Arguments in, exit code out. Each command is a module with `add_arguments(parser)` and `run(args)`."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from gpujobs import __version__
from gpujobs.cli.options import with_slurm
from gpujobs.errors import GpujobsError, InputError, JobError
from gpujobs.scheduler.workers.signals import exit_on_sigterm

COMMANDS = {
    "infer": "run a model over volumes",
    "objects": "number and measure the objects in a volume, or list its peaks",
    "map": "run a model over texts, pictures or the rows of a table",
    "train": "train a model on a folder of scans and their labels",
    "run": "run shell commands, each on its own GPU",
    "submit": "add a command to this machine's queue, to start when a GPU is free",
    "queue": "list the queue's jobs, and why they wait",
    "logs": "print a queued job's output",
    "cancel": "take jobs out of the queue, and stop them if they run",
    "wait": "wait until queued jobs have ended",
    "devices": "list the GPUs with their memory, load and users",
    "status": "show running and finished runs",
    "report": "write a page on where a run spent its time",
    "demo": "run the main job on a generated volume",
}


class _Parser(argparse.ArgumentParser):
    runs_commands = False

    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized") and self.runs_commands:
            message += "; a command to run goes after --"
        raise InputError(f"{message} (see {self.prog} --help)")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. Exit codes: 0 done, 1 work failed, 2 bad input, 130 or 143 stopped by a signal."""
    try:
        with exit_on_sigterm():
            args = _parse(list(sys.argv[1:] if argv is None else argv))
            if getattr(args, "require_gpu", False):
                os.environ["GPUJOBS_REQUIRE_GPU"] = "1"
            return int(args.run(with_slurm(args)))
    except (GpujobsError, OSError) as error:
        if isinstance(error, JobError) and error.traceback and not isinstance(error, InputError):
            print(error.traceback.rstrip(), file=sys.stderr)
        print(f"gpujobs: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("gpujobs: stopped", file=sys.stderr)
        return 130


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = _Parser(prog="gpujobs", description="Put all your GPUs to work with one command.")
    parser.runs_commands = argv[:1] in (["submit"], ["run"])
    parser.add_argument("--version", action="version", version=f"gpujobs {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        # Abbreviations would become part of the interface, and break when an option is added.
        command = commands.add_parser(
            name, help=summary, description=summary[0].upper() + summary[1:], allow_abbrev=False
        )
        if argv[:1] == [name]:
            module = import_module(f"{__name__}.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run, argv=argv)
    return parser.parse_args(argv or ["--help"])
