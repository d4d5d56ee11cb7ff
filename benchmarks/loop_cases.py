"""The cases in `tests/cases` under `Guard().watch`, from a plain loop and from Fabric.

    python benchmarks/loop_cases.py [FOLDER_OR_CASE ...]

A fault is right if its cause, line, module, batch and samples are as its truth states them. A
healthy case is right if it gets no alarm and ends with the same bits as an unwatched run.
"""

import contextlib
import io
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

from workloads import be_quiet

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.hosts.loop.adapter import HOSTS, mistakes, obstacle
from tests.support import CASES, Case, in_fork


def judge(case, host):
    with tempfile.TemporaryDirectory() as root, contextlib.redirect_stderr(io.StringIO()):
        os.chdir(root)
        return mistakes(case, host)


def main():
    be_quiet()
    for place in map(Path, sys.argv[1:] or sorted(filter(Path.is_dir, CASES.iterdir()))):
        counts = Counter()
        for case in map(Case, sorted(place.resolve().glob("*.py")) or [place.resolve()]):
            if reason := in_fork(obstacle, case):
                print(f"  {case}: left out, since {reason}")
                continue
            counts["cases"] += 1
            for host in HOSTS:
                try:
                    wrong = in_fork(judge, case, host)
                except AssertionError as failure:
                    wrong = [str(failure)[-700:]]
                counts[host] += not wrong
                if wrong:
                    print(f"  {case}, {host}: {'; '.join(wrong)}", flush=True)
        right = ", ".join(f"{host} {counts[host]} of {counts['cases']}" for host in HOSTS)
        print(f"{place.name}: {right}", flush=True)


if __name__ == "__main__":
    main()
