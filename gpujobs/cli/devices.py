"""`gpujobs devices`"""

import argparse
from collections.abc import Iterator

from gpujobs.devices.gpus import GpuState, gpu_states
from gpujobs.devices.limits import usable_cores, usable_memory
from gpujobs.devices.processes import process_of
from gpujobs.devices.survey import Survey
from gpujobs.errors import DeviceError
from gpujobs.text import counted, memory_size, note, size, table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The numbers are those that --devices takes; --devices free takes the GPUs marked free."
    parser.add_argument(
        "--check", action="store_true", help="try inference, training and transfers on every visible GPU"
    )


def run(args: argparse.Namespace) -> int:
    states = gpu_states()
    if states:
        survey = _survey()
        rows = [_row(state, survey) for state in states]
        print(table([["GPU", "name", "memory", "load", "processes", "state", "UUID"], *rows]))
        if users := [row for state in states for row in _users(state, survey)]:
            print("", table([["GPU", "user", "process", "what", "command"], *users]), "", sep="\n")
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


def _survey() -> Survey:
    try:
        return Survey()
    except DeviceError as error:
        note(str(error))
        return Survey([])


def _users(state: GpuState, survey: Survey) -> Iterator[list[str]]:
    """Who holds the card, and who computes on it."""
    card = survey.card(state.uuid)
    claims = sorted((claim for claim in survey.claims if card in claim.cards), key=lambda claim: claim.since)
    found: list[tuple[int, int | None, str]] = [
        *(
            (c.pid, c.user, f"holds {memory_size(c.memory) if c.memory else 'it'}")
            for c in claims
            if not c.count
        ),
        *((pid, None, "computes") for pid in state.pids or ()),
    ]
    for pid, uid, what in dict.fromkeys(found):
        user, command = process_of(pid, uid)
        yield [str(state.index), user or "?", str(pid), what, command or "?"]


def _row(state: GpuState, survey: Survey) -> list[str]:
    return [
        str(state.index),
        state.name or "?",
        "?" if state.used is None or state.total is None else f"{size(state.used)} of {size(state.total)}",
        "?" if state.load is None else f"{state.load}%",
        "?" if state.pids is None else str(len(state.pids)),
        "reserved" if survey.card(state.uuid) in survey.holds else "free" if state.free else "in use",
        state.uuid,
    ]
