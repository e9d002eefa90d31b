"""Run what needs a real GPU, offline and in under ten minutes, or rehearse it where there is none."""

import argparse
import json
import os
import signal
import sys
import time
from contextlib import closing
from datetime import date
from pathlib import Path

# These need only the standard library, so that they can say what else is missing.
from benchmarks.evidence import machine, report
from benchmarks.evidence.running import OUT_OF_TIME, run_steps
from benchmarks.evidence.steps import ROOT, STEPS, Step

PAGE = ROOT / "docs" / "gpu.md"
_COSTS = {"monai": "the plain loop is the only peer", "pytest_timeout": "a test that hangs ends its step"}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_evidence", description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"only these of: {' '.join(step.name for step in STEPS)}")
    parser.add_argument("--out", type=Path, help="the results' folder (default: under ./log)")
    parser.add_argument("--minutes", type=float, help="for all steps (default: 9, or 60 in a rehearsal)")
    parser.add_argument("--rehearse", action="store_true", help="leave the GPUs alone")
    parser.add_argument(
        "--docs-from", type=Path, metavar="JSON", help="only write docs/gpu.md, from a result"
    )
    return parser


def main(arguments: list[str] | None = None) -> int:
    began, parser = time.monotonic(), _parser()
    args = parser.parse_args(arguments)
    if args.docs_from:
        try:
            _write_docs(json.loads(args.docs_from.read_text()))
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(f"can't use {args.docs_from}: {type(error).__name__}: {error}")
        return 0
    if unknown := set(args.steps) - {step.name for step in STEPS}:
        parser.error(f"there is no step {', '.join(sorted(unknown))}; --help lists them")
    if lacking := machine.lacking():
        parser.error(f"{sys.executable} lacks {' '.join(lacking)}; see 'With a GPU at hand' in docs/gpu.md")
    from gpujobs.devices import gpu_required
    from gpujobs.devices.gpus import gpu_states

    gpus = [] if args.rehearse or "SIMULATED_GPUS" in os.environ else gpu_states()
    if not gpus and not args.rehearse and gpu_required():
        parser.error("no GPU is visible, and GPUJOBS_REQUIRE_GPU asks for one")
    real, missing = bool(gpus), machine.missing(len(gpus))
    folder = args.out or Path("log", "gpu-evidence" if real else "gpu-rehearsal")
    try:
        evidence = _open(folder, machine.describe(real))
    except (OSError, ValueError, KeyError) as error:
        parser.error(f"can't save the results in {folder}: {error}")
    print(f"{sys.executable} on {', '.join(evidence['machine']['gpus']) or 'no GPU: this is a rehearsal'}")
    steps = _possible([step for step in STEPS if step.name in (args.steps or [step.name])], missing, evidence)
    report.save(evidence, folder)
    # Each step has a few processes, and each of those a CUDA context.
    lanes = max(1, min(6, evidence["machine"]["cores"] // 2, *((gpu.total or 0) >> 33 for gpu in gpus)))
    minutes = (9 if real else 60) if args.minutes is None else args.minutes
    with closing(run_steps(steps, began + 60 * minutes, lanes, missing, real)) as results:
        for step, result in results:
            if all(row["detail"] != OUT_OF_TIME for row in result["rows"]):
                steps.remove(step)
            evidence["steps"][step.name] = result
            report.save(evidence, folder)
            print(f"{step.name} ({result['seconds']:.0f} s): {report.summary(result)}", flush=True)
    if steps:
        print(f"No time was left for these, which a second run can add: {' '.join(s.name for s in steps)}")
    if report.is_evidence(evidence):
        try:
            _write_docs(evidence)
        except (OSError, ValueError) as error:
            print(f"The docs are as they were: {error}")
    print(folder.absolute())
    return int(bool(report.failures(evidence)))


def _open(folder: Path, description: dict) -> dict:
    """A run adds to an earlier one of the same code on the same machine, and sets any other aside."""
    folder.mkdir(parents=True, exist_ok=True)
    evidence, path = (
        {"date": str(date.today()), "machine": description, "steps": {}},
        folder / "evidence.json",
    )
    if path.exists():
        earlier = json.loads(path.read_text())
        if earlier["machine"] == description:
            return evidence | {"steps": earlier["steps"]}
        path.rename(folder / f"evidence-{path.stat().st_mtime_ns}.json")
    return evidence


def _possible(steps: list[Step], missing: dict[str, str], evidence: dict) -> list[Step]:
    """The others are announced, and recorded as skipped."""
    for name, reason in missing.items():
        lost = [step.name for step in steps if name in step.needs]
        evidence["steps"] |= {each: {"rows": [], "skipped": f"not run: {reason}"} for each in lost}
        if lost or name in _COSTS:
            print(f"{reason}, so {_COSTS.get(name) or 'these are skipped: ' + ' '.join(lost)}", flush=True)
    return [step for step in steps if not missing.keys() & step.needs]


def _write_docs(evidence: dict) -> None:
    report.write_docs(evidence, PAGE)
    print("docs/gpu.md now has these results. README.md and docs/benchmarks.md are for you to bring in line.")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        print("Stopped. The steps that had ended are saved.", file=sys.stderr)
        sys.exit(130)
