"""`python -m benchmarks [SUITE[.NAME] ...]`

A suite is a module `bench_SUITE.py` whose `BENCHMARKS` maps names to functions. Each takes the number of
rounds and yields rows.
"""

import argparse
from importlib import import_module
from pathlib import Path


def main() -> None:
    suites = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("names", nargs="*", default=suites, help=f"SUITE or SUITE.NAME; suites: {suites}")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print("| Workload | Medians | Result | Target | |\n| --- | --- | --- | --- | --- |", flush=True)
    for name in args.names:
        suite, _, only = name.partition(".")
        benchmarks = import_module(f"benchmarks.bench_{suite}").BENCHMARKS
        for benchmark in [benchmarks[only]] if only else benchmarks.values():
            for row in benchmark(args.rounds):
                print(row, flush=True)


if __name__ == "__main__":
    main()
