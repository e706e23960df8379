"""`python -m benchmarks [NAME ...]` runs the named benchmarks, or all of them."""

import sys

from benchmarks import costs, faults, output, peers, scale, training

BENCHMARKS = {
    **peers.BENCHMARKS,
    **scale.BENCHMARKS,
    **output.BENCHMARKS,
    **faults.BENCHMARKS,
    **costs.BENCHMARKS,
    **training.BENCHMARKS,
}

for name in sys.argv[1:] or BENCHMARKS:
    if name not in BENCHMARKS:
        sys.exit(f"There is no benchmark {name!r}. They are: {', '.join(BENCHMARKS)}.")
    for line in BENCHMARKS[name]():
        print(f"{name:12} {line}", flush=True)
