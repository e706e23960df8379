"""`python -m tests.differential FIRST COUNT [KIND ...]` runs that many seeds, shared among the kinds of launch."""

import sys
import traceback

from tests.differential.compare import difference
from tests.differential.notebooks import KINDS

first, count, kinds = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:] or KINDS
failures = 0
for seed in range(first, first + count):
    kind = kinds[seed % len(kinds)]
    try:
        report = difference(kind, seed)
    except Exception:
        report = f"{kind} {seed}: {traceback.format_exc(-6)}"
    if report:
        failures += 1
        print(report, end="\n\n", flush=True)
print(f"{failures} of {count} notebooks differ.")
sys.exit(bool(failures))
