"""`gpujobs devices`"""

import argparse

from gpujobs.devices.gpus import GpuState, gpu_states
from gpujobs.devices.limits import usable_cores, usable_memory
from gpujobs.text import counted, size, table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The numbers are those that --devices takes; --devices free takes the GPUs marked free."
    parser.add_argument(
        "--check", action="store_true", help="try inference, training and transfers on every visible GPU"
    )


def run(args: argparse.Namespace) -> int:
    states = gpu_states()
    if states:
        print(table([["GPU", "name", "memory", "load", "processes", "state", "UUID"], *map(_row, states)]))
    else:
        print("No GPU is visible, so work runs on CPU workers, by default one for each core.")
    cores = usable_cores()
    print(f"cpu: {counted(cores, 'usable cores')}, {size(usable_memory())} of memory available")
    return _check() if args.check else 0


def _check() -> int:
    from gpujobs.checkup.catalogue import CHECKS
    from gpujobs.checkup.running import run_checks
    from gpujobs.checkup.versions import versions

    print(*versions(), sep="\n", end="\n\n", flush=True)
    outcomes = run_checks(CHECKS)
    rows = [[o.check, o.result, f"{o.seconds:.1f} s", " ".join(o.detail.split())] for o in outcomes]
    print(table([["check", "result", "time", "detail"], *rows]))
    return int(any(outcome.result == "FAILED" for outcome in outcomes))


def _row(state: GpuState) -> list[str]:
    return [
        str(state.index),
        state.name or "?",
        "?" if state.used is None or state.total is None else f"{size(state.used)} of {size(state.total)}",
        "?" if state.load is None else f"{state.load}%",
        "?" if state.processes is None else str(state.processes),
        "free" if state.free else "in use",
        state.uuid,
    ]
