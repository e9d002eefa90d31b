"""`gpujobs devices`"""

import argparse

from gpujobs.devices import CardState, card_states, usable_cores, usable_memory
from gpujobs.log.progress import size, table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The numbers are those that --devices takes; --devices free takes the cards marked free."


def run(args: argparse.Namespace) -> int:
    states = card_states()
    if states:
        print(table([["GPU", "name", "memory", "load", "processes", "state", "UUID"], *map(_row, states)]))
    else:
        print("No GPU is visible, so work runs on CPU workers, by default one for each core.")
    cores = usable_cores()
    print(f"cpu: {cores} usable core{'s' * (cores != 1)}, {size(usable_memory())} of memory available")
    return 0


def _row(state: CardState) -> list[str]:
    return [
        str(state.index),
        state.name or "?",
        "?" if state.used is None or state.total is None else f"{size(state.used)} of {size(state.total)}",
        "?" if state.load is None else f"{state.load}%",
        "?" if state.processes is None else str(state.processes),
        "free" if state.free else "in use",
        state.uuid,
    ]
