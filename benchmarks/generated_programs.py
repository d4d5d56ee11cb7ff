"""The gradient check on seeded programs: healthy ones, and the same with one planted fault.

    python benchmarks/generated_programs.py [--count 500] [--first 0]

It exits with 1 after any false alarm, or if under 95% of the faults get the right cause.
"""

import argparse
import contextlib
import io
import runpy
import sys
import tempfile
from collections import Counter
from pathlib import Path

from workloads import bare_trainer, be_quiet

from lightning_guard import GradientMeanCheck

GENERATOR = runpy.run_path(str(Path(__file__).parent.parent / "tests/checks/gradient/generated.py"))


def first_finding(program):
    check = GradientMeanCheck()
    with tempfile.TemporaryDirectory() as root, contextlib.redirect_stderr(io.StringIO()):
        bare_trainer(root, callbacks=[check], **program.trainer_options).fit(program)
    return min(check.findings, key=lambda finding: finding.severity == "note")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--first", type=int, default=0)
    options = parser.parse_args()
    be_quiet()
    healthy, right = Counter(), 0
    for seed in range(options.first, options.first + options.count):
        for faulty in (False, True):
            finding = first_finding(program := GENERATOR["Program"](seed, faulty))
            is_alarm = finding.severity != "note"
            if faulty:
                right += (
                    is_right := is_alarm and finding.cause == GENERATOR["FAULTS"][program.fault]
                )
            else:
                healthy["false alarm" if is_alarm else finding.cause] += 1
                is_right = not is_alarm
            if not is_right:
                print(f"seed {seed} ({program}): {finding.summary}", flush=True)
    print(f"Healthy: {dict(healthy)}. Faulty: {right} of {options.count} with the right cause.")
    return int(healthy["false alarm"] > 0 or right < 0.95 * options.count)


if __name__ == "__main__":
    sys.exit(main())
