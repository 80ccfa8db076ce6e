"""`python -m benchmarks [--quick] [PART ...]` prints a Markdown table."""

import argparse
import importlib

PARTS = (
    "calls",
    "serving",
    "service",
    "decision",
    "labels",
    "strategies",
    "scoring",
    "cutoff",
    "passages",
    "distillation",
    "claims",
    "findings",
    "scale",
    "first_stage",
    "clicks",
    "feeds",
    "commands",
    "release",
    "local_models",
)

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
parser.add_argument("--quick", action="store_true", help="small inputs, as a smoke test")
arguments = parser.parse_args()
print("| Work | Target | Measured |\n|---|---|---|")
for part in arguments.parts or PARTS:
    for row in importlib.import_module(f"benchmarks.{part}").run_benchmark(arguments.quick):
        print(f"| {' | '.join(row)} |", flush=True)
